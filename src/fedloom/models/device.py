"""Choose the device, threads, precision and kernel. The last two are chosen by timing them once on each machine."""

import contextlib
import hashlib
import json
import logging
import math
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

_ONEDNN_KERNELS = ("onednn", "mixed")
_MIN_BF16_SPEEDUP = 1.25  # bf16 costs digits, so a smaller gain is not worth it

# The benchmark: a feed-forward block.
_WIDTH = 512
_INNER_WIDTH = 2048
_TRIALS = 8
# A library's first call may take seconds to load it, so an untimed pass with a few tokens goes first.
_WARMUP_TOKENS = 16
# On a CPU the count lies between two of the sizes that bf16 pads to, so that bf16 pays for its padding too.
_TRIAL_TOKENS = {"cpu": 800, "cuda": 8192}
# A candidate that is so many times slower than the best is not timed again.
_MAX_SLOWDOWN_AFTER_ONE_TRIAL = 20
_MAX_SLOWDOWN = 3

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machine:
    """How a run computes on this machine, with every `auto` resolved."""

    device: torch.device
    threads: int
    precision: Literal["fp32", "bf16"]
    kernel: str

    def options(self) -> dict[str, object]:
        """Return the options that pin this choice."""
        return {"device": str(self.device), "threads": self.threads, "precision": self.precision, "kernel": self.kernel}


def configure_machine(config: Config) -> Machine:
    """Resolve each `auto`, and set torch's threads and attention kernels, which `borrowing_process` restores."""
    device = find_device(config.device)
    torch.set_num_threads(config.threads or torch.get_num_threads())
    # cuDNN's attention builds a plan for each new shape, and the shapes here seldom come again.
    torch.backends.cuda.enable_cudnn_sdp(False)
    precision = config.precision
    kernel = str(config.kernel)
    if kernel in _ONEDNN_KERNELS and not has_onednn():
        raise FedloomError(f"--kernel {kernel} needs oneDNN, which this PyTorch lacks. Set the kernel to blas.")
    if config.reference or device.type == "cuda":
        kernel = "blas"
    if config.base_precision == "bf16":
        precision = "bf16"
        kernel = "blas"
    # In bf16, a row's gradient depends too much on the other rows in its batch to be clipped there.
    if precision == "auto" and (config.reference or config.dp == "sample"):
        precision = "fp32"

    seconds = _timings(device) if "auto" in (precision, kernel) else {}
    if kernel == "auto":
        fp32_kernels = [name for name in seconds if name != "bf16"]
        kernel = min(fp32_kernels, key=seconds.__getitem__)
    if precision == "auto":
        is_bf16_faster = _MIN_BF16_SPEEDUP * seconds["bf16"] < seconds.get(kernel, 0)
        precision = "bf16" if is_bf16_faster else "fp32"
    return Machine(device, torch.get_num_threads(), precision, kernel)


def find_device(name: str) -> torch.device:
    """Return the device that --device names. `auto` is a GPU if there is one that works."""
    if name != "auto":
        device = torch.device(name)
    elif torch.cuda.is_available() and _can_use_first_gpu():
        device = torch.device("cuda")
    else:
        device = torch.device("cpu")
    if device.type == "cuda":
        gpu_count = torch.cuda.device_count()
        if (device.index or 0) >= gpu_count:
            raise FedloomError(f"--device is {name}, but PyTorch sees {gpu_count} GPUs here. Use --device cpu.")
        problem = _gpu_problem(device)
        if problem:
            raise FedloomError(f"--device is {name}, but {problem}. Use --device cpu.")
    return device


def _can_use_first_gpu() -> bool:
    problem = _gpu_problem(torch.device("cuda"))
    if problem:
        logger.warning("Using the CPU, since %s.", problem)
    return problem is None


