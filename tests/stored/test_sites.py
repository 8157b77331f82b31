"""Kits, policies, journals, served runs and sites' state as the release wrote them."""

import contextlib
import json
import socket
import subprocess
import sys

import pytest
from frozen import TOLERANCE, assert_matches

import fedloom
from fedloom.privacy.channel import Refusal
from fedloom.reporting.progress import Progress
from fedloom.sites.pki.kit import open_kit
from fedloom.sites.site.job_checks import read_run_record
from fedloom.sites.site.join_settings import site_options
from fedloom.sites.site.policy import Policy
from fedloom.sites.site.site import Site

RUNS = ["served/private", "served/secure", "served/scaffold", "reports/private-a", "reports/secure-a"]


def use_a_free_port(kits):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for path in kits.glob("*/kit.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"port": port}))


def dry_run(cli, frozen, kit):
    code, output, error = cli("join", frozen.root / kit, "--dry-run", "--json", data=frozen.root / "data/a.csv")
    assert code == 0, error
    return json.loads(output)


@pytest.mark.parametrize("name", RUNS)
def test_a_served_run_and_a_sites_report_open_and_predict_as_they_did(frozen, cli, name):
    run = fedloom.Run(frozen.unpack(f"sites/{name}"))
    frozen.assert_opens(run, f"sites/{name}")
    assert cli("show", run.path)[0] == 0


@pytest.mark.parametrize("kit", ["sites/kits/a", "sites-secure/kits/a"])
def test_a_kit_keeps_its_peers_its_policy_and_the_privacy_that_it_has_spent(frozen, cli, kit):
    frozen.unpack(kit)
    found = dry_run(cli, frozen, kit)
    assert found["epsilon_spent"] > 2
    assert_matches(found, frozen.expected[kit], 1e-9, ignored={"leaves", "notes"})


def test_a_kit_that_was_used_under_umask_002_opens(frozen, cli):
    """The release made a kit's folder, keys and policy private, and left its journal and state to the umask."""
    kit = frozen.unpack("sites/kits/a")
    for path in kit.rglob("*"):
        mode = path.stat().st_mode
        if mode & 0o040:
            path.chmod(mode | 0o020)
    assert (kit / "journal.jsonl").stat().st_mode & 0o777 == 0o664
    assert dry_run(cli, frozen, "sites/kits/a")["epsilon_spent"] == frozen.expected["sites/kits/a"]["epsilon_spent"]


def test_a_stored_authority_signs_a_stored_request_and_changes_the_members(frozen, cli):
    kits = frozen.unpack("sites/kits")
    request = frozen.unpack("sites/request")
    result = fedloom.provision(kits, sign=request / "request.json", add="e", remove="b", renew="a")
    assert result["sites"] == ["a", "c", "e", "d"]
    for path in (kits / "d").iterdir():
        path.rename(request / path.name)
    assert dry_run(cli, frozen, "sites/request")["peers"] == ["a", "c", "e"]
    assert dry_run(cli, frozen, "sites/kits/a")["peers"] == ["c", "e", "d"]


@pytest.mark.end_to_end
def test_a_site_writes_its_report_from_the_final_model_in_its_kit(frozen, tmp_path):
    kit = frozen.unpack("sites/kits/c")
    assert len(list(kit.glob("state/*/conclusion.safetensors"))) == 1
    command = [sys.executable, "-m", "fedloom", *join_arguments(frozen, "c", tmp_path / "report")]
    subprocess.run(command, check=True, timeout=300)

    report = fedloom.Run(tmp_path / "report")
    served = frozen.expected["sites/served/scaffold"]
    assert_matches(report.summary()["test"], served["summary"]["clients"][2]["test"], TOLERANCE)
    assert_matches(report.predict(frozen.texts), served["predictions"], TOLERANCE)


def join_arguments(frozen, site, out):
    arguments = ["join", frozen.root / "sites/kits" / site, "--data", frozen.root / f"data/{site}.csv", "--out", out]
    return [*arguments, "--threads", "1", "--device", "cpu", "--kernel", "blas"]


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("name", ["secure", "scaffold"])
@pytest.mark.end_to_end
def test_a_served_run_resumes_on_its_sites_to_the_result_of_the_uninterrupted_run(frozen, tmp_path, name):
    sites = frozen.unpack(f"sites-{name}").rename(frozen.root / "sites")
    use_a_free_port(sites / "kits")
    assert fedloom.Run(sites / "served" / name).summary()["status"] == "interrupted"

    commands = [join_arguments(frozen, site, tmp_path / site) for site in "abc"]
    commands.append(["resume", sites / "served" / name])
    with contextlib.ExitStack() as stack:
        processes = []
        for arguments in commands:
            process = stack.enter_context(subprocess.Popen([sys.executable, "-m", "fedloom", *arguments]))
            stack.callback(process.kill)
            processes.append(process)
        for process in reversed(processes):
            assert process.wait(300) == 0

    frozen.assert_trained_like(fedloom.Run(sites / "served" / name), f"sites/served/{name}")
    frozen.assert_trained_like(fedloom.Run(tmp_path / "a"), f"sites/reports/{name}-a")


@pytest.mark.parametrize("name", ["secure", "scaffold"])
def test_under_todays_default_policy_a_secure_run_goes_on_and_a_plain_one_needs_consent(frozen, name):
    sites = frozen.unpack(f"sites-{name}").rename(frozen.root / "sites")
    kit = open_kit(sites / "kits/a", is_server=False)
    run = json.loads((sites / "served" / name / "run.json").read_text())["served"]["job"]["run"]
    job = read_run_record(kit.path / "state" / run).job
    own = site_options(frozen.root / "data/a.csv", {"threads": 1, "device": "cpu", "kernel": "blas"})

    def session(**settings):
        return Site(kit, Policy(**settings), own, Progress(quiet=True)).session_for(job)

    if name == "secure":
        assert session().config.is_secure
        return
    with pytest.raises(Refusal, match="demands --secure"):
        session()
    assert session(secure=False).config.algorithm == "scaffold"
