"""Read and split a site's rows as those of one client in a simulation."""

from dataclasses import replace

from fedloom.config import Config
from fedloom.corpus import Form
from fedloom.data.dataset import FederatedDataset, partition_rows
from fedloom.data.load import Rows, read_rows
from fedloom.data.sources import reading_by_source


def read_site_rows(config: Config, name: str, form: Form | None = None) -> Rows:
    """Read the file or folder that the site of this name gave `join`."""
    read_options = config.model_dump(include={"task", "group_column", "split_column", "limit"})
    reading = reading_by_source(config, {name: config.data[0]})[name]
    return read_rows(config.data[0], reading, form=form, **read_options)


def split_site_rows(config: Config, rows: Rows, name: str) -> FederatedDataset:
    """Return a dataset with one client, `name`, whose rows are split into training, validation and test."""
    client_rows = replace(rows, clients=[name] * len(rows.texts), notes=[])
    dataset = partition_rows(config, {name: client_rows}, {})
    return replace(dataset, files=[rows])
