"""What a run says of its privacy before it starts, and the federations that it cannot protect."""

from collections import Counter

from fedloom.config import Config
from fedloom.config.plan import Plan
from fedloom.data.dataset import FederatedDataset
from fedloom.errors import FedloomError, counted, quoted_list
from fedloom.privacy.secagg import masks
from fedloom.server.dp_budget import planned_epsilon
from fedloom.server.federation import Federation
from fedloom.server.roles import TRAINS, Roster
from fedloom.simulation.simulation import Simulation

_MANY_CLIENTS = 100


def check_privacy(config: Config, plan: Plan, simulation: Simulation, federation: Federation) -> None:
    if plan.secure and (members := len(federation.select(plan, 1))) < masks.FEWEST:
        remedy = "Raise --fraction" if len(federation.clients.holding("train")) >= masks.FEWEST else "Add clients"
        raise FedloomError(
            f"--secure hides an update among at least {masks.FEWEST}, and a round here has {members}. {remedy}."
        )
    check_separator(config, simulation.dataset)


def check_separator(config: Config, dataset: FederatedDataset) -> None:
    is_inferred = any("label_separator" in rows.reading for rows in dataset.files)
    if config.dp != "none" and is_inferred and not config.label_separator:
        raise FedloomError(
            "A cell holds several labels. Under --dp no single row may decide what kind of model is made, "
            "so say so with --label-separator."
        )


def describe_privacy(
    config: Config, plan: Plan, simulation: Simulation, federation: Federation, roster: Roster
) -> list[str]:
    said = []
    if config.duplicates:
        said.append(f"Planted: {config.duplicates:.0%} more training rows, as copies of others.")
    if config.canaries:
        said.append(f"Planted: {counted(config.canary_copies, 'row')} for each of {config.canaries:,} canaries.")
    said += _dedup(config, roster) if config.dedup != "none" else []
    said += _secure(plan, federation) if plan.secure else []
    return said + (_noise(config, plan, simulation, federation) if plan.dp != "none" else [])


def _dedup(config: Config, roster: Roster) -> list[str]:
    before, after = (
        sum(held[name].rows["train"] for name in roster.counted) for held in (roster.described, roster.counted)
    )
    effect = (
        f"{after:,} of {before:,} training rows are kept" if config.dedup == "drop" else "rows are weighted by them"
    )
    said = [f"{counted(len(roster.counted), 'client')} counted their duplicates privately, and {effect}."]
    if lost := [name for name in roster.having(TRAINS) if name not in roster.counted]:
        said.append(f"The counts do not cover {quoted_list(lost)}, which dropped out.")
    return said


def _secure(plan: Plan, federation: Federation) -> list[str]:
    members = len(federation.select(plan, 1))
    return [
        f"Secure sums: a round needs {masks.threshold(members)} of its {members} clients to the end. "
        "The server sees no single update, so there are no diagnostics of them."
    ]


def _noise(config: Config, plan: Plan, simulation: Simulation, federation: Federation) -> list[str]:
    dataset, clients = simulation.dataset, len(federation.clients.holding("train"))
    unit = (
        "client" if plan.dp == "client" else f"value of {config.group_column!r}" if dataset.groups else "training row"
    )
    noise = (
        f" Steps are clipped to {plan.dp_clip:g}, with noise of {plan.dp_noise:.3g} times that." if plan.rounds else ""
    )
    said = [
        f"Differential privacy for each {unit}: ε = {plan.epsilon:g} at δ = {plan.delta:.2g}.{noise}",
        "The clients send no losses, label counts or scores, so there are no diagnostics of them.",
    ]
    if config.dp_noise and plan.rounds:
        cost = planned_epsilon(plan, federation.clients.described.values(), federation.layout)
        fate = "so the run will stop short" if cost > (plan.epsilon or 0) else "whatever the budget"
        said.append(f"At this --dp-noise, {counted(plan.rounds, 'round')} spend ε = {cost:.3g}, {fate}.")
    if "val" not in dataset.server:
        said.append("No client's row is validated on, since that would spend privacy. --val FILE gives public rows.")
    if "test" not in dataset.server and federation.evaluators["test"].holding("test"):
        said.append("The held-out test rows are scored as if they were public. ε does not cover those scores.")
    if config.baselines:
        said.append("The baselines train without noise. ε does not cover their scores.")
    if plan.dp == "client" and dataset.label_names and not config.labels:
        said.append("The list of labels comes from the clients' rows, and ε does not cover it. --labels declares it.")
    if plan.dp == "client" and clients < _MANY_CLIENTS:
        said.append(f"To hide one of only {clients} clients takes noise that will drown them all. Try --dp sample.")
    if plan.dp == "sample" and (groups := dataset.groups):
        holders = Counter(group for own in dataset.clients.values() for group in {groups[row] for row in own["train"]})
        if shared := sum(count > 1 for count in holders.values()):
            said.append(f"Groups that lie in several clients, each of which spends ε on them: {shared:,}.")
    return said
