"""A user's arguments as a configuration, and the data that goes with it."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.config import IN_MEMORY, Config, conflicts, validate
from fedloom.config.task_defaults import with_privacy_defaults, with_task_defaults
from fedloom.data.dataset import FederatedDataset, fingerprint, load_dataset
from fedloom.data.load import Rows
from fedloom.errors import FedloomError, counted, quoted_list
from fedloom.reporting.format import roles
from fedloom.runs.config_file import read_toml
from fedloom.runs.locations import Location


@dataclass(frozen=True)
class Inputs:
    """A configuration, and the frames or datasets that it can only mark as being in memory."""

    config: Config
    objects: Mapping[str | int, object]  # by place in `data`, or by split

    def load_dataset(self) -> tuple[Config, FederatedDataset]:
        """The rows, and the configuration with the defaults of the task that they are for."""
        data = [self._source(place, name) for place, name in enumerate(self.config.data)]
        dataset = load_dataset(self.config, data, self.servers(), self._embed)
        return with_task_defaults(self.config, dataset.task, dataset.form, dataset.label_names), dataset

    def servers(self) -> dict[str, object]:
        """What --val and --test name, where they are not shares."""
        own = {"val": self.config.val, "test": self.config.test}
        return {split: self._source(split, name) for split, name in own.items() if isinstance(name, str)}

    def _source(self, key: str | int, name: str) -> object:
        if name == IN_MEMORY and key not in self.objects:
            keyword = key if isinstance(key, str) else "data"
            raise FedloomError(f"The run's {keyword} was a frame or a dataset. Pass it again, as {keyword}=...")
        return self.objects.get(key, name)

    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        from fedloom.models.embedding import embed  # slow to import, and few partitions need it

        return embed(self.config.embedder, texts, self.config.device, "--embedder")


def gather_inputs(data: object, file: Location | None, options: Mapping[str, Any]) -> Inputs:
    """Options override the file's."""
    given = {key: value for key, value in options.items() if value is not None}
    objects: dict[str | int, object] = {}

    def name(key: str | int, source: object) -> object:
        if isinstance(source, str | os.PathLike | int | float):
            return source
        objects[key] = source
        return IN_MEMORY

    several = [] if data is None else data if isinstance(data, list | tuple) else [data]
    if several:
        given["data"] = [name(place, source) for place, source in enumerate(several)]
    given |= {split: name(split, given[split]) for split in ("val", "test") if split in given}
    stored = read_toml(Path(file)) if file else {}
    if "model" in given and stored.get("model") not in (None, given["model"]):
        stored.pop("revision", None)  # a revision belongs to the file's model
    config = with_privacy_defaults(validate(Config, stored | given))
    if "revision" in given and config.model and Path(config.model).is_dir():
        raise FedloomError(f"--revision is for a model on the hub, and {config.model} is a folder. Leave it out.")
    conflicts.check(config)
    return Inputs(config, objects)


def source_records(dataset: FederatedDataset) -> list[dict[str, Any]]:
    """What was read from each source, as `inspect` and run.json give it."""
    files = [("train", rows) for rows in dataset.files] + list(dataset.server_files.items())
    return [
        {"role": role, "source": rows.source, "rows": len(rows.texts), "skipped": rows.skipped}
        | {**rows.columns, **rows.reading, "fingerprint": fingerprint(rows)}
        for role, rows in files
    ]


def describe_reading(rows: Rows) -> list[str]:
    how = ", ".join(str(rows.reading[key]) for key in ("format", "encoding") if key in rows.reading)
    first = f"Read {counted(len(rows.texts), 'row')} from {rows.source} ({how})"
    return [": ".join(filter(None, [first, roles(rows.columns)])) + ".", *rows.notes]


def data_warnings(config: Config, dataset: FederatedDataset, used: FederatedDataset) -> list[str]:
    """What a user should know of the way that the rows fell. `used` lacks those of clients that were set aside."""
    said = []
    if dataset.left_out:
        said.append(f"Left out, since no row fell to them: {quoted_list(dataset.left_out)}.")
    if idle := [name for name, held in dataset.clients.items() if not len(held["train"])]:
        said.append(f"Left out of training, since all their rows are held out: {quoted_list(idle)}.")
    trained = used.label_counts(used.rows_of("train"))
    if untrained := [name for name, count in zip(dataset.label_names, trained, strict=True) if not count]:
        said.append(f"No training row has the label {quoted_list(untrained)}, so the model cannot learn it.")
    if (clusters := dataset.owners.clusters) is not None:
        said.append(f"The rows were dealt by {clusters.max() + 1} clusters of their texts, from {config.embedder}.")
    said += [f"Planted in {quoted_list(fault.clients)}: {fault.description}." for fault in dataset.faults]
    spellings = Counter(name.casefold() for name in dataset.clients)
    if alike := [name for name in dataset.clients if spellings[name.casefold()] > 1]:
        said.append(f"These names differ only in case, and are separate clients: {quoted_list(alike)}.")
    for split in ("val", "test"):
        if not len(used.rows_of(split)) and getattr(config, split) != 0:
            said.append(f"No row fell into the {split} split, so there will be no {split} scores.")
    if dataset.server or config.group_column or config.split_column:  # a hash of the text cannot leak
        for split, other in (("val", "train"), ("test", "train"), ("test", "val")):
            if leaked := used.overlap(split, other):
                said.append(
                    f"The text of {counted(leaked, split + ' row')} is in {other} too, which flatters the score."
                )
    return said
