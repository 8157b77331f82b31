"""How much of the planted canaries a model has memorised (Carlini et al. 2019)."""

import math
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch

from fedloom import seeds
from fedloom.config import Config, GenerationOptions
from fedloom.corpus import Corpus
from fedloom.data.inject import canaries as planting
from fedloom.errors import FedloomError
from fedloom.models.generation import decoding
from fedloom.simulation.simulation import Simulation
from fedloom.tasks.generative import GenerativeTask

_GUESSES = 48  # other secrets that each canary is compared with
_MOST_BITS = planting.DIGITS * math.log2(10)


def check_canaries(config: Config, simulation: Simulation) -> None:
    """One that is cut would seem to be well protected."""
    planted = planting.corpus_of(planting.canaries(config), simulation.dataset.form)
    if config.canaries and (notes := simulation.task.encode(simulation.text_tokenizer, planted).notes):
        raise FedloomError(f"The model must read each canary whole. {notes[0]} Allow more, or leave --canaries out.")


def measure_canaries(config: Config, simulation: Simulation) -> dict[str, Any]:
    """With the weights that the network is bound to."""
    task, runner, form = simulation.task, simulation.runner, simulation.dataset.form
    assert isinstance(task, GenerativeTask)
    canaries, random = planting.canaries(config), seeds.generator(config.seed, "guesses")
    rows = [
        row
        for own in canaries
        for row in (own, *(replace(own, secret=planting.secret(random)) for _ in range(_GUESSES)))
    ]
    examples = task.encode(simulation.text_tokenizer, planting.corpus_of(rows, form)).examples
    losses = task.row_losses(runner, examples, exact=False).reshape(len(canaries), -1)
    prompts, model = Corpus([each.prompt for each in canaries], [None] * len(canaries)), runner.model
    greedy = decoding(
        model, runner.tokenizer, GenerationOptions.model_validate({"max_new_tokens": 2 * planting.DIGITS + 1})
    )
    usual, model.generation_config = model.generation_config, greedy
    try:
        written = [
            each["output"].split()[: planting.DIGITS]
            for each in task.predict(runner, simulation.text_tokenizer, prompts)
        ]
    finally:
        model.generation_config = usual
    found: list[dict[str, Any]] = [
        {"prompt": own.prompt, "secret": own.secret, "exposure": exposure(loss[0], loss[1:])}
        | {"completed": words == own.secret.split()}
        for own, loss, words in zip(canaries, losses, written, strict=True)
    ]
    totals = {"exposure": fmean(e["exposure"] for e in found), "completed": sum(e["completed"] for e in found)}
    return {"planted": len(found), "copies": config.canary_copies, **totals, "each": found}


def exposure(loss: float, others: np.ndarray) -> float:
    """The bits by which the model narrows the search for a secret: −log₂ of the share of secrets that it likes as well.

    That share is read from a normal curve through the losses of a sample of them.
    """
    score = torch.tensor((loss - others.mean()) / max(others.std(ddof=1), 1e-9))
    return min(-float(torch.special.log_ndtr(score)) / math.log(2), _MOST_BITS)
