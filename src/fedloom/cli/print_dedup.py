"""Print the result of `dedup` as text."""

from typing import Any

from fedloom.cli.tables import print_columns, print_line, print_paragraph
from fedloom.errors import counted, quoted_list
from fedloom.reporting.format import format_bytes

_TITLES = {"name": "Party", "rows": "Rows", "repeated_rows": "With a copy", "shared_rows": "With a copy elsewhere"}


def print_duplicate_counts(result: dict[str, Any]) -> None:
    """Print which parties were counted, the duplicates of each, and any test rows that another party trains on."""
    parties = result["parties"]
    covered = result["covered"]
    if len(covered) == len(parties):
        print_line(f"The counts cover all {len(parties):,} parties.")
    else:
        names = quoted_list(covered) or "none"
        print_line(f"The counts cover only {len(covered):,} of the {len(parties):,} parties: {names}.")
    dropped = [party["name"] for party in parties if party["counts"] is None]
    if dropped:
        print_line(
            f"These dropped out, and have no counts: {quoted_list(dropped)}. "
            "If memory ran out, lower --workers or --limit."
        )
    finished = [party for party in parties if party["counts"] is not None]
    print_columns({title: [party[key] for party in finished] for key, title in _TITLES.items()})
    print_paragraph(
        [
            *_describe_leakage(finished, result["held_out_by"]),
            f"It took {result['seconds']:.1f} s, and the relay carried {format_bytes(result['bytes'])}.",
            f"Wrote the counts and weights of each row to {result['out']}, in a file for each party.",
        ]
    )


def _describe_leakage(parties: list[dict[str, Any]], held_out_by: str) -> list[str]:
    """Return sentences on the test rows that are among another party's training rows."""
    if held_out_by == "text":
        return [
            "No test row can be among another party's training rows, since train holds rows out by their text. "
            "To check another split, give --split-column or --group-column."
        ]
    sentences = []
    for party in parties:
        leaked_rows = party["leaked_rows"]
        if not leaked_rows:
            continue
        noun = "row" if len(leaked_rows) == 1 else "rows"
        sentences.append(
            f"{party['name']} has {counted(len(leaked_rows), 'test row')} that another party trains on, "
            f"which flatters the score: {noun} {quoted_list(leaked_rows)}."
        )
    return sentences or ["No test row is among another party's training rows."]
