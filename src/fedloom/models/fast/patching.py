"""Replace the `forward` of some modules for the length of one pass. At all other times the model is the stock one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def replaced_forwards(forwards: Forwards) -> Iterator[None]:
    """Make each module call the given function in place of its `forward`. Its hooks still run."""
    previous = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, previous_forward in previous.items():
            vars(module).pop("forward", None)
            if previous_forward is not None:
                vars(module)["forward"] = previous_forward
