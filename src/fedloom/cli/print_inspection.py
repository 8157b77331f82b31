"""Print the result of `inspect` as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedloom.cli.tables import Columns, print_columns, print_line, print_paragraph, print_rows
from fedloom.errors import counted
from fedloom.reporting.format import describe_columns, describe_traffic

LABEL_MIX = "Label mix"
_CLUSTER_MIX = "Cluster mix"
_MAX_IN_MIX = 3


def print_inspection(inspection: dict[str, Any]) -> None:
    """Print how each file was read, the lengths of the texts, the labels, and the partition among the clients."""
    for source in inspection["sources"]:
        _print_source(source)
    _print_text_statistics(inspection)
    _print_labels(inspection)

    clients = inspection["clients"]
    columns = client_columns(clients, "labels")
    columns[_CLUSTER_MIX] = [_format_mix(_rows_by_cluster(client)) for client in clients]
    print_columns(columns, left_aligned=[LABEL_MIX, _CLUSTER_MIX])

    notes = inspection["notes"]
    if inspection["labels"]:
        skew = f"Label skew: {inspection['label_skew']:.2f}, where 0 is IID and near 1 no label is shared."
        notes = [skew, *notes]
    if inspection["traffic"]:
        notes = [*notes, _traffic_sentence(inspection["traffic"])]
    print_paragraph(notes)


def client_columns(clients: Sequence[Mapping[str, Any]], labels_key: str) -> Columns:
    """Return the first columns of a table of clients: the name, the rows, and the labels under `labels_key`."""
    return {
        "Client": [client["name"] for client in clients],
        "Rows": [client["rows"] for client in clients],
        LABEL_MIX: [_format_mix(client[labels_key]) for client in clients],
    }


def _print_source(source: Mapping[str, Any]) -> None:
    description = f"{source['source']}: {counted(source['rows'], 'row')} of {source['format']}"
    settings = [
        f"{key.replace('_', ' ')} {source[key]!r}"
        for key in ("encoding", "separator", "sheet", "header_row")
        if key in source
    ]
    if settings:
        description += f" ({', '.join(settings)})"
    print_line(f"{description}.")
    columns = describe_columns(source)
    if columns:
        print_line(f"  {columns[0].upper()}{columns[1:]}.")


def _print_text_statistics(inspection: Mapping[str, Any]) -> None:
    splits = ", ".join(f"{split} {rows:,}" for split, rows in inspection["splits"].items())
    print_line(f"Task: {inspection['task']}. Rows by split: {splits}.")
    print_line(f"Words in a text: {_format_lengths(inspection['words'])}.")
    tokens = inspection["tokens"]
    if tokens:
        truncated = f"{counted(tokens['truncated_rows'], 'text')} would be cut at --max-length {tokens['max_length']}"
        print_line(f"Tokens: {_format_lengths(tokens)}; {truncated}.")
    repeats = inspection["repeats"]
    print_line(
        f"Repeats: {counted(repeats['rows'], 'row')}. "
        f"Texts with several labels: {repeats['texts_with_several_labels']:,}. "
        f"Texts in several clients: {repeats['texts_in_several_clients']:,}."
    )


def _print_labels(inspection: Mapping[str, Any]) -> None:
    counts = inspection["labels"]
    if inspection["task"] == "tag":
        unit = inspection["form"].title()  # spans or words
        total = max(sum(counts.values()), 1)
    else:
        unit = "Rows"
        total = inspection["rows"]
    rows = [(label, counts[label], f"{counts[label] / total:.1%}") for label in _most_common_first(counts)]
    print_rows(["Label", unit, "Share"], rows)


def _traffic_sentence(traffic: Mapping[str, Any]) -> str:
    run = f"With {traffic['model']} and {counted(traffic['rounds'], 'round')}"
    return f"{run}, a site would {describe_traffic(traffic)}."


def _rows_by_cluster(client: Mapping[str, Any]) -> dict[str, int]:
    return {str(number): rows for number, rows in enumerate(client.get("clusters", ()), start=1)}


def _format_lengths(lengths: Mapping[str, int]) -> str:
    return f"median {lengths['median']:,}, 95% within {lengths['p95']:,}, longest {lengths['max']:,}"


def _format_mix(counts: Mapping[str, int]) -> str:
    """Return the largest shares, as in "sport 50%, fruit 30%, tool 10%, 2 more"."""
    total = sum(counts.values())
    names = [name for name in _most_common_first(counts) if counts[name]]
    shares = [f"{name} {counts[name] / total:.0%}" for name in names[:_MAX_IN_MIX]]
    if len(names) > _MAX_IN_MIX:
        shares.append(f"{len(names) - _MAX_IN_MIX} more")
    return ", ".join(shares)


def _most_common_first(counts: Mapping[str, int]) -> list[str]:
    return sorted(counts, key=lambda name: -counts[name])
