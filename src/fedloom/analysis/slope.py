"""The trade-off between fitting one's own rows and the test rows (Agarwal et al. 2023)."""

from collections.abc import Sequence

import numpy as np

_MIN_SPREAD = 1e-3  # clients that all learn their few rows by heart differ by rounding, and a fit would divide by it


def slope_of(own_losses: Sequence[float], test_loss_changes: Sequence[float]) -> float | None:
    """Return the least-squares slope over the clients, or None unless their losses on their own rows differ."""
    if len(own_losses) < 2 or np.ptp(own_losses) < _MIN_SPREAD:
        return None
    return float(np.polyfit(own_losses, test_loss_changes, 1)[0])
