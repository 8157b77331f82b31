"""The memory that passes are sized for."""

import torch

from fedloom import resources
from fedloom.models import memory


def test_on_the_cpu_the_limit_of_the_container_counts(monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 123)
    assert memory.free_bytes(torch.device("cpu")) == 123


def test_on_cuda_the_blocks_that_torch_has_cached_are_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 700)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 200)
    assert memory.free_bytes(torch.device("cuda:0")) == 600
