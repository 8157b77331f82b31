"""All that the page draws of a run without its rows or its model."""

import base64
import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from fedloom.analysis.client_stats import UPDATE_FIGURES
from fedloom.analysis.summary import summarize
from fedloom.config import Config
from fedloom.reporting import summary_text
from fedloom.reporting.format import TITLES, headline, score_names
from fedloom.runs.folder import ENDED, RunFolder
from fedloom.web.views.form import arguments, values_of


def overview(folder: RunFolder) -> dict[str, Any]:
    run, manifest, config, rounds = summarize(folder), folder.manifest(), folder.config(), folder.rounds()
    validated = [each["val"] for each in rounds if each["val"]]
    scores = score_names(validated[-1]) if validated else []
    values, analysis, served = values_of(folder), folder.analysis(), manifest.get("served")
    return run | {
        "form": manifest["form"],
        "tags": manifest.get("tags"),
        "planned_rounds": config.rounds,
        "has_checkpoints": folder.checkpoints.exists(),
        "titles": TITLES,
        "val_scores": scores,
        "test_scores": [name for name in score_names(run["test"] or {}) if run["test"][name] is not None],
        "series": _series([each["name"] for each in run["clients"]], rounds, scores),
        "words": {
            "quality": list(_quality(run)),
            "cost": [*summary_text.comparison(run), summary_text.effort(run)],
            "absences": list(summary_text.absences(run)),
            "privacy": list(summary_text.privacy(run)),
            "slope": list(summary_text.slope(analysis["slope"])) if "slope" in analysis else [],
        },
        "withheld": withheld(config),
        "analysis": analysis,
        "settings": config.model_dump(exclude_none=True),
        "values": values,
        "has_pair": bool(manifest["sources"][0].get("pair")),
        "command": shlex.join(["fedloom", *(["serve", served["kit"]] if served else ["train"]), *arguments(values)]),
    }


def withheld(config: Config) -> dict[str, str]:
    """Why a kind of view has nothing to show."""
    if config.dp != "none":
        return {
            "updates": "Withheld: under --dp nothing is kept of a single client's update.",
            "data": "Withheld: under --dp a client tells nothing of its training rows but their number.",
            "scores": "Withheld: under --dp the clients send no losses or scores.",
        }
    if config.secure:
        return {"updates": "Withheld: under --secure the server sees only the sum of the updates."}
    return {"updates": "Not recorded: the run has --skip-diagnostics."} if config.skip_diagnostics else {}


def packed(values: Any) -> str:
    """An array as the page reads it: little-endian fp32, row by row, in base64."""
    return base64.b64encode(np.ascontiguousarray(values, "<f4").tobytes()).decode()


def _series(names: Sequence[str], rounds: Sequence[Mapping[str, Any]], scores: list[str]) -> dict[str, str]:
    """Each figure by round and client, with NaN where there is none. Scores have a row only for a validated round."""

    def table(records: Iterable[Mapping[str, Any]], keys: Sequence[str]) -> np.ndarray:
        figures = itemgetter(*keys)
        flat = chain.from_iterable(figures(each) if keys[-1] in each else [None] * len(keys) for each in records)
        return np.array(list(flat), float).reshape(-1, len(keys)).T.clip(max=np.finfo(np.float32).max)

    def owns(chosen: Iterable[Mapping[str, Any]]) -> Iterable[Mapping[str, Any]]:
        return (record["clients"].get(name, {}) for record in chosen for name in names)

    found = dict(zip(UPDATE_FIGURES, table(owns(rounds), UPDATE_FIGURES), strict=True))
    if scores:
        vals = (own.get("val") or {} for own in owns(each for each in rounds if each["val"]))
        found["val_loss"], found["val_score"] = table(vals, ("loss", scores[0]))
    return {key: packed(values) for key, values in found.items()}


def _quality(run: Mapping[str, Any]) -> Iterable[str]:
    if run["status"] == "diverged":
        return [*summary_text.quality(run), *run["next_steps"]]
    if run["status"] in ENDED:
        return summary_text.quality(run)
    best = [each for each in run["rounds"] if each["round"] == run["best_round"] and each["val"]]
    return [summary_text.unfinished(run)] + [
        f"The best so far is round {each['round']}, with a validation {headline(each['val'])}." for each in best
    ]
