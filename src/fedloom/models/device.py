"""Settle the device, threads, precision and kernels, by timing them once on each machine."""

import contextlib
import ctypes
import hashlib
import json
import os
import platform
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from fedloom.config import Config
from fedloom.errors import FedloomError
from fedloom.models.fast.cpu_kernels import has_onednn, linear

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


@dataclass(frozen=True)
class Machine:
    device: torch.device
    threads: int
    precision: Literal["fp32", "bf16"]
    kernel: str

    def options(self) -> dict[str, object]:
        """The options that pin this choice."""
        return {"device": str(self.device), "threads": self.threads, "precision": self.precision, "kernel": self.kernel}


def configure_machine(config: Config) -> Machine:
    """Resolve each `auto`, and set torch's thread count and the allocator."""
    device = find_device(config.device)
    if device.type == "cpu":
        _keep_freed_memory()
    torch.set_num_threads(config.threads or torch.get_num_threads())
    precision, kernel = config.precision, str(config.kernel)
    if kernel in ("onednn", "mixed") and not has_onednn():
        raise FedloomError(f"--kernel {kernel} needs oneDNN, which this PyTorch lacks. Set the kernel to blas.")
    if config.reference or device.type == "cuda":
        kernel = "blas"
    if config.base_precision == "bf16":
        precision, kernel = "bf16", "blas"
    if precision == "auto" and config.reference:
        precision = "fp32"
    if "auto" in (precision, kernel):
        seconds = _timings(device)
        if kernel == "auto":
            kernel = min((name for name in seconds if name != "bf16"), key=seconds.__getitem__)
        if precision == "auto":  # bf16 costs digits, so a small gain is not worth it
            precision = "bf16" if 1.25 * seconds["bf16"] < seconds.get(kernel, 0) else "fp32"
    return Machine(device, torch.get_num_threads(), "bf16" if precision == "bf16" else "fp32", kernel)


def _keep_freed_memory() -> None:
    """glibc gives a step's activations back to the system, and the next step pays a fault for each of their pages."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_M_MMAP_THRESHOLD, 2**28):  # an old version refuses so much
            mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def find_device(name: str) -> torch.device:
    device = torch.device(name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise FedloomError(f"--device is {name}, but PyTorch sees {count} GPUs here. Use --device cpu.")
    return device


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedloom"


def _timings(device: torch.device) -> dict[str, float]:
    cache = cache_folder() / f"{_identity(device)}.json"
    with contextlib.suppress(OSError, ValueError):
        stored: dict[str, float] = json.loads(cache.read_bytes())
        return stored
    ways = ["blas", "bf16", *(["onednn", "mixed"] if device.type == "cpu" and has_onednn() else [])]
    with torch.random.fork_rng(devices=[]):
        seconds = _race(ways, device)
    with contextlib.suppress(OSError):  # without a cache the next run only times them again
        cache.parent.mkdir(0o700, parents=True, exist_ok=True)
        cache.touch(0o600)
        cache.write_text(json.dumps(seconds))
    return seconds


def _identity(device: torch.device) -> str:
    facts = [platform.machine(), platform.processor(), torch.__version__, torch.get_num_threads()]
    if device.type == "cuda":
        facts.append(torch.cuda.get_device_name(device))
    elif (processors := Path("/proc/cpuinfo")).exists():
        facts += sorted({line for line in processors.read_text().splitlines() if line.startswith(("model", "flags"))})
    return "trial-" + hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _race(ways: list[str], device: torch.device) -> dict[str, float]:
    """Each way's least time for a forward and backward pass through a feed-forward block. They take turns."""
    layers = [torch.nn.Linear(512, 2048).to(device), torch.nn.Linear(2048, 512).to(device)]
    for layer in layers:
        layer.weight.grad = torch.zeros_like(layer.weight)
    # This thread's own time, which other programs on a busy machine do not stretch.
    clock = time.thread_time if device.type == "cpu" else time.perf_counter
    least = dict.fromkeys(ways, float("inf"))
    for lap in range(-1, 8):
        # A library's first call may take seconds to load it, so a few tokens go first, and do not count.
        # After that their number differs from lap to lap, as in training, since oneDNN pays for each new shape.
        # On a CPU it lies between two of bf16's sizes, so that bf16 pays for its padding too.
        tokens = 16 if lap < 0 else (800 if device.type == "cpu" else 8192) + lap
        for way in ways:
            if lap > 0 and least[way] > (20 if lap == 1 else 3) * min(least.values()):
                continue
            hidden = torch.ones(tokens, 512, device=device, requires_grad=True).sin()
            start = clock()
            with (
                torch.enable_grad(),
                torch.autocast(device.type, torch.bfloat16, enabled=way == "bf16"),
            ):
                for layer in layers:
                    hidden = linear(layer, hidden, way)
                hidden.backward(hidden.detach())
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            if lap >= 0:
                least[way] = min(least[way], clock() - start)
    return least
