"""Define the metrics that a table can report of a run, with their titles and units.

A table's `report` names metrics. Each metric gives one or more figures, which are the table's columns.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fedloom.reporting.format import SCORE_TITLES, score_names

Figures = dict[str, float | None]


@dataclass(frozen=True)
class JobResult:
    """What a finished job has measured."""

    summary: dict[str, Any]  # of its run
    record: dict[str, Any]  # what the worker measured besides
    pooled: dict[str, Any] = field(default_factory=dict)  # its baseline's `test` and `status`

    @property
    def score_name(self) -> str | None:
        """Return the name of the task's headline score."""
        if self.summary["test"]:
            return score_names(self.summary["test"])[0]
        return self.val_score_name

    @property
    def val_score_name(self) -> str | None:
        """Return the name of the headline score in validation, which has ROUGE only if that chooses the round."""
        for record in self.summary["rounds"]:
            if record["val"]:
                return score_names(record["val"])[0]
        return None

    def headline_score(self, *keys: str) -> float | None:
        """Return the headline score among the scores that these keys lead to in the summary."""
        score: float | None = _lookup(self.summary, *keys, self.score_name or "")
        return score


def _lookup(nested: Any, *keys: str) -> Any:
    """Follow keys through nested dicts, and return None if one is missing."""
    for key in keys:
        nested = (nested or {}).get(key)
    return nested


def _gap(result: JobResult) -> Figures:
    """Return what federating costs, which is above 0 where pooled training is better."""
    federated = result.headline_score("test")
    pooled = _lookup(result.pooled, "test", result.score_name or "")
    if federated is None or pooled is None:
        return {"pooled": pooled, "gap": None}
    sign = -1 if result.score_name == "perplexity" else 1
    return {"pooled": pooled, "gap": sign * (pooled - federated)}


def _personal(result: JobResult) -> Figures:
    return {
        "shared": result.headline_score("personal", "mean", "global"),
        "personal": result.headline_score("personal", "mean", "personal"),
    }


def _harmful(result: JobResult) -> Figures:
    """Return how many clients were flagged as harmful, or None if no client's updates were recorded."""
    clients = result.summary["clients"]
    if not any(client["updates"]["rounds"] for client in clients):
        return {"harmful": None}
    return {"harmful": sum(any(flag["kind"] == "harmful" for flag in client["flags"]) for client in clients)}


def _test_score(name: str, result: JobResult) -> Figures:
    return {name: _lookup(result.summary, "test", name)}


def _sum_over_rounds(result: JobResult, key: str) -> float:
    return float(sum(record[key] for record in result.summary["rounds"]))


METRICS: dict[str, Callable[[JobResult], Figures]] = {
    "score": lambda result: {"score": result.headline_score("test")},
    "gap": _gap,
    "personal": _personal,
    "rounds": lambda result: {"rounds": _lookup(result.summary, "converged", "round")},
    "clients": lambda result: {"clients": sum(client["role"] == "trains" for client in result.summary["clients"])},
    "harmful": _harmful,
    "slope": lambda result: {"slope": result.record["slope"]},
    "mauve": lambda result: {f"mauve_{pair}": value for pair, value in result.record["mauve"].items()},
    "exposure": lambda result: {"exposure": _lookup(result.summary, "canaries", "exposure")},
    "epsilon": lambda result: {"epsilon": _lookup(result.summary, "privacy", "epsilon")},
    "seconds": lambda result: {"seconds": _sum_over_rounds(result, "train_seconds")},
    "bytes": lambda result: {"bytes": _sum_over_rounds(result, "bytes_up")},
    **{name: partial(_test_score, name) for name in SCORE_TITLES},
}
ANALYSES = frozenset({"slope", "mauve"})  # the metrics that take more work after the run


@dataclass(frozen=True)
class Unit:
    """How a figure is shown: multiplied by `scale`, and then formatted."""

    format_spec: str
    scale: float = 1


_FIGURE_TITLES = SCORE_TITLES | {
    "pooled": "pooled",
    "gap": "gap",
    "shared": "own rows, shared model",
    "personal": "own rows, personal model",
    "rounds": "rounds to converge",
    "clients": "clients that train",
    "harmful": "clients flagged as harmful",
    "slope": "slope",
    "mauve_kept_dropped": "MAUVE, kept and dropped",
    "mauve_kept_test": "MAUVE, kept and test",
    "mauve_dropped_test": "MAUVE, dropped and test",
    "exposure": "exposure (bits)",
    "epsilon": "ε",
    "seconds": "seconds",
    "bytes": "sent (MB)",
}
# The figures that are not here are scores.
_FIGURE_UNITS = {
    "rounds": Unit(".1f"),
    "clients": Unit(".0f"),
    "harmful": Unit(".1f"),
    "slope": Unit(".2f"),
    "mauve_kept_dropped": Unit(".2f"),
    "mauve_kept_test": Unit(".2f"),
    "mauve_dropped_test": Unit(".2f"),
    "exposure": Unit(".1f"),
    "epsilon": Unit(".2f"),
    "seconds": Unit(",.1f"),
    "bytes": Unit(",.1f", scale=1e-6),
}
_PERPLEXITY = Unit(",.2f")
_PERCENT = Unit(".1f", scale=100)


def figure_title(figure: str, headline_names: set[str]) -> str:
    """Return a figure's title. `headline_names` are the names of the headline scores of the table's rows."""
    if figure == "score":
        return " or ".join(title for name, title in SCORE_TITLES.items() if name in headline_names) or "score"
    return _FIGURE_TITLES[figure]


def figure_unit(figure: str, headline_name: str | None) -> Unit:
    """Return how a figure is shown, in a row with this headline score. Fractions are shown in percent."""
    if figure in _FIGURE_UNITS:
        return _FIGURE_UNITS[figure]
    score_name = figure if figure in SCORE_TITLES else headline_name
    return _PERPLEXITY if score_name == "perplexity" else _PERCENT
