"""Choose how a model runs: by a hand-written forward pass, by the generic one, or else on the reference path."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fedloom.config import Config
from fedloom.errors import first_line, is_out_of_memory
from fedloom.models.device import Machine
from fedloom.models.fast.bart import Bart
from fedloom.models.fast.batch import PackedForward
from fedloom.models.fast.bert import Bert
from fedloom.models.fast.check import difference_from_stock, tolerance
from fedloom.models.fast.family import Family, FamilyForward
from fedloom.models.fast.generic import GenericForward
from fedloom.models.fast.gpt2 import Gpt2
from fedloom.models.fast.runner import FastModelRunner
from fedloom.models.fast.t5 import T5
from fedloom.models.heads import Head
from fedloom.models.load import quietly
from fedloom.models.runner import ModelRunner
from fedloom.models.trainable import TrainableParams

_ROBERTA = partial(Bert, is_roberta=True)
_ENCODERS: dict[str, Callable[[Any], Family]] = {
    "bert": Bert,
    "distilbert": Bert,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
}
FAMILIES: dict[str, dict[str, Callable[[Any], Family]]] = {  # by the kind of head, and the model's type
    "sequence": _ENCODERS,
    "token": _ENCODERS,
    "causal": {"gpt2": Gpt2},
    "seq2seq": {"t5": T5, "mt5": T5, "bart": Bart},
}


def choose_runner(
    model: Any, tokenizer: Any, trainable: TrainableParams, machine: Machine, head: Head, config: Config
) -> ModelRunner:
    """Return the fastest runner that gives the stock model's outputs. Its `path_note` says which that is, and why.

    The choice depends only on the model as it was loaded, so a resumed run makes the same one.
    """
    if config.reference:
        return _reference_runner(model, tokenizer, trainable, machine, "as asked")

    builders: dict[str, Callable[[], PackedForward]] = {}
    family = FAMILIES[head.kind].get(model.config.model_type)
    if family and not _drops_layers(model.config):
        builders["hand-written"] = lambda: FamilyForward(family(model), model, trainable, machine.kernel)
    obstacle = _obstacle_to_generic(model, config)
    if obstacle is None:
        builders["generic"] = lambda: GenericForward(model, trainable, machine.kernel)
    if not builders:
        return _reference_runner(model, tokenizer, trainable, machine, f"since {obstacle}")

    runner = FastModelRunner(model, tokenizer, trainable, machine)
    failures: list[str] = []
    for tier, build in builders.items():
        failure = _try_forward(runner, build, head)
        if failure is None:
            runner.path_note = _fast_path_note(tier, failures)
            return runner
        failures.append(f"the {tier} fast path {failure}")
    return _reference_runner(model, tokenizer, trainable, machine, f"since {', and '.join(failures)}")


def _reference_runner(
    model: Any, tokenizer: Any, trainable: TrainableParams, machine: Machine, reason: str
) -> ModelRunner:
    runner = ModelRunner(model, tokenizer, trainable, machine)
    runner.path_note = f"Taking the reference path, {reason}."
    return runner


def _fast_path_note(tier: str, failures: list[str]) -> str | None:
    if failures:
        return f"Taking the {tier} fast path, since {failures[0]}."
    if tier == "generic":
        return "Taking the generic fast path, which matches the stock model on a few tokens."
    return None  # the usual case


def _drops_layers(model_config: Any) -> bool:
    """Return whether the model has LayerDrop. It acts only in training, so the comparison cannot see it."""
    return any(getattr(model_config, name, 0) for name in ("encoder_layerdrop", "decoder_layerdrop"))


def _obstacle_to_generic(model: Any, config: Config) -> str | None:
    """Return why the generic forward pass is not worth trying, if it is not."""
    model_type = model.config.model_type
    allowed_types = config.release.generic_model_types
    if allowed_types is not None and model_type not in allowed_types:
        return f"the fast path of this run's release did not know {model_type}"
    if model.config.is_encoder_decoder:
        return f"the generic fast path takes no encoder-decoder, and no hand-written one suits this {model_type} model"
    if not model.is_backend_compatible():
        return f"{model_type} does not use transformers' attention interface"
    return None


def _try_forward(runner: FastModelRunner, build: Callable[[], PackedForward], head: Head) -> str | None:
    """Give the runner a forward pass. Return how that fails to match the stock model, or None if it matches."""
    try:
        with quietly():
            runner.forward = build()
            difference = difference_from_stock(runner, head)
    except Exception as error:  # an unknown architecture, or a new transformers, can raise anything
        if is_out_of_memory(error):  # which depends on the moment, and must not decide the path
            raise
        return f"fails on this model ({first_line(error)})"
    if difference <= tolerance(runner):
        return None
    return f"differs from the stock model by a relative {difference:.1g}"
