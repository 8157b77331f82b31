"""Metric counts as sparse tensors, whose size follows the rows that were counted and not the number of cells."""

import numpy as np
import torch
from torch import Tensor


def count_cells(cells: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return a sparse tensor of how often each cell occurs. `cells` are flat indices into `shape`."""
    distinct_cells, counts = np.unique(cells.numpy(), return_counts=True)
    indices = np.stack(np.unravel_index(distinct_cells, shape))
    return torch.sparse_coo_tensor(
        torch.from_numpy(indices), torch.from_numpy(counts), shape, is_coalesced=True, check_invariants=False
    )
