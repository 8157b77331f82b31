"""Define the roles that a table's columns take: the text, the answer and a second text."""

from dataclasses import dataclass, field
from typing import Literal

# How the answers are written in the file. Reading them decides their `Form`.
AnswerKind = Literal["classes", "tokens", "offsets", "target", "completion", "text", "chat"]


@dataclass(frozen=True)
class ColumnRoles:
    """The columns that were selected for each role, and notes on how they were chosen."""

    kind: AnswerKind
    text: list[int]
    answer: list[int] = field(default_factory=list)  # several only where each label has a column
    pair: int | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class GivenColumns:
    """The columns that flags or the training file name. Inference fills in the roles that are empty."""

    text: list[int]
    label: list[int]
    target: list[int]
    taken: set[int]  # these may take no further role
