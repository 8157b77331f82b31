"""A site's rows, read and split as those of one client in a simulation."""

from dataclasses import replace

from fedloom.config import Config
from fedloom.corpus import Form
from fedloom.data.dataset import FederatedDataset, partition_rows
from fedloom.data.load import Rows, read_rows


def read_site_rows(config: Config, form: Form | None = None) -> Rows:
    how = config.model_dump(include={"task", "group_column", "split_column", "limit"})
    return read_rows(config.data[0], config, form=form, **how)


def split_site_rows(config: Config, rows: Rows, name: str) -> FederatedDataset:
    named = replace(rows, clients=[name] * len(rows.texts), notes=[])
    return replace(partition_rows(config, [named], {}), files=[rows])
