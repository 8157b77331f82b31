"""Gaussian noise and Poisson sampling. Their randomness comes from ChaCha20 under a new key, never from the seed."""

import os

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray
from torch import Tensor

_CHUNK_SIZES = {"cpu": 2**18, "cuda": 2**24}  # values that are noised at one time
_MANTISSA_BITS = 52


def uniform(count: int) -> NDArray[np.float64]:
    """Return `count` uniform random numbers, strictly between 0 and 1."""
    cipher = algorithms.ChaCha20(key=os.urandom(32), nonce=bytes(16))
    keystream = Cipher(cipher, mode=None).encryptor().update(bytes(8 * count))
    integers = np.frombuffer(keystream, "<u8") >> (64 - _MANTISSA_BITS)
    return np.asarray((integers + 0.5) / 2.0**_MANTISSA_BITS)


def poisson_sample(count: int, rate: float) -> NDArray[np.bool_]:
    """Return a mask over `count` privacy units, which includes each one independently with probability `rate`."""
    return uniform(count) < rate


def add_noise(values: Tensor, deviation: float) -> Tensor:
    """Add Gaussian noise to a vector in place, and return the vector.

    `deviation` is the standard deviation: the noise multiplier times the L2 sensitivity.
    """
    for chunk in values.split(_CHUNK_SIZES[values.device.type]):
        # The random bits come from the host, since a GPU's own generator is not cryptographically secure.
        quantiles = torch.from_numpy(uniform(len(chunk))).to(chunk.device)
        standard_normal = torch.special.ndtri(quantiles)
        chunk.add_(standard_normal.mul_(deviation))
    return values
