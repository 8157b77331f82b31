"""Noise and sampling for differential privacy. They come from ChaCha20 under a new key, and never from the seed."""

import os

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray
from torch import Tensor

_PIECE = 2**18


def uniform(count: int) -> NDArray[np.float64]:
    """Strictly between 0 and 1."""
    stream = Cipher(algorithms.ChaCha20(os.urandom(32), bytes(16)), None).encryptor()
    bits = np.frombuffer(stream.update(bytes(8 * count)), "<u8") >> 12
    return np.asarray((bits + 0.5) / 2.0**52)


def poisson_sample(count: int, rate: float) -> NDArray[np.bool_]:
    """Poisson sampling: whether each of `count` units is in, apart from all others."""
    return uniform(count) < rate


def add_noise(values: Tensor, deviation: float) -> Tensor:
    """Add Gaussian noise to a vector, in place."""
    for piece in values.split(_PIECE):
        piece.add_(torch.special.ndtri(torch.from_numpy(uniform(len(piece)))).mul_(deviation).to(piece.device))
    return values
