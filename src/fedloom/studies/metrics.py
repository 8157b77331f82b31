"""What a table can report of a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fedloom.reporting.format import TITLES, score_names

Figures = dict[str, float | None]


@dataclass(frozen=True)
class Result:
    summary: dict[str, Any]
    record: dict[str, Any]
    pooled: dict[str, Any] = field(default_factory=dict)  # its baseline's `test` and `status`

    @property
    def score(self) -> str | None:
        """The name of the task's headline score."""
        return score_names(self.summary["test"])[0] if self.summary["test"] else self.curve_score

    @property
    def curve_score(self) -> str | None:
        """The same in validation, where a model that writes is only scored on what it should have written."""
        return next((score_names(each["val"])[0] for each in self.summary["rounds"] if each["val"]), None)

    def headline(self, *keys: str) -> float | None:
        value: float | None = _at(self.summary, *keys, self.score or "")
        return value


def _at(found: Any, *keys: str) -> Any:
    for key in keys:
        found = (found or {}).get(key)
    return found


def _gap(result: Result) -> Figures:
    """What federating costs: above 0 where pooled training is better."""
    own, pooled = result.headline("test"), _at(result.pooled, "test", result.score or "")
    sign = -1 if result.score == "perplexity" else 1
    return {"pooled": pooled, "gap": None if None in (own, pooled) else sign * (pooled - own)}


def _harmful(result: Result) -> Figures:
    clients = result.summary["clients"]
    flagged = sum(any(flag["kind"] == "harmful" for flag in each["flags"]) for each in clients)
    return {"harmful": flagged if any(each["updates"]["rounds"] for each in clients) else None}


def _test_score(name: str) -> Callable[[Result], Figures]:
    return lambda result: {name: _at(result.summary, "test", name)}


def _total(result: Result, key: str) -> float:
    return float(sum(each[key] for each in result.summary["rounds"]))


MEASURES: dict[str, Callable[[Result], Figures]] = {
    "score": lambda result: {"score": result.headline("test")},
    "gap": _gap,
    "personal": lambda result: {
        "shared": result.headline("personal", "mean", "global"),
        "personal": result.headline("personal", "mean", "personal"),
    },
    "rounds": lambda result: {"rounds": _at(result.summary, "converged", "round")},
    "clients": lambda result: {"clients": sum(each["role"] == "trains" for each in result.summary["clients"])},
    "harmful": _harmful,
    "slope": lambda result: {"slope": result.record["slope"]},
    "mauve": lambda result: {f"mauve_{pair}": value for pair, value in result.record["mauve"].items()},
    "exposure": lambda result: {"exposure": _at(result.summary, "canaries", "exposure")},
    "epsilon": lambda result: {"epsilon": _at(result.summary, "privacy", "epsilon")},
    "seconds": lambda result: {"seconds": _total(result, "train_seconds")},
    "bytes": lambda result: {"bytes": _total(result, "bytes_up")},
} | {name: _test_score(name) for name in TITLES}
REPLAYED = ("slope", "mauve")  # these take work after the run

# Each figure's title, and its format where it is no score.
_FIGURES = {
    "pooled": ("pooled", None),
    "gap": ("gap", None),
    "shared": ("own rows, shared model", None),
    "personal": ("own rows, personal model", None),
    "rounds": ("rounds to converge", ".1f"),
    "clients": ("clients that train", ".0f"),
    "harmful": ("clients flagged as harmful", ".1f"),
    "slope": ("slope", ".2f"),
    "mauve_kept_dropped": ("MAUVE, kept and dropped", ".2f"),
    "mauve_kept_test": ("MAUVE, kept and test", ".2f"),
    "mauve_dropped_test": ("MAUVE, dropped and test", ".2f"),
    "exposure": ("exposure (bits)", ".1f"),
    "epsilon": ("ε", ".2f"),
    "seconds": ("seconds", ",.1f"),
    "bytes": ("sent (MB)", ",.1f"),
}


def title_of(figure: str, scores: set[str]) -> str:
    """`scores` are the headline scores of a table's rows."""
    if figure == "score":
        return " or ".join(title for name, title in TITLES.items() if name in scores) or "score"
    return _FIGURES[figure][0] if figure in _FIGURES else TITLES[figure]


def unit_of(figure: str, score: str | None) -> tuple[float, str]:
    """What a figure is multiplied by to be shown, and its format. Shares are shown in percent."""
    if spec := _FIGURES.get(figure, (None, None))[1]:
        return 1e-6 if figure == "bytes" else 1, spec
    return (1, ",.2f") if (figure if figure in TITLES else score) == "perplexity" else (100, ".1f")
