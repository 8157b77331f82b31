"""The shapes that data takes on its way in: cells as they lie, named columns, and what each row asks for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedloom.config import TaskName
from fedloom.corpus import Form


@dataclass(frozen=True)
class Table:
    """Trimmed cells, before anyone has decided which row names the columns. Rows may differ in length."""

    source: str
    rows: list[tuple[str, ...]]
    lines: Sequence[int]  # where each row starts, from 1
    reading: dict[str, object]
    untrimmed: Callable[[], list[tuple[str, ...]]]
    notes: list[str] = field(default_factory=list)
    unit: str = "line"


@dataclass(frozen=True)
class Columns:
    """Columns of equal length, with trimmed cells. A missing value is the empty string."""

    source: str
    names: list[str]  # empty for a column with no name
    cells: list[list[str]]  # [column][row]
    positions: Sequence[int] | Sequence[str]  # of each row: a number from 1, or a file's name
    unit: str = "line"  # what a position counts
    nested: frozenset[int] = frozenset()  # columns with packed cells
    overflow: frozenset[int] = frozenset()  # columns past the header's end, which only a few rows reach
    reading: dict[str, object] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    untrimmed: Callable[[int], list[str]] | None = None
    faults: dict[int, str] = field(default_factory=dict)  # row → why it cannot be used
    task: TaskName | None = None  # set by a format with no columns of its own: the text comes first, then any answer

    @property
    def has_header(self) -> bool:
        return any(self.names)

    def place(self, row: int) -> str:
        return f"{self.unit} {self.positions[row]}"

    def reference(self, column: int) -> str:
        """What selects this column in a flag: its name where that is its own, or else its number."""
        name = self.names[column]
        return name if name and self.names.count(name) == 1 else str(column + 1)

    def exact(self, column: int) -> list[str]:
        """A column with the white space at its cells' ends, which offsets count."""
        return self.untrimmed(column) if self.untrimmed else self.cells[column]

    def sample(self, most: int = 200) -> range:
        return range(0, len(self.positions), max(1, len(self.positions) // most))


@dataclass(frozen=True)
class Answers:
    """A text and an answer for every row, the unusable ones too."""

    form: Form
    texts: list[str]
    values: Sequence[Any]
    faults: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    label_separator: str | None = None


def excerpt(value: str, most: int = 40) -> str:
    """A value, quoted and cut short for a message."""
    return repr(value if len(value) <= most else value[:most] + "…")
