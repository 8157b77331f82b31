"""What to try next, given how a run ended and which clients were flagged."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from fedloom.analysis.flags import Flag
from fedloom.config import Config, flag
from fedloom.config.algorithms import ONE_GRADIENT
from fedloom.config.conflicts import CONFLICTS
from fedloom.config.fields import is_plugin
from fedloom.reasons import DropReason, StopReason

_FAR_ABOVE_DEFAULT = 10  # times; from here on, a learning rate is the first suspect
_LOSS_GROWTH = 2  # times the first loss; from here on, training has made the model worse


def next_steps(
    manifest: Mapping[str, Any],
    config: Config,
    rounds: Sequence[Mapping[str, Any]],
    flags: Mapping[str, Sequence[Flag]],
) -> list[str]:
    """Return sentences on what to try, with the likeliest cause first. `flags` are by client."""
    harmful = [name for name, client_flags in flags.items() if _causes(client_flags, "harmful")]
    has_diverged = manifest["status"] == "diverged"
    is_unstable = has_diverged or _loss_has_grown(rounds) or _most_updates_overflowed(manifest, rounds)
    rate_advice = _lower_high_rates(manifest, config)
    if is_unstable and rate_advice:
        return rate_advice  # at such a rate, the flags say nothing about the clients

    outlier = manifest.get("outlier")
    if outlier and outlier not in harmful:
        harmful.append(outlier)
    steps = []
    if harmful:
        steps += rate_advice
        if is_unstable and _may_be_above_default(manifest, config):
            steps.append(f"Lower --lr, which was {config.lr:g}. At too high a rate, sound clients can be flagged.")
        excluded = shlex.quote(",".join([*config.exclude, *harmful]))
        steps.append(f"Check the harmful clients' data and set-up. To train without them, add --exclude {excluded}")
    elif is_unstable:
        steps += _stabilise(config)
    if manifest.get("reason_code") == StopReason.PRIVACY_BUDGET:
        steps.append("For more rounds, train again with a larger --epsilon.")
    return steps + _for_flagged_clients(config, flags, has_outlier=bool(outlier))


def _loss_has_grown(rounds: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether the last training or validation loss is far above the first, and the first round is the best."""
    training = [record["train_loss"] for record in rounds if record["train_loss"] is not None]
    validation = [record["val"]["loss"] for record in rounds if record["val"]]
    losses = validation or training
    if not losses or (validation and rounds[-1]["best_round"] == rounds[-1]["round"]):
        return False
    # A loss near 0 can double by chance.
    return bool(losses[-1] > max(_LOSS_GROWTH * losses[0], 1.0))


def _most_updates_overflowed(manifest: Mapping[str, Any], rounds: Sequence[Mapping[str, Any]]) -> bool:
    overflowed = set()
    for record in rounds:
        overflowed |= {name for name, code in record["dropped_codes"].items() if code == DropReason.UPDATE_NOT_FINITE}
    training_clients = sum(client["role"] == "trains" for client in manifest["clients"])
    return 2 * len(overflowed) > training_clients


def _lower_high_rates(manifest: Mapping[str, Any], config: Config) -> list[str]:
    """Return a sentence for each learning rate that is far above its default."""
    sentences = []
    for option, default in manifest.get("default_rates", {}).items():
        rate = getattr(config, option)
        if rate and default and rate >= _FAR_ABOVE_DEFAULT * default:
            sentences.append(
                f"Lower {flag(option)}: {rate:g} is {rate / default:,.0f} times this run's default of {default:g}."
            )
    return sentences


def _may_be_above_default(manifest: Mapping[str, Any], config: Config) -> bool:
    """Return whether --lr is above its default, or was given to a run that did not record the default."""
    if "default_rates" in manifest:
        return bool(config.lr > manifest["default_rates"]["lr"])
    return "lr" in manifest.get("given", ["lr"])


def _stabilise(config: Config) -> list[str]:
    """Return advice for unstable training where no client and no rate stands out."""
    steps = []
    for option in ("algorithm", "aggregate"):
        spec = getattr(config, option)
        if is_plugin(spec):
            steps.append(f"Check what {flag(option)} {spec} computes: try the same run without it.")
    if config.dp != "none":
        steps.append("The noise may have swamped the updates. Try a larger --epsilon, or --tune head.")
    steps.append(f"Lower --lr, which was {config.lr:g}.")
    if config.server_lr:
        steps.append(f"Or lower --server-lr, which was {config.server_lr:g}.")
    return steps


def _for_flagged_clients(config: Config, flags: Mapping[str, Sequence[Flag]], *, has_outlier: bool) -> list[str]:
    """Return the methods that suit the flags and that this configuration allows."""
    all_flags = list(chain.from_iterable(flags.values()))
    harmful_causes = _causes(all_flags, "harmful")
    different_causes = _causes(all_flags, "different")
    steps = []
    if (has_outlier or harmful_causes & {"size", "direction"}) and config.aggregate == "mean":
        allowed = [name for name in ("trimmed", "clip") if _allows(config, aggregate=name, head_init=None)]
        if allowed:
            steps.append(f"To keep such clients but limit what they can do, try --aggregate {allowed[0]}.")
    if not different_causes & {"labels", "direction", "loss"}:
        return steps
    if not config.algorithm_info.sends_gradient and config.rounds and _allows(config, algorithm=ONE_GRADIENT):
        steps.append(
            f"Local steps pull non-IID clients apart. --algorithm {ONE_GRADIENT} takes none, and needs more rounds."
        )
    if not config.has_personal_models:
        part = "head" if _allows(config, personalize="head") else "adapter"
        steps.append(f"Clients that differ may gain from models of their own: try --personalize {part}.")
    return steps


def _causes(flags: Sequence[Flag], kind: str) -> set[str]:
    return {client_flag.cause for client_flag in flags if client_flag.kind == kind}


def _allows(config: Config, **changes: object) -> bool:
    if config.asks_for_low_rank:  # the run gives up its rank for an option that rules that out
        changes["compress"] = "auto"
    changed = config.model_copy(update=changes)
    return not any(applies(changed) for applies in CONFLICTS.values())
