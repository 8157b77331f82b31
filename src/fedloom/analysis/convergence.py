"""Find how many rounds and bytes a run took to reach a validation score."""

from collections.abc import Mapping, Sequence
from typing import Any

Rounds = Sequence[Mapping[str, Any]]

LOWER_IS_BETTER = ("loss", "perplexity")
_NEAR_BEST = 0.005  # half a point of a score; of a loss, half a percent of the perplexity
_ROUNDING = 1e-12


def reached(rounds: Rounds, score: str, target: float) -> dict[str, Any] | None:
    """Return the first round that was validated at the target or better, with the bytes up to its end."""
    sign = -1 if score in LOWER_IS_BETTER else 1
    bytes_down = 0
    bytes_up = 0
    for record in rounds:
        bytes_down += record["bytes_down"]
        bytes_up += record["bytes_up"]
        if record["val"] and sign * record["val"][score] >= sign * target - _ROUNDING:
            return {
                "round": record["round"],
                "score": score,
                "target": target,
                "bytes_down": bytes_down,
                "bytes_up": bytes_up,
            }
    return None


def converged(rounds: Rounds, score: str) -> dict[str, Any] | None:
    """Return the first round within half a point of the best, as `reached` does. Without validation there is none."""
    values = [record["val"][score] for record in rounds if record["val"]]
    if not values:
        return None
    if score == "loss":
        return reached(rounds, score, min(values) + _NEAR_BEST)
    return reached(rounds, score, max(values) - _NEAR_BEST)
