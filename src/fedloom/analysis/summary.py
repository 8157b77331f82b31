"""A run folder as the one object that `--json` prints."""

import math
from collections import Counter
from typing import Any

from fedloom.analysis.advice import next_steps
from fedloom.analysis.client_stats import client_stats
from fedloom.analysis.convergence import converged
from fedloom.analysis.flags import flag_clients
from fedloom.analysis.site_status import site_status
from fedloom.config import Config
from fedloom.runs.folder import RunFolder
from fedloom.runs.journal import Journal

_ROUND_KEYS: tuple[str, ...] = ("round", "train_seconds", "train_loss", "val", "dropped", "bytes_down", "bytes_up")
_ROUND_KEYS += ("dropped_codes", "epsilon", "abandoned", "overflows")


def best_round(manifest: dict[str, Any], rounds: list[dict[str, Any]]) -> int | None:
    """None before round 0 has counted."""
    best: int | None = manifest.get("best_round", rounds[-1]["best_round"] if rounds else None)
    return best


def summarize(folder: RunFolder) -> dict[str, Any]:
    manifest, config, rounds, results = folder.manifest(), folder.config(), folder.rounds(), folder.results()
    best = best_round(manifest, rounds)
    tested = results if results.get("best_round") == best else {}  # a run that was extended may have found a better
    at_best: dict[str, Any] = next((record["clients"] for record in rounds if record["round"] == best), {})
    profiles = client_stats(manifest["clients"], rounds)
    flags = flag_clients(profiles, config, len(manifest.get("tags") or manifest["labels"]))
    clients = [
        client
        | {"val": at_best.get(client["name"], {}).get("val"), "test": tested.get("clients", {}).get(client["name"])}
        | profile.figures()
        | ({} if client["role"] == "trains" and any(client["train_labels"].values()) else {"label_distance": None})
        | {"flags": [{"kind": flag.kind, "reason": flag.reason} for flag in own]}
        for client, profile, own in zip(manifest["clients"], profiles, flags, strict=True)
    ]
    summary = {
        "run": str(folder.path),
        "status": folder.status(),
        "reason": manifest.get("reason"),
        "reason_code": manifest.get("reason_code"),
        "task": config.task,
        "model": config.model,
        "algorithm": config.algorithm,
        "labels": manifest["labels"],
        "best_round": best,
        "test": tested.get("test"),
        "rounds": [{key: record[key] for key in _ROUND_KEYS if key in record} for record in rounds],
        "converged": converged(rounds, str(config.best_by)),
        "clients": clients,
        "next_steps": next_steps(
            manifest, config, rounds, {each.name: own for each, own in zip(profiles, flags, strict=True)}
        ),
        "skipped": dict(
            sum((Counter(each["skipped"]) for each in manifest["sources"] if each["role"] == "train"), Counter())
        ),
        "left_out": manifest["left_out"],
        "final_bytes_down": manifest.get("final_bytes_down", 0),
        "peak_memory_mb": manifest.get("peak_memory_mb"),
        "notes": manifest["notes"]
        + [f"The test scores leave out {n}: {why}." for n, why in tested.get("dropped", {}).items()],
    }
    if summary["test"] and results.get("baselines"):
        summary["baselines"] = baselines = _baselines(results["baselines"], summary["test"], clients)
        if untouched := results.get("untouched"):
            baselines |= {
                "untouched": untouched,
                "recovered": recovered(untouched, summary["test"], baselines["pooled"]),
            }
    summary |= {key: tested[key] for key in ("thresholds", "unseen", "canaries") if key in tested}
    if config.is_private:
        summary["privacy"] = _privacy(folder, config, manifest, rounds)
    summary |= {"sites": site_status(folder)} if "served" in manifest else {}
    summary |= {"site": manifest["site"]} if "site" in manifest else {}
    if tested.get("personal"):
        method = config.algorithm if config.algorithm_info.is_personal else config.personalize
        summary["personal"] = _personal(method, tested["personal"], tested["clients"])
    return summary


