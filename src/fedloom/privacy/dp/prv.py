"""Opacus's PRV accountant, with a faster way to size its grid. Importing this module takes seconds."""

import numpy as np
from opacus.accountants import PRVAccountant, RDPAccountant
from opacus.accountants.analysis.prv import Domain

History = tuple[tuple[float, float, int], ...]  # each entry is a noise multiplier, a sampling rate and a step count

_RENYI_ORDERS = [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
_DOMAIN_MARGIN = 3  # as in Opacus


class FastPRVAccountant(PRVAccountant):  # type: ignore[misc]
    """A PRV accountant that sizes its grid from integer Rényi orders alone.

    Rényi bounds only set how wide the grid is, and any orders give a safe width. Opacus tries a hundred fractional
    ones, which takes most of its time, and has no argument for them.
    """

    def __init__(self, history: History) -> None:
        super().__init__()
        self.history = list(history)

    def _get_domain(
        self, prvs: object, num_self_compositions: list[int], eps_error: float, delta_error: float
    ) -> Domain:
        """Return the grid that Opacus would (remark 5.6 of Gopi, Lee and Wutschitz 2021), but for the orders."""
        total_steps = sum(num_self_compositions)
        epsilons = [_rdp_epsilon(self.history, delta_error / 4)]
        for noise_multiplier, sampling_rate, _ in self.history:
            one_step = [(noise_multiplier, sampling_rate, 1)]
            epsilons.append(_rdp_epsilon(one_step, delta_error / (8 * total_steps)))
        half_width = max(*epsilons, eps_error) + _DOMAIN_MARGIN
        mesh_size = eps_error / np.sqrt(total_steps * np.log(12 / delta_error) / 2)
        return Domain.create_aligned(-half_width, half_width, mesh_size)


def _rdp_epsilon(history: list[tuple[float, float, int]], delta: float) -> float:
    accountant = RDPAccountant()
    accountant.history = history
    return float(accountant.get_epsilon(delta, alphas=_RENYI_ORDERS))
