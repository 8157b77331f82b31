import os
import subprocess
import sys

import pytest
import torch

from fedloom.models import process_settings


def test_a_library_call_restores_the_thread_count_and_the_environment_even_if_it_fails(monkeypatch):
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "7")
    threads = torch.get_num_threads()
    seen = []

    @process_settings.borrowing_process()
    def call():
        torch.set_num_threads(threads + 1)
        seen.extend([os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"], os.environ["LRU_CACHE_CAPACITY"]])
        raise KeyError

    with pytest.raises(KeyError):
        call()
    assert seen == ["64", "7"]
    assert torch.get_num_threads() == threads
    assert "ONEDNN_PRIMITIVE_CACHE_CAPACITY" not in os.environ
    assert os.environ["LRU_CACHE_CAPACITY"] == "7"


def test_only_tuning_changes_the_environment_and_it_needs_no_torch(monkeypatch):
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    script = """
import os, sys
before = dict(os.environ)
from fedloom.models.process_settings import tune_process
assert os.environ == before
tune_process()
assert os.environ["LRU_CACHE_CAPACITY"] == "64"
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
