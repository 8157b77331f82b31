"""The plug-in in grid.py, on small test files."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = '@pytest.mark.parametrize("case", range(5))'


@pytest.fixture
def collect(tmp_path):
    def run(decorators, *flags):
        source = "\n".join(["import pytest", *decorators, "def test_it(case): pass"])
        (tmp_path / "test_sample.py").write_text(source)
        (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = grid")
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", "pytest", "-p", "grid", "--collect-only", "--quiet", *flags]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("every", "flags", "expected"), [(2, [], [0, 2, 4]), (9, [], [0]), (2, ["--all"], [0, 1, 2, 3, 4])]
)
def test_a_grid_runs_its_first_case_and_every_nth_after_it(collect, every, flags, expected):
    output = collect([f"@pytest.mark.grid(every={every})", CASES], *flags).stdout
    collected = [line for line in output.splitlines() if "::" in line]
    assert collected == [f"test_sample.py::test_it[{case}]" for case in expected]


@pytest.mark.parametrize(
    "decorators",
    [
        ["@pytest.mark.grid(every=0)", CASES],
        ["@pytest.mark.skip", CASES],
        ['@pytest.mark.parametrize("case", [])'],
        [
            "@pytest.mark.grid(every=2)",
            '@pytest.mark.parametrize("case", [pytest.param(0, marks=pytest.mark.skip), 1])',
        ],
    ],
)
def test_a_test_with_no_case_in_the_default_run_is_an_error(collect, decorators):
    result = collect(decorators)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "test_sample.py::test_it has no case in the default run" in result.stderr
