"""Print sentences and tables on standard output, with any control characters in them escaped."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from rich.console import Console
from rich.table import Table

from fedloom.reporting.format import printable

Columns = dict[str, Sequence[object]]  # the cells under each title

MAX_ROWS = 20
_UNLIMITED_WIDTH = 10_000


def print_line(text: str = "") -> None:
    """Print one line."""
    print(printable(text))


def print_paragraph(sentences: Iterable[str]) -> None:
    """Print an empty line, and then a line for each sentence. With no sentences, print nothing."""
    for index, sentence in enumerate(sentences):
        if index == 0:
            print_line()
        print_line(sentence)


def print_columns(columns: Mapping[str, Sequence[object]], left_aligned: Collection[str] = ()) -> None:
    """Print a table from its columns. A column with nothing in it is left out."""
    filled = {title: cells for title, cells in columns.items() if any(cell not in ("", "-") for cell in cells)}
    rows = list(zip(*filled.values(), strict=True))
    print_rows(list(filled), rows, left_aligned)


def print_rows(titles: Sequence[str], rows: Sequence[Sequence[object]], left_aligned: Collection[str] = ()) -> None:
    """Print a table from its rows. The first column, and those with a title in `left_aligned`, are aligned left."""
    if not rows:
        return
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(titles):
        is_left_aligned = index == 0 or title in left_aligned
        table.add_column(printable(title), justify="left" if is_left_aligned else "right", overflow="fold")
    for row in rows[:MAX_ROWS]:
        table.add_row(*map(_format_cell, row))
    print_line()
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # a file or a pipe has no edge to fold at
        console.width = _UNLIMITED_WIDTH
    console.print(table)
    if len(rows) > MAX_ROWS:
        print_line(f"... and {len(rows) - MAX_ROWS:,} more, which --json gives.")


def _format_cell(cell: object) -> str:
    if isinstance(cell, int):
        return f"{cell:,}"
    return printable(str(cell))