def _gpu_problem(device: torch.device) -> str | None:
    """Return why PyTorch cannot compute on a GPU that it sees, as when its build has no kernels for so old a one."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        first_line = str(error).partition("\n")[0]
        return f"this PyTorch cannot compute on the GPU ({first_line})"
    return None


def cache_folder() -> Path:
    """Return fedloom's folder in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedloom"


def _timings(device: torch.device) -> dict[str, float]:
    """Return the seconds that bf16 and each fp32 kernel take on this machine, from the cache if they are there."""
    cache = cache_folder() / f"trial-{_machine_digest(device)}.json"
    with contextlib.suppress(OSError, ValueError):
        stored: dict[str, float] = json.loads(cache.read_bytes())
        return stored
    candidates = ["blas", "bf16"]
    if device.type == "cpu" and has_onednn():
        candidates += _ONEDNN_KERNELS
    with torch.random.fork_rng(devices=[]):
        seconds = _benchmark(candidates, device)
    with contextlib.suppress(OSError):  # without a cache the next run only times them again
        cache.parent.mkdir(0o700, parents=True, exist_ok=True)
        cache.touch(0o600)
        cache.write_text(json.dumps(seconds))
    return seconds


def _machine_digest(device: torch.device) -> str:
    """Return a digest of all that the timings depend on."""
    facts = [platform.machine(), platform.processor(), torch.__version__, torch.get_num_threads()]
    cpuinfo = Path("/proc/cpuinfo")
    if device.type == "cuda":
        facts.append(torch.cuda.get_device_name(device))
    elif cpuinfo.exists():
        facts += sorted({line for line in cpuinfo.read_text().splitlines() if line.startswith(("model", "flags"))})
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _benchmark(candidates: list[str], device: torch.device) -> dict[str, float]:
    """Return each candidate's shortest time for a pass through a feed-forward block. They take turns."""
    layers = [torch.nn.Linear(_WIDTH, _INNER_WIDTH).to(device), torch.nn.Linear(_INNER_WIDTH, _WIDTH).to(device)]
    for layer in layers:
        layer.weight.grad = torch.zeros_like(layer.weight)
    for candidate in candidates:
        _time_pass(layers, candidate, _WARMUP_TOKENS, device)

    # Where bf16 is emulated, one full pass would take seconds.
    few_tokens = {name: _time_pass(layers, name, _WARMUP_TOKENS, device) for name in candidates}
    emulated_from = _MAX_SLOWDOWN_AFTER_ONE_TRIAL * few_tokens["blas"]
    is_bf16_emulated = device.type == "cpu" and few_tokens.get("bf16", 0) > emulated_from
    shortest = dict.fromkeys(candidates, math.inf)
    for trial in range(_TRIALS):
        # The count differs from trial to trial, as in training, since oneDNN pays for each new shape.
        token_count = _TRIAL_TOKENS[device.type] + trial
        max_slowdown = _MAX_SLOWDOWN_AFTER_ONE_TRIAL if trial == 1 else _MAX_SLOWDOWN
        for candidate in candidates:
            if candidate == "bf16" and is_bf16_emulated:
                continue
            if trial > 0 and shortest[candidate] > max_slowdown * min(shortest.values()):
                continue
            seconds = _time_pass(layers, candidate, token_count, device)
            shortest[candidate] = min(shortest[candidate], seconds)
    return shortest


def _time_pass(layers: list[torch.nn.Linear], candidate: str, token_count: int, device: torch.device) -> float:
    """Return the seconds of one forward and backward pass."""
    # On a CPU, this thread's own time, which other programs on a busy machine do not stretch.
    clock = time.thread_time if device.type == "cpu" else time.perf_counter
    hidden = torch.ones(token_count, _WIDTH, device=device, requires_grad=True).sin()
    start = clock()
    with torch.enable_grad(), torch.autocast(device.type, torch.bfloat16, enabled=candidate == "bf16"):
        for layer in layers:
            hidden = linear(layer, hidden, candidate)
        hidden.backward(hidden.detach())
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return clock() - start
