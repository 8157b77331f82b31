"""What a run's summary comes to, in sentences. The terminal and the dashboard both show these."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedloom.errors import counted, quoted_list
from fedloom.reporting.format import format_bytes, format_duration, format_score, headline, points, score_names
from fedloom.runs.folder import ENDED


def unfinished(run: Mapping[str, Any]) -> str:
    status, done = run["status"], counted(max(len(run["rounds"]) - 1, 0), "round")
    return f"The run {'has' if status == 'failed' else 'is'} {status}, after {done}. {run['reason'] or ''}".strip()


def effort(run: Mapping[str, Any]) -> str:
    if site := run.get("site"):
        return (
            f"This is the report of the site {site['name']!r} on the run {site['run']}. None of it has left the site."
        )
    rounds = run["rounds"]
    done, spent = (
        counted(max(len(rounds) - 1, 0), "round"),
        format_duration(sum(each["train_seconds"] for each in rounds)),
    )
    memory = f" and {format_bytes(run['peak_memory_mb'] * 1e6)} of memory" if run["peak_memory_mb"] else ""
    drawn = sum(each["updates"]["rounds"] > 0 for each in run["clients"])  # none, where privacy hides them
    trainers = counted(drawn or sum(each["role"] == "trains" for each in run["clients"]), "client")
    down = format_bytes(sum(each["bytes_down"] for each in rounds) + run["final_bytes_down"])
    up = format_bytes(sum(each["bytes_up"] for each in rounds))
    return f"{trainers} trained for {done}, in {spent}{memory}, receiving {down} and sending {up}."


def absences(run: Mapping[str, Any]) -> Iterator[str]:
    if run["left_out"]:
        yield f"Left out, since no row fell to them: {quoted_list(run['left_out'])}."
    if run["status"] in ENDED and (lacking := [each["name"] for each in run.get("sites", ()) if not each["has_model"]]):
        yield f"The final model has not reached {quoted_list(lacking)}. `fedloom resume` hands it over."
    if drops := [entry for each in run["rounds"] for entry in each["dropped"].items()]:
        yield f"Dropped from a round: {quoted_list(dict(drops))} (the last time, {drops[-1][1]})."


def quality(run: Mapping[str, Any]) -> Iterator[str]:
    """Of a run that has ended."""
    rounds, test, status = run["rounds"], run["test"], run["status"]
    if status != "finished":
        yield f"Training {status.replace('_', ' ')}: {run['reason']}."
    elif run["best_round"] == 0 and len(rounds) > 1:
        yield "No round did better on validation than round 0, before any training. Try another --lr, or more rows."
    kept = f"The model of round {run['best_round']} is kept"
    if test and "confusion" in test:
        commonest = max(each["rows"] for each in test["classes"].values()) / test["rows"]
        guessing = f"always guessing one label gets {commonest:.1%}"
        yield f"{kept}. It labels {test['accuracy']:.1%} of the test rows correctly; {guessing}."
    else:
        yield f"{kept}. {f'On the test rows it gets {headline(test)}' if test else 'It has no test score'}."
    if unseen := run.get("unseen"):
        yield f"On the {counted(unseen['rows'], 'row')} of clients that it never saw, it gets {headline(unseen)}."
    if len(thresholds := run.get("thresholds", {})) == 1:
        ((label, cut),) = thresholds.items()
        yield f"Its bias is moved so that it says {label!r} from a probability of {cut:.3g}, as validation chose."
    elif thresholds:
        yield "Its biases are moved by a threshold for each label, as validation chose."


def privacy(run: Mapping[str, Any]) -> Iterator[str]:
    used, rounds = run.get("privacy", {}), run["rounds"]
    if used.get("epsilon") is not None:
        spent = f"ε = {used['epsilon']:.3g} of its budget of {used['budget']:g}, at δ = {used['delta']:.2g}"
        yield f"It has spent {spent} (--dp {used['dp']})."
    if used.get("dedup", "none") != "none":
        fate = "dropped" if used["dedup"] == "drop" else "weighted down"
        among = "the sites" if "site" in run else counted(len(used["counted"]), "client")
        yield f"Duplicates among {among} were {fate}."
    if used.get("secure") or used.get("epsilon") is not None:
        why = "The server saw only sums" if used["secure"] else "The clients sent no losses or label counts"
        yield f"{why}, so no client could be flagged for its updates."
    if lost := [each for each in rounds if each.get("abandoned")]:
        yield f"A secure sum was given up in {counted(len(lost), 'round')}; the last time, {lost[-1]['abandoned']}."
    if cut := sum(each.get("overflows", 0) for each in rounds):
        yield f"{cut:,} values were too large for the secure sums, and were cut. Try a lower --lr."
    if canaries := run.get("canaries"):
        yield (
            f"It completes {canaries['completed']} of {canaries['planted']} canaries word for word. Their mean "
            f"exposure is {canaries['exposure']:.1f} bits, where chance gives 1.4 and 26.6 is the whole secret."
        )


def comparison(run: Mapping[str, Any]) -> Iterator[str]:
    if not (baselines := run.get("baselines")):
        return
    if run["status"] == "diverged":
        yield "The run diverged, so its gap to the baselines shows that, and not what federation costs."
    name = score_names(run["test"])[0]
    clients = sum(each["role"] in ("trains", "too_small") and each["train_rows"] > 0 for each in run["clients"])
    if (gap := baselines["gap"]) and name in gap["intervals"]:
        cost, (low, high) = points(name, gap[name]), sorted(points(name, end) for end in gap["intervals"][name])
        effect = f"{'cost' if cost >= 0 else 'gained'} {abs(cost):.1f} points"
        noise = "within noise" if low <= 0 <= high else "more than noise"
        yield (
            f"Pooling all the data gets {format_score(baselines['pooled'], name)}, so federation {effect}. That is {noise} "
            f"(95% interval of the cost: {low:+.1f} to {high:+.1f})."
        )
        if high < 0:
            yield "Federation seldom beats pooling, so the baselines may be undertrained. Try another --baseline-lr."
    if untouched := baselines.get("untouched"):
        share = baselines["recovered"]["loss" if name == "perplexity" else name]
        unit = " in log perplexity" if name == "perplexity" else ""
        gain = "Pooling gains nothing" if share is None else f"Federation recovers {share:.0%} of pooling's gain{unit}"
        yield f"The untouched model gets {format_score(untouched, name)}. {gain}."
    statuses = {"pooled": baselines["pooled_status"]} | {each["name"]: each["status"] for each in baselines["alone"]}
    if diverged := [who for who, status in statuses.items() if status == "diverged"]:
        yield f"The baseline of {quoted_list(diverged)} diverged, so its score is too low. Try a lower --baseline-lr."
    if gains := [points(name, each["gain"][name]) for each in baselines["alone"] if each["gain"]]:
        if "site" in run:
            yield _joining(baselines["alone"][0], name)
            return
        who = "a client" if len(gains) == clients else f"a client (in a sample of {len(gains)} of the {clients:,})"
        spread = f"from {min(gains):+.1f} to {max(gains):+.1f}"
        yield f"By joining, {who} gains {sum(gains) / len(gains):+.1f} points on average, {spread}."


def _joining(alone: Mapping[str, Any], name: str) -> str:
    gain = points(name, alone["gain"][name])
    low, high = sorted(points(name, end) for end in alone["gain"]["intervals"].get(name, (0, 0)))
    return (
        f"Training alone gets {format_score(alone['test'], name)} on the same rows, so by joining the site "
        f"{'gained' if gain >= 0 else 'lost'} {abs(gain):.1f} points. That is "
        f"{'within' if low <= 0 <= high else 'more than'} noise (95% interval of the gain: {low:+.1f} to {high:+.1f})."
    )


def slope(found: Mapping[str, Any]) -> Iterator[str]:
    if (value := found["slope"]) is None:
        yield "There is no slope, since it needs two clients whose losses on their own rows differ."
    else:
        effect = f"does {'better' if value > 0 else 'worse'} on the test rows"
        yield f"The slope is {value:+.3g}: a client's model that fits its own rows better {effect}."
    if not found["replayed"]:
        yield "A pass of FedAvg stood in for the round."
