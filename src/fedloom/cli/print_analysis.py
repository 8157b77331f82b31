"""What sets clients apart, for people: flags, personal models, and the results of `analyze`."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedloom.cli.tables import grid, paragraph, say, table
from fedloom.reporting import summary_text
from fedloom.reporting.format import TITLES, format_bytes, format_number, score_names

_MOST_FLAGS = 8
_MOST_COLUMNS = 12


def print_flags(run: Mapping[str, Any]) -> None:
    flags = [(each["name"], flag) for each in run["clients"] for flag in each["flags"]]
    flags.sort(key=lambda entry: entry[1]["kind"] != "harmful")
    paragraph(f"{name} is {flag['kind']}: {flag['reason']}." for name, flag in flags[:_MOST_FLAGS])
    if len(flags) > _MOST_FLAGS:
        say(f"... and {len(flags) - _MOST_FLAGS:,} more flags, which --json gives.")
    paragraph(run["next_steps"])


def print_personal(personal: Mapping[str, Any]) -> None:
    if not personal["mean"]["global"]:
        return
    name = score_names(personal["mean"]["global"])[0]
    rows = [("Mean", "", personal["mean"]), ("Worst", "", personal["worst"])]
    rows += [(each["name"], each["passes"], each) for each in personal["clients"] if each["global"]]
    grid(
        [f"Own test rows: {TITLES[name]}", "Shared model", "Personal model", "Passes"],
        [
            (who, *(format_number(name, own[key][name]) for key in ("global", "personal")), passes)
            for who, passes, own in rows
        ],
    )


def print_analysis(found: Mapping[str, Any]) -> None:
    for key, verb in (("converged", "came within half a point of its best"), ("reached", "reached the target")):
        if at := found.get(key):
            sent = f"{format_bytes(at['bytes_down'])} went to the clients and {format_bytes(at['bytes_up'])} came back"
            say(f"The validation {at['score']} {verb} in round {at['round']}, by when {sent}.")
        elif key in found:
            say("No validated round reached the target." if key == "reached" else "No round has been validated.")
    if updates := found["updates"]:
        clients = updates["clients"]
        formats = {"Loss": ("train_loss", ".3f"), "Norm": ("norm", ".3g"), "Share": ("share", ".1%")}
        formats["Cosine to the others"] = "cosine", "+.2f"
        table(
            {f"Update in round {updates['round']}": [each["name"] for each in clients]}
            | {title: [_number(each[key], spec) for each in clients] for title, (key, spec) in formats.items()}
            | {"Largest in": [max(each["layer_norms"], key=each["layer_norms"].get) for each in clients]}
        )
        if "pairs" in updates:
            _matrix("Cosine", clients, updates["pairs"], "+.2f")
    if slope := found.get("slope"):
        rows = [(e["name"], f"{e['own_loss']:.3f}", f"{e['test_loss_change']:+.3f}") for e in slope["clients"]]
        grid([f"After its steps in round {slope['round']}", "Loss on own rows", "Change in test loss"], rows)
        paragraph(summary_text.slope(slope))
    if mauve := found.get("mauve"):
        rows = [(each["name"], each["rows"], _number(each["test"], ".2f")) for each in mauve["clients"]]
        grid(["MAUVE", "Texts", "Against the test rows"], rows)
        _matrix("MAUVE", mauve["clients"], mauve["pairs"], ".2f")
        paragraph(["MAUVE is 1 for texts that cannot be told apart. Chance lowers it most where texts are few."])
    if "slope" in found or "mauve" in found:
        paragraph(["The slope and MAUVE read the clients' rows, so only a simulation can give them."])


def _number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _matrix(title: str, clients: Sequence[Mapping[str, Any]], values: Sequence[Sequence[float]], spec: str) -> None:
    """Columns go by the rows' numbers."""
    shown = range(min(len(clients), _MOST_COLUMNS))
    rows = [(f"{at + 1} {clients[at]['name']}", *(format(values[at][to], spec) for to in shown)) for at in shown]
    grid([title, *(str(at + 1) for at in shown)], rows)
    if len(clients) > _MOST_COLUMNS:
        say(f"... and {len(clients) - _MOST_COLUMNS:,} more clients, which --json gives.")
