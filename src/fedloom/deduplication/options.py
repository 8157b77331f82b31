"""The options of `dedup`."""

from typing import Self

from pydantic import model_validator

from fedloom.config import ReadOptions, TaskName
from fedloom.config.fields import option


class DedupOptions(ReadOptions):
    """Counting duplicates"""

    task: TaskName | None = option(
        None, "TASK", "What the rows are for: classify, tag, seq2seq or lm. Default: inferred."
    )
    limit: int | None = option(None, "N", "Use only the first N rows of each file.", ge=1)
    split_column: str | None = option(None, "COLUMN", "A column that says train, val or test for each row.")
    group_column: str | None = option(None, "COLUMN", "Hold rows out by this column's value, as train does.")
    val: float = option(0.1, "SHARE", "The share that train would hold out for validation.", ge=0, lt=1)
    test: float = option(0.1, "SHARE", "The share that train would hold out for test.", ge=0, lt=1)
    seed: int = option(0, "N", "The seed by which train would hold rows out.", ge=0, lt=2**63)
    workers: int | None = option(
        None, "N", "How many processes the parties run in. Default: one a core, unless there is little to do.", ge=1
    )

    @model_validator(mode="after")
    def _check_splits(self) -> Self:
        has_shares = bool(self.model_fields_set & {"val", "test"})
        if self.split_column and has_shares:
            raise ValueError("--split-column already splits the rows. Leave out --val and --test")
        if self.val + self.test >= 1:
            raise ValueError("--val and --test leave no rows to train on. Lower them")
        return self
