"""A closed-form head by linear discriminant analysis (LDA), from sums whose sensitivity is bounded.

Features have no known L2 norm, so each row contributes its direction from a centre, and the logarithm of its distance.
A first sum, about the origin, finds the centre. A second gives the classes' means and their shared covariance, and the
head is their linear discriminant.

A sum is one flat vector with these parts, of which the first sum has one class and no second moment:

    counts [classes], log-distance [1], sums of directions [classes, width], second moment [width, width]
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_LOG_RANGE = 7.0  # distances are clipped to between e^-7 and e^7

# The weight of each part, which bounds the L2 norm of a row's contribution to it.
_COUNT_WEIGHT = 0.3
_LOG_WEIGHT = 0.5
_MEAN_WEIGHT = 1.0
_MOMENT_WEIGHT = 1.0

_MIN_CLASS_COUNT = 1e-3
_MIN_SQUARED_NORM = 1e-30
_RIDGE = 0.01  # spread over the eigenvalues, whose sum is at most 1


def sensitivity(is_centred: bool) -> float:
    """Return the L2 sensitivity of the first sum or, with `is_centred`, of the second."""
    moment_weight = _MOMENT_WEIGHT if is_centred else 0.0
    return math.hypot(_COUNT_WEIGHT, _LOG_WEIGHT, _MEAN_WEIGHT, moment_weight)


def sums(features: Tensor, targets: Tensor, row_weights: Tensor, centre: Tensor | None) -> Tensor:
    """Return a client's part of the first sum or, given the centre, of the second.

    `features` are [rows, width], and `targets` are one-hot. The `row_weights` of a privacy unit's rows add up to 1,
    so that a unit moves the sum by at most `sensitivity`.
    """
    offsets = features.double()
    if centre is not None:
        offsets = offsets - centre.to(features.device)
    offsets = offsets.nan_to_num(nan=0, posinf=0, neginf=0)
    directions = F.normalize(offsets)
    log_distances = offsets.norm(dim=1).log() / _LOG_RANGE
    log_distances = log_distances.clamp(-1, 1)

    class_weights = row_weights[:, None]  # [rows, classes]
    if centre is not None:
        class_weights = targets * class_weights
    parts = [
        _COUNT_WEIGHT * class_weights.sum(0),
        _LOG_WEIGHT * (row_weights @ log_distances)[None],
        _MEAN_WEIGHT * (class_weights.T @ directions).flatten(),
    ]
    if centre is not None:
        second_moment = (directions.T * row_weights) @ directions
        parts.append(_MOMENT_WEIGHT * second_moment.flatten())
    return torch.cat(parts).cpu()


def centre_of(total: Tensor) -> Tensor:
    """Return the centre of the features, from the noisy total of the first sum."""
    units = max(float(total[0]) / _COUNT_WEIGHT, 1.0)
    mean_direction = total[2:] / (_MEAN_WEIGHT * units)
    return mean_direction * _typical_distance(total[1], units)


def discriminant(total: Tensor, centre: Tensor, deviation: float) -> tuple[Tensor, Tensor]:
    """Return the head's weight and bias, from the total of the second sum and its noise's standard deviation."""
    width = len(centre)
    classes = (len(total) - 1 - width**2) // (width + 1)
    counts, log_sum, class_sums, moment = total.split([classes, 1, classes * width, width**2])
    min_count = max(deviation / _COUNT_WEIGHT, _MIN_CLASS_COUNT)
    counts = (counts / _COUNT_WEIGHT).clamp(min=min_count)
    units = float(counts.sum())
    class_sums = class_sums.view(classes, width) / _MEAN_WEIGHT
    moment = moment.view(width, width)

    # James-Stein shrinkage: a class's mean is kept as far as it stands above its noise.
    noise_power = width * (deviation / _MEAN_WEIGHT) ** 2
    total_power = class_sums.square().sum(1).clamp(min=_MIN_SQUARED_NORM)
    signal_share = (1 - noise_power / total_power).clamp(min=0)
    means = class_sums * (signal_share / counts)[:, None]

    total_scatter = (moment + moment.T) / (2 * _MOMENT_WEIGHT)
    between_class_scatter = (means.T * counts) @ means
    covariance = (total_scatter - between_class_scatter) / units
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    # Noise alone gives eigenvalues of up to √(2 × width) standard deviations (Wigner), so smaller ones are not trusted.
    noise_eigenvalue = math.sqrt(2 * width) * deviation / (_MOMENT_WEIGHT * units)
    regularisation = noise_eigenvalue + _RIDGE / width
    eigenvalues = eigenvalues.clamp(min=0) + regularisation

    weight = (means @ eigenvectors / eigenvalues) @ eigenvectors.T
    log_priors = (counts / units).log()
    bias = log_priors - (weight * means).sum(1) / 2

    # So far the head reads directions from the centre. Make it read the features themselves.
    weight /= _typical_distance(log_sum[0], units)
    return weight, bias - weight @ centre


def without_bias(weight: Tensor, bias: Tensor, centre: Tensor) -> Tensor:
    """Return the weight for a last layer that has no bias. It gives the same logits at the centre of the features.

    A row's projection on the centre, which is near 1 for every row, takes the place of the constant feature.
    """
    squared_norm = centre.square().sum().clamp(min=_MIN_SQUARED_NORM)
    return weight + bias.outer(centre) / squared_norm


def _typical_distance(log_sum: Tensor, units: float) -> float:
    """Return the geometric mean of the rows' distances."""
    mean_log = float(log_sum) / (_LOG_WEIGHT * units)
    clipped = min(max(mean_log, -1), 1)
    return math.exp(_LOG_RANGE * clipped)
