"""What the surroundings do to a command gives its own exit code, and no traceback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FEDLOOM = [sys.executable, "-m", "fedloom"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_full_standard_output_is_named(trained, flags):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*FEDLOOM, "show", trained.path, *flags], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert line.startswith("Error: Cannot write to standard output")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_ends_the_command_quietly(trained, flags):
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    done = subprocess.run([*FEDLOOM, "show", trained.path, *flags], stdout=writing_end, stderr=subprocess.PIPE)
    os.close(writing_end)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("module", ["typer", "pydantic", "torch"])
def test_ctrl_c_during_an_import_gives_no_traceback(topics, module):
    program = f"""
import signal, sys

def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
from fedloom.cli.main import main
main()
"""
    done = subprocess.run([sys.executable, "-c", program, "train", topics], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")
