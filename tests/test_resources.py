"""Available memory, on made-up cgroup trees."""

from types import SimpleNamespace

import psutil
import pytest

from fedloom import resources

GB = 10**9
MACHINE = 500 * GB
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that lays out /proc/self and the mounted groups, and gives the available memory."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=MACHINE))
    monkeypatch.setattr(resources, "PROC", tmp_path)

    def available(version, own, groups, root="/"):
        mount = tmp_path / "mount"
        mounts = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
        if version == 2:
            (tmp_path / "cgroup").write_text(f"0::{own}\n")
            mounts.append(f"30 22 0:26 {root} {mount} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate")
        else:
            (tmp_path / "cgroup").write_text(f"5:cpu,cpuacct:/other\n4:memory:{own}\n0::/\n")
            mounts.append(f"30 22 0:26 / {tmp_path}/unified rw - cgroup2 cgroup2 rw")
            mounts.append(f"31 22 0:27 / {tmp_path}/cpu rw - cgroup cgroup rw,cpu,cpuacct")
            mounts.append(f"32 22 0:28 {root} {mount} rw - cgroup cgroup rw,memory")
        (tmp_path / "mountinfo").write_text("\n".join(mounts) + "\n")
        for group, files in groups.items():
            (mount / group).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (mount / group / name).write_text(f"{content}\n")
        return resources.available_memory()

    return available


def group(version, limit, used, active=0, inactive=0, shared=0):
    """`used` includes the page cache. Shared memory is listed with the page cache, but cannot be dropped."""
    cache = active + inactive + shared
    if version == 2:
        stat = f"file {cache}\nshmem {shared}\ninactive_file {inactive}\nactive_file {active}"
        return {"memory.max": limit or "max", "memory.high": "max", "memory.current": used, "memory.stat": stat}
    stat = f"active_file 0\ntotal_cache {cache}\ntotal_inactive_file {inactive}\ntotal_active_file {active}"
    return {"memory.limit_in_bytes": limit or V1_UNLIMITED, "memory.usage_in_bytes": used, "memory.stat": stat}


@pytest.mark.parametrize("version", [1, 2])
class TestBothVersions:
    def test_a_container_has_its_limit_less_what_it_uses(self, machine, version):
        assert machine(version, "/", {".": group(version, 4 * GB, 1 * GB)}) == 3 * GB

    def test_a_container_that_sees_the_hosts_name_for_its_group_finds_it(self, machine, version):
        groups = {".": group(version, 4 * GB, 1 * GB)}
        assert machine(version, "/docker/abc", groups, root="/docker/abc") == 3 * GB

    def test_a_slurm_task_is_bound_by_its_job(self, machine, version):
        groups = {
            "slurm/job_7": group(version, 16 * GB, 10 * GB),
            "slurm/job_7/step_0": group(version, None, 1 * GB),
            "slurm/job_7/step_0/task_0": group(version, None, 1 * GB),
            "slurm/job_8": group(version, 1 * GB, 0),
        }
        assert machine(version, "/slurm/job_7/step_0/task_0", groups) == 6 * GB

    def test_a_parent_that_siblings_have_filled_counts_though_its_limit_is_higher(self, machine, version):
        groups = {"pod": group(version, 20 * GB, 19 * GB), "pod/own": group(version, 8 * GB, 1 * GB)}
        assert machine(version, "/pod/own", groups) == 1 * GB

    def test_page_cache_is_available_and_shared_memory_is_not(self, machine, version):
        full = group(version, 10 * GB, 10 * GB, active=4 * GB, inactive=3 * GB, shared=2 * GB)
        assert machine(version, "/", {".": full}) == 7 * GB

    def test_a_group_over_its_limit_has_nothing(self, machine, version):
        assert machine(version, "/", {".": group(version, 4 * GB, 5 * GB)}) == 0

    @pytest.mark.parametrize("limit", [None, 2 * MACHINE])
    def test_the_machine_is_the_bound_where_no_limit_is_lower(self, machine, version, limit):
        assert machine(version, "/user", {"user": group(version, limit, 1 * GB)}) == MACHINE


def test_a_limit_that_throttles_counts(machine):
    assert machine(2, "/", {".": group(2, None, 1 * GB) | {"memory.high": 3 * GB}}) == 2 * GB


def test_version_1_tells_the_limit_of_a_parent_that_is_not_mounted(machine):
    own = group(1, None, 1 * GB) | {"memory.stat": f"hierarchical_memory_limit {5 * GB}"}
    assert machine(1, "/pod/own", {".": own}, root="/pod/own") == 4 * GB


def test_a_system_without_cgroups_has_the_machines_memory(machine):
    assert resources.available_memory() == MACHINE
