"""Sentences and tables on standard output."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from rich.console import Console
from rich.table import Table

from fedloom.reporting.format import printable

MOST_ROWS = 20


def say(text: str = "") -> None:
    print(printable(text))


def paragraph(sentences: Iterable[str]) -> None:
    for place, sentence in enumerate(sentences):
        print(("" if place else "\n") + printable(sentence))


def table(columns: Mapping[str, Sequence[object]], left_aligned: Collection[str] = ()) -> None:
    """Print columns by their titles. A column with nothing in it is left out."""
    filled = {title: cells for title, cells in columns.items() if any(cell not in ("", "-") for cell in cells)}
    grid(list(filled), list(zip(*filled.values(), strict=True)), left_aligned)


def grid(titles: Sequence[str], rows: Sequence[Sequence[object]], left_aligned: Collection[str] = ()) -> None:
    """Print rows under titles. The first column, and those with a title in `left_aligned`, are aligned left."""
    if not rows:
        return
    drawn = Table(box=None, pad_edge=False)
    for place, title in enumerate(titles):
        is_words = place == 0 or title in left_aligned
        drawn.add_column(printable(title), justify="left" if is_words else "right", overflow="fold")
    for row in rows[:MOST_ROWS]:
        drawn.add_row(*(printable(f"{cell:,}" if isinstance(cell, int) else str(cell)) for cell in row))
    say()
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # a file or a pipe has no edge to fold at
        console.width = 10_000
    console.print(drawn)
    if len(rows) > MOST_ROWS:
        say(f"... and {len(rows) - MOST_ROWS:,} more, which --json gives.")
