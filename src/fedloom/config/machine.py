"""The options that suit a run to its machine."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from fedloom.config.fields import Options, Scope, option


class MachineOptions(Options):
    """The machine"""

    device: str = option("auto", "DEVICE", "cpu, cuda or cuda:N; auto takes a GPU where there is one.", Scope.SITE)
    precision: Literal["auto", "fp32", "bf16"] = option(
        "auto",
        "auto|fp32|bf16",
        "The precision of matrix products; auto times both, once a machine.",
        Scope.SHARED,
        site_may_set=True,
    )
    kernel: Literal["auto", "blas", "onednn", "mixed"] = option(
        "auto", "NAME", "The library for fp32 products on a CPU: blas, onednn or mixed; auto times them.", Scope.SITE
    )
    workers: int = option(
        1,
        "N",
        "Spread a simulation's clients over N processes, each with a GPU if any.",
        Scope.SIMULATION,
        ge=1,
        le=1024,
    )
    threads: int | None = option(
        None,
        "N",
        "CPU threads of each worker. Default: PyTorch's choice, shared among them.",
        Scope.SITE,
        ge=1,
        le=4096,
    )
    base_precision: Literal["fp32", "bf16"] = option(
        "fp32",
        "fp32|bf16",
        "How frozen weights are stored. bf16 halves their memory, and computes in bf16.",
        Scope.SHARED,
    )
    micro_batch: Annotated[int, Field(ge=1)] | Literal["auto"] = option(
        "auto",
        "TOKENS",
        "The tokens in one forward pass. A larger batch uses gradient accumulation. auto fits the memory.",
        Scope.SITE,
    )
    checkpointing: Literal["auto", "on", "off"] = option(
        "auto",
        "auto|on|off",
        "Gradient checkpointing: compute activations again in the backward pass. auto does so if a row would not fit.",
        Scope.SITE,
    )
    cache_mb: int = option(
        2048, "MB", "Frozen layers run once if their outputs fit in this much memory.", Scope.SITE, ge=0
    )
    reference: bool = option(
        False,
        "",
        "Turn the padding-free fast path off: use padded batches, the stock model and the stock optimiser.",
        Scope.SHARED,
    )

    @field_validator("device")
    @classmethod
    def _device_is_known(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", value):
            raise ValueError("give auto, cpu, cuda or cuda:N")
        return value