def _privacy(
    folder: RunFolder, config: Config, manifest: dict[str, Any], rounds: list[dict[str, Any]]
) -> dict[str, Any]:
    """ε comes from the journal, which holds lost rounds too. It runs ahead of the rounds, so is read after them."""
    spent = None if config.dp == "none" else Journal(folder.journal_path).spent(rounds)
    found = {"dp": config.dp, "epsilon": spent, "delta": config.delta, "budget": config.epsilon}
    return found | {"secure": config.secure, "dedup": config.dedup, "counted": manifest["counted"]}


def _personal(method: str, personal: dict[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
    """Every client counts once in the mean, whatever its size."""
    clients = [
        {"name": name, "passes": own["passes"], "global": shared.get(name), "personal": own["test"]}
        for name, own in personal.items()
    ]
    found: dict[str, Any] = {"method": method, "clients": clients, "mean": {}, "worst": {}}
    for model in ("global", "personal"):
        tests = [client[model] for client in clients if client[model] and _has_spans(client["global"])]
        names = [key for key in tests[0] if all(isinstance(test.get(key), float) for test in tests)] if tests else []
        scores = {name: [test[name] for test in tests] for name in names}
        found["mean"][model] = {name: math.fsum(own) / len(own) for name, own in scores.items()} or None
        worst = {name: (max if name in ("loss", "perplexity") else min)(own) for name, own in scores.items()}
        found["worst"][model] = worst or None
    return found


def _has_spans(test: dict[str, Any]) -> bool:
    """False for a tagger's rows that hold no entity, where F1 is 0 whatever it says."""
    return "any_entity_recall" not in test or any(each["spans"] for each in test["classes"].values())


def _baselines(entries: list[dict[str, Any]], test: dict[str, Any], clients: list[dict[str, Any]]) -> dict[str, Any]:
    scored = {entry["client"]: entry for entry in entries}
    alone = []
    for client in clients:
        if entry := scored.get(client["name"]):
            gains = {"gain": difference(test, entry["test"]), "own_gain": difference(client["test"], entry["own_test"])}
            alone.append(
                {"name": client["name"], **{key: entry[key] for key in ("status", "test", "own_test")}, **gains}
            )
    pooled = scored.get(None, {"test": None, "status": None})  # a site has no pooled rows
    return {
        "pooled": pooled["test"],
        "pooled_status": pooled["status"],
        "gap": difference(pooled["test"], test),
        "alone": alone,
    }


def recovered(untouched: dict[str, Any], federated: dict[str, Any], pooled: dict[str, Any] | None) -> dict[str, Any]:
    """The share of pooled training's gain that federation gets too; None where pooling gains nothing."""
    shares = {}
    for name in (name for name in untouched if name == "loss" or name.startswith("rouge")):
        gain = pooled[name] - untouched[name] if pooled else 0
        is_gain = gain < 0 if name == "loss" else gain > 0
        shares[name] = (federated[name] - untouched[name]) / gain if is_gain else None
    return shares


def difference(first: dict[str, Any] | None, second: dict[str, Any] | None) -> dict[str, Any] | None:
    """First minus second, with Newcombe's (1998) interval from the two scores' own.

    It treats the scores as independent. Two models err on many of the same rows, so the interval is on the wide side.
    """
    if not first or not second:
        return None
    found: dict[str, Any] = {"intervals": {}}
    for name in (key for key, value in first.items() if isinstance(value, float) and second.get(key) is not None):
        a, b = first[name], second[name]
        found[name] = a - b
        if name in first["intervals"] and name in second["intervals"]:
            (a_low, a_high), (b_low, b_high) = first["intervals"][name], second["intervals"][name]
            below, above = math.hypot(a - a_low, b_high - b), math.hypot(a_high - a, b - b_low)
            found["intervals"][name] = [a - b - below, a - b + above]
    return found
