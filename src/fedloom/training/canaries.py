"""Measure how much of the planted canaries a model has memorised (Carlini et al. 2019)."""

import math
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch

from fedloom import seeds
from fedloom.config import Config
from fedloom.config.decoding import GREEDY
from fedloom.corpus import Corpus
from fedloom.data.inject.canaries import SECRET_DIGITS, canary_corpus_of, make_canaries, random_secret
from fedloom.errors import FedloomError
from fedloom.models.generation import build_generation_config
from fedloom.simulation.simulation import Simulation
from fedloom.tasks.generative import GenerativeTask

_REFERENCE_SECRETS = 48  # random secrets that each canary is compared with
_SECRET_BITS = SECRET_DIGITS * math.log2(10)


def check_canaries(config: Config, simulation: Simulation) -> None:
    """Refuse a run that would truncate a canary, which would then seem to be well protected."""
    if not config.canaries:
        return
    corpus = canary_corpus_of(make_canaries(config), simulation.dataset.form)
    notes = simulation.task.encode(simulation.text_tokenizer, corpus).notes
    if notes:
        raise FedloomError(f"The model must read each canary whole. {notes[0]} Allow more, or leave --canaries out.")


def measure_canaries(config: Config, simulation: Simulation) -> dict[str, Any]:
    """Return each canary's exposure and whether the model completes it, under the weights that are bound."""
    canaries = make_canaries(config)
    losses = _secret_losses(config, simulation)
    completions = _greedy_completions(config, simulation, [canary.prompt for canary in canaries])
    records: list[dict[str, Any]] = []
    for canary, canary_losses, completion in zip(canaries, losses, completions, strict=True):
        records.append(
            {
                "prompt": canary.prompt,
                "secret": canary.secret,
                "exposure": exposure(canary_losses[0], canary_losses[1:]),
                "completed": completion.split()[:SECRET_DIGITS] == canary.secret.split(),
            }
        )
    return {
        "planted": len(records),
        "copies": config.canary_copies,
        "exposure": fmean(record["exposure"] for record in records),
        "completed": sum(record["completed"] for record in records),
        "each": records,
    }


def _secret_losses(config: Config, simulation: Simulation) -> np.ndarray:
    """Return a row for each canary: the loss of its true secret, and then those of the reference secrets."""
    task = simulation.task
    assert isinstance(task, GenerativeTask)
    canaries = make_canaries(config)
    generator = seeds.generator(config.seed, "guesses")
    candidates = []
    for canary in canaries:
        candidates.append(canary)
        candidates += [replace(canary, secret=random_secret(generator)) for _ in range(_REFERENCE_SECRETS)]
    corpus = canary_corpus_of(candidates, simulation.dataset.form)
    examples = task.encode(simulation.text_tokenizer, corpus).examples
    return task.row_losses(simulation.runner, examples, exact=False).reshape(len(canaries), -1)


def _greedy_completions(config: Config, simulation: Simulation, prompts: list[str]) -> list[str]:
    """Return what the model writes after each prompt, whatever the run's options for generation."""
    runner = simulation.runner
    model = runner.model
    greedy = asdict(GREEDY) | {"temperature": 0.0, "max_new_tokens": 2 * SECRET_DIGITS + 1}
    run_generation_config = model.generation_config
    model.generation_config = build_generation_config(model, runner.tokenizer, config.model_copy(update=greedy))
    try:
        corpus = Corpus(prompts, [None] * len(prompts))
        predictions = simulation.task.predict(runner, simulation.text_tokenizer, corpus)
        return [prediction["output"] for prediction in predictions]
    finally:
        model.generation_config = run_generation_config


def exposure(loss: float, reference_losses: np.ndarray) -> float:
    """Return the bits by which the model narrows the search for a secret with this loss.

    That is −log₂ of the share of secrets whose loss is as low, read from a normal curve fitted to a sample of them.
    """
    deviation = max(reference_losses.std(ddof=1), 1e-9)
    z_score = torch.tensor((loss - reference_losses.mean()) / deviation)
    bits = -float(torch.special.log_ndtr(z_score)) / math.log(2)
    return min(bits, _SECRET_BITS)
