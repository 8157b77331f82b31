"""Refuse a model that cannot read the user's text."""

from typing import Any

from fedloom.config import Config
from fedloom.config.candidates import READS_ANY_SCRIPT
from fedloom.data.dataset import FederatedDataset
from fedloom.errors import FedloomError
from fedloom.models.coverage import measure_coverage


class UnreadableTextError(FedloomError):
    """A model's tokenizer does not know the words of the user's text."""


def check_readable(config: Config, dataset: FederatedDataset, tokenizer: Any) -> None:
    """Raise unless the tokenizer knows the words of each file: its texts, and any second texts or targets."""
    if not config.release.chooses_model:
        return
    for source, texts, as_targets in _texts_by_file(dataset):
        coverage = measure_coverage(tokenizer, texts, as_targets=as_targets)
        if coverage.is_readable:
            continue
        remedy = "Give --model one that was pretrained on this language"
        if config.model != READS_ANY_SCRIPT[dataset.task]:
            remedy += f", such as {READS_ANY_SCRIPT[dataset.task]}"
        unknown = f"{coverage.unknown_share:.0%} of its tokens are unknown"
        raise UnreadableTextError(f"{config.model} cannot read the text in {source}: {unknown}. {remedy}.")


def _texts_by_file(dataset: FederatedDataset) -> list[tuple[str, list[str], bool]]:
    """Return, for each file and each column of text: the file's name, the texts, and whether they are targets."""
    columns = [(dataset.texts, False)]
    if dataset.corpus.pairs:
        columns.append((list(dataset.corpus.pairs), False))
    if dataset.form in ("target", "completion"):
        columns.append((list(dataset.corpus.answers), dataset.form == "target"))
    found = []
    start = 0
    for rows in dataset.all_files:
        stop = start + len(rows.texts)
        found += [(rows.source, column[start:stop], as_targets) for column, as_targets in columns]
        start = stop
    return found
