"""Settle a seq2seq run's model once the rounds are over: its decoding settings, and whether round 0 is better."""

import logging
from dataclasses import asdict

from torch import Tensor

from fedloom.config import Config
from fedloom.config.decoding import ROUGES, Decoding
from fedloom.errors import DamagedFileError
from fedloom.models.generation import build_generation_config
from fedloom.models.runner import ModelRunner
from fedloom.runs import checkpoints
from fedloom.runs.folder import RunFolder
from fedloom.runs.writer import RunWriter
from fedloom.server.decoding import choose_decoding, rouge_gain, score_decoding
from fedloom.server.federation import Federation

logger = logging.getLogger(__name__)


def settle_decoding(federation: Federation, weights: Tensor, config: Config, folder: RunFolder, best_round: int) -> int:
    """Choose `federation.decoding` for `weights`, which are the best round's, and return the round to keep.

    The rounds were compared under the first settings. If round 0 is better under the chosen ones, it is loaded.
    """
    first = federation.decoding
    scores = choose_decoding(federation, weights, config, folder.rounds()[best_round]["val"])
    chosen = federation.decoding
    if chosen == first or best_round == 0 or config.best_by not in ROUGES:
        return best_round

    assert chosen
    start = weights.clone()
    try:
        checkpoints.load_into(folder.weights_path(0), federation.layout.named(start))
    except DamagedFileError as damage:
        logger.warning("%s Keeping the decoding settings that the rounds were compared under.", damage.finding)
        federation.decoding = first
        return best_round
    federation.sums.go_to(0)
    start_is_better = False
    try:
        start_is_better = rouge_gain(score_decoding(federation, start, chosen), scores, config) > 0
    finally:
        if not start_is_better:
            federation.sums.go_to(best_round)
    if not start_is_better:
        return best_round
    weights.copy_(start)
    return 0


def adopt_decoding(decoding: Decoding | None, runner: ModelRunner, config: Config, writer: RunWriter) -> None:
    """Record the run's final settings, and make the runner's model generate with them and save them."""
    if decoding is None:
        return
    writer.update(decoding=asdict(decoding))
    chosen = config.model_copy(update=asdict(decoding))
    runner.model.generation_config = build_generation_config(runner.model, runner.tokenizer, chosen)
