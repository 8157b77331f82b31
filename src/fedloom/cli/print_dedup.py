"""What `dedup` found, as people read it."""

from typing import Any

from fedloom.cli.tables import paragraph, say, table
from fedloom.errors import counted, quoted_list
from fedloom.reporting.format import format_bytes


def print_counts(result: dict[str, Any]) -> None:
    parties, covered = result["parties"], result["covered"]
    finished = [party for party in parties if party["counts"] is not None]
    if len(covered) == len(parties):
        say(f"The counts cover all {len(parties):,} parties.")
    else:
        say(
            f"The counts cover only {len(covered):,} of the {len(parties):,} parties: {quoted_list(covered) or 'none'}."
        )
    if lost := [party["name"] for party in parties if party["counts"] is None]:
        say(
            f"These dropped out, and have no counts: {quoted_list(lost)}. If memory ran out, lower --workers or --limit."
        )
    titles = {"name": "Party", "rows": "Rows", "repeated_rows": "With a copy", "shared_rows": "With a copy elsewhere"}
    table({title: [party[key] for party in finished] for key, title in titles.items()})
    paragraph(
        [
            *_leaks(finished, result["held_out_by"]),
            f"It took {result['seconds']:.1f} s, and the relay carried {format_bytes(result['bytes'])}.",
            f"Wrote the counts and weights of each row to {result['out']}, in a file for each party.",
        ]
    )


def _leaks(parties: list[dict[str, Any]], held_out_by: str) -> list[str]:
    if held_out_by == "text":
        return [
            "No test row can be among another party's training rows, since train holds rows out by their text. "
            "To check another split, give --split-column or --group-column."
        ]
    return [
        f"{party['name']} has {counted(len(rows), 'test row')} that another party trains on, which flatters the "
        f"score: row{'s' * (len(rows) > 1)} {quoted_list(rows)}."
        for party in parties
        if (rows := party["leaked_rows"])
    ] or ["No test row is among another party's training rows."]
