"""Find how much memory this process can still take, within the limit of its container or Slurm job."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

PROC = Path("/proc/self")


@dataclass(frozen=True)
class _Interface:
    """The names that a version of cgroups gives to a group's memory figures."""

    limits: tuple[str, ...]  # files
    usage: str  # a file; it counts the page cache too
    page_cache: tuple[str, ...]  # keys of memory.stat


_V1 = _Interface(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = _Interface(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


def available_memory() -> int:
    """Return the bytes that this process can allocate before the machine or one of its cgroups runs out.

    psutil sees only the machine. Page cache counts as available, since the kernel drops it before it kills a process.
    """
    available = int(psutil.virtual_memory().available)
    for folder, interface in _memory_cgroups():
        headroom = _bytes_under_limit(folder, interface)
        if headroom is not None:
            available = min(available, headroom)
    return available


def _memory_cgroups() -> Iterator[tuple[Path, _Interface]]:
    """Yield the folder of this process's cgroup, and that of each parent that is mounted."""
    cgroup_paths = _cgroup_paths()
    for line in _read(PROC / "mountinfo").splitlines():
        fields = line.split(" ")
        filesystem, _, options = fields[-3:]
        if filesystem == "cgroup2":
            interface = _V2
        elif filesystem == "cgroup" and "memory" in options.split(","):
            interface = _V1
        else:
            continue
        # A container's mount may show only the subtree under `root`.
        root, mount_point = fields[3:5]
        cgroup_path = cgroup_paths.get(interface)
        if cgroup_path is not None and cgroup_path.is_relative_to(root):
            below_root = cgroup_path.relative_to(root)
            for group in (below_root, *below_root.parents):
                yield Path(mount_point, group), interface


def _cgroup_paths() -> dict[_Interface, PurePosixPath]:
    """Return the path of this process's memory cgroup, under each version of cgroups that it has one in."""
    paths = {}
    for line in _read(PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths[_V2] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            paths[_V1] = PurePosixPath(path)
    return paths


def _bytes_under_limit(folder: Path, interface: _Interface) -> int | None:
    """Return the bytes that are left under a cgroup's limit, or None if it has no limit."""
    stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    values = [_read(folder / name).strip() for name in interface.limits]
    values.append(stat.get("hierarchical_memory_limit", ""))  # v1: it covers parents that are not mounted
    limits = [int(value) for value in values if value.isdecimal()]
    if not limits:
        return None
    page_cache = sum(int(stat.get(key, 0)) for key in interface.page_cache)
    usage = int(_read(folder / interface.usage) or 0)
    used = max(usage - page_cache, 0)
    return max(min(limits) - used, 0)


def _read(path: Path) -> str:
    """Return a kernel file's text. It is empty where the system has no such file, or hides it."""
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:
        return ""
