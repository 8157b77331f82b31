"""Compare the federated model's test scores with those of the baselines and of the personal models."""

import math
from typing import Any

from fedloom.analysis.convergence import LOWER_IS_BETTER

Scores = dict[str, Any]


def compare_baselines(results: dict[str, Any], test: Scores, clients: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the summary's `baselines`: the gap to pooled training, and what each client gains over training alone."""
    entries = {entry["client"]: entry for entry in results["baselines"]}
    alone = []
    for client in clients:
        entry = entries.get(client["name"])
        if not entry:
            continue
        alone.append(
            {
                "name": client["name"],
                "status": entry["status"],
                "test": entry["test"],
                "own_test": entry["own_test"],
                "gain": difference(test, entry["test"]),
                "own_gain": difference(client["test"], entry["own_test"]),
            }
        )
    pooled = entries.get(None, {"test": None, "status": None})  # a site has no pooled rows
    comparison = {
        "pooled": pooled["test"],
        "pooled_status": pooled["status"],
        "gap": difference(pooled["test"], test),
        "alone": alone,
    }
    untouched = results.get("untouched")
    if untouched:
        comparison["untouched"] = untouched
        comparison["recovered"] = recovered(untouched, test, pooled["test"])
    return comparison


def recovered(untouched: Scores, federated: Scores, pooled: Scores | None) -> dict[str, float | None]:
    """Return, by score, the share of pooled training's gain that federation gets too, or None if there is no gain."""
    shares = {}
    for name in untouched:
        if name != "loss" and not name.startswith("rouge"):
            continue
        pooled_change = pooled[name] - untouched[name] if pooled else 0
        is_gain = pooled_change < 0 if name == "loss" else pooled_change > 0
        shares[name] = (federated[name] - untouched[name]) / pooled_change if is_gain else None
    return shares


def difference(first: Scores | None, second: Scores | None) -> Scores | None:
    """Return first minus second, with Newcombe's (1998) interval from the two scores' own intervals.

    It treats the scores as independent. Two models err on many of the same rows, so the interval is on the wide side.
    """
    if not first or not second:
        return None
    differences: Scores = {"intervals": {}}
    for name, first_value in first.items():
        second_value = second.get(name)
        if not isinstance(first_value, float) or second_value is None:
            continue
        change = first_value - second_value
        differences[name] = change
        if name in first["intervals"] and name in second["intervals"]:
            first_low, first_high = first["intervals"][name]
            second_low, second_high = second["intervals"][name]
            below = math.hypot(first_value - first_low, second_high - second_value)
            above = math.hypot(first_high - first_value, second_value - second_low)
            differences["intervals"][name] = [change - below, change + above]
    return differences


def compare_personal(method: str, personal: dict[str, Any], global_scores: dict[str, Scores]) -> dict[str, Any]:
    """Return the summary's `personal`: both models' scores at each client, on average and at the worst client.

    Every client counts once in the mean, whatever its size.
    """
    clients = [
        {"name": name, "passes": record["passes"], "global": global_scores.get(name), "personal": record["test"]}
        for name, record in personal.items()
    ]
    comparison: dict[str, Any] = {"method": method, "clients": clients, "mean": {}, "worst": {}}
    for model in ("global", "personal"):
        reports = [client[model] for client in clients if client[model] and _is_informative(client["global"])]
        means = {}
        worst = {}
        for name, values in _values_by_score(reports).items():
            means[name] = math.fsum(values) / len(values)
            worst[name] = max(values) if name in LOWER_IS_BETTER else min(values)
        comparison["mean"][model] = means or None
        comparison["worst"][model] = worst or None
    return comparison


def _is_informative(report: Scores) -> bool:
    """Return False for a tagger's rows that hold no entity, where F1 is 0 whatever it predicts."""
    if "any_entity_recall" not in report:
        return True
    return any(entity_type["spans"] for entity_type in report["classes"].values())


def _values_by_score(reports: list[Scores]) -> dict[str, list[float]]:
    """Return the values of each score that is a number in every report."""
    if not reports:
        return {}
    names = [name for name in reports[0] if all(isinstance(report.get(name), float) for report in reports)]
    return {name: [report[name] for report in reports] for name in names}
