"""A classifier's head from sums that differential privacy can bound.

Features have no known size, so each row gives its direction from a centre, and the logarithm of its distance. A first
sum, about the origin, finds the centre. A second gives the classes' means and their shared covariance, and the head is
their linear discriminant. Each part of a row's share has a length of at most its weight below.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_LOG_RANGE = 7.0  # distances from e^-7 to e^7
_COUNT, _LOG, _MEAN, _SQUARE = 0.3, 0.5, 1.0, 1.0


def sensitivity(is_centred: bool) -> float:
    return math.hypot(_COUNT, _LOG, _MEAN, _SQUARE * is_centred)


def sums(features: Tensor, targets: Tensor, shares: Tensor, centre: Tensor | None) -> Tensor:
    """`targets` are one-hot. The `shares` of a unit's rows add up to 1, so a unit moves the sums by `sensitivity`."""
    offsets = (features.double() - (0 if centre is None else centre.to(features.device))).nan_to_num(0, 0, 0)
    directions, logs = F.normalize(offsets), (offsets.norm(dim=1).log() / _LOG_RANGE).clamp(-1, 1)
    classes = shares[:, None] if centre is None else targets * shares[:, None]
    parts = [_COUNT * classes.sum(0), _LOG * (shares @ logs)[None], _MEAN * (classes.T @ directions).flatten()]
    if centre is not None:
        parts.append(_SQUARE * ((directions.T * shares) @ directions).flatten())
    return torch.cat(parts).cpu()


def centre_of(total: Tensor) -> Tensor:
    units = max(float(total[0]) / _COUNT, 1.0)
    return total[2:] / (_MEAN * units) * _distance(total[1], units)


def discriminant(total: Tensor, centre: Tensor, deviation: float) -> tuple[Tensor, Tensor]:
    """The head's weight and bias, from sums that each hold noise of this deviation."""
    width = len(centre)
    labels = (len(total) - 1 - width**2) // (width + 1)
    counts, log, class_sums, square = total.split([labels, 1, labels * width, width**2])
    counts = (counts / _COUNT).clamp(min=max(deviation / _COUNT, 1e-3))
    units, class_sums, square = float(counts.sum()), class_sums.view(labels, width) / _MEAN, square.view(width, width)
    # James-Stein: a class's mean is kept as far as it stands above its noise.
    signal = (1 - width * (deviation / _MEAN) ** 2 / class_sums.square().sum(1).clamp(min=1e-30)).clamp(min=0)
    means = class_sums * (signal / counts)[:, None]
    spread, axes = torch.linalg.eigh(((square + square.T) / (2 * _SQUARE) - (means.T * counts) @ means) / units)
    # Noise alone gives eigenvalues of up to √(2 × width) deviations (Wigner), so smaller ones are not trusted.
    floor = math.sqrt(2 * width) * deviation / (_SQUARE * units) + 0.01 / width
    weight = (means @ axes / (spread.clamp(min=0) + floor)) @ axes.T
    bias = (counts / units).log() - (weight * means).sum(1) / 2
    weight /= _distance(log[0], units)
    return weight, bias - weight @ centre


def _distance(log: Tensor, units: float) -> float:
    return math.exp(_LOG_RANGE * min(max(float(log) / (_LOG * units), -1), 1))
