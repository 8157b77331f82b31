"""Print the result of `analyze` as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedloom.cli.tables import print_columns, print_line, print_paragraph, print_rows
from fedloom.reporting import summary_text
from fedloom.reporting.format import format_bytes

_MAX_MATRIX_SIZE = 12


def print_analysis(analysis: Mapping[str, Any]) -> None:
    """Print each part that the analysis has: convergence, the clients' updates, the slope and MAUVE."""
    _print_convergence(analysis)
    if analysis["updates"]:
        _print_updates(analysis["updates"])
    if analysis.get("slope"):
        _print_slope(analysis["slope"])
    if analysis.get("mauve"):
        _print_mauve(analysis["mauve"])
    if "slope" in analysis or "mauve" in analysis:
        print_paragraph(["The slope and MAUVE read the clients' rows, so only a simulation can give them."])


def _print_convergence(analysis: Mapping[str, Any]) -> None:
    if analysis.get("converged"):
        _print_milestone(analysis["converged"], "came within half a point of its best")
    elif "converged" in analysis:
        print_line("No round has been validated.")
    if analysis.get("reached"):
        _print_milestone(analysis["reached"], "reached the target")
    elif "reached" in analysis:
        print_line("No validated round reached the target.")


def _print_milestone(milestone: Mapping[str, Any], event: str) -> None:
    downloaded = format_bytes(milestone["bytes_down"])
    uploaded = format_bytes(milestone["bytes_up"])
    print_line(
        f"The validation {milestone['score']} {event} in round {milestone['round']}, "
        f"by when {downloaded} went to the clients and {uploaded} came back."
    )


def _print_updates(updates: Mapping[str, Any]) -> None:
    clients = updates["clients"]
    print_columns(
        {
            f"Update in round {updates['round']}": [client["name"] for client in clients],
            "Loss": [_format_optional(client["train_loss"], ".3f") for client in clients],
            "Norm": [_format_optional(client["norm"], ".3g") for client in clients],
            "Share": [_format_optional(client["share"], ".1%") for client in clients],
            "Cosine to the others": [_format_optional(client["cosine"], "+.2f") for client in clients],
            "Largest in": [max(client["layer_norms"], key=client["layer_norms"].get) for client in clients],
        }
    )
    if "pairs" in updates:
        _print_matrix("Cosine", clients, updates["pairs"], "+.2f")


def _print_slope(slope: Mapping[str, Any]) -> None:
    rows = [
        (client["name"], f"{client['own_loss']:.3f}", f"{client['test_loss_change']:+.3f}")
        for client in slope["clients"]
    ]
    print_rows([f"After its steps in round {slope['round']}", "Loss on own rows", "Change in test loss"], rows)
    print_paragraph(summary_text.slope(slope))


def _print_mauve(mauve: Mapping[str, Any]) -> None:
    rows = [(client["name"], client["rows"], _format_optional(client["test"], ".2f")) for client in mauve["clients"]]
    print_rows(["MAUVE", "Texts", "Against the test rows"], rows)
    _print_matrix("MAUVE", mauve["clients"], mauve["pairs"], ".2f")
    print_paragraph(["MAUVE is 1 for texts that cannot be told apart. Chance lowers it most where texts are few."])


def _print_matrix(
    title: str, clients: Sequence[Mapping[str, Any]], values: Sequence[Sequence[float]], spec: str
) -> None:
    """Print a value for each pair of clients. The rows are numbered, and the columns are titled by those numbers."""
    size = min(len(clients), _MAX_MATRIX_SIZE)
    rows = []
    for index in range(size):
        cells = [format(value, spec) for value in values[index][:size]]
        rows.append([f"{index + 1} {clients[index]['name']}", *cells])
    numbers = [str(index + 1) for index in range(size)]
    print_rows([title, *numbers], rows)
    if len(clients) > size:
        print_line(f"... and {len(clients) - size:,} more clients, which --json gives.")


def _format_optional(value: float | None, spec: str) -> str:
    if value is None:
        return "-"
    return format(value, spec)
