"""MAUVE (Pillutla et al. 2021): how far two sets of texts overlap, from 0 to 1, given an embedding of each text."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA

SCALING = 20  # the paper's c, as in Agarwal et al. 2023; the original's is 5
_ROWS_PER_CLUSTER = 10
_EXPLAINED_VARIANCE = 0.9
_MIXTURE_WEIGHTS = np.linspace(1e-6, 1 - 1e-6, 99)[:, None]


def mauve(first: np.ndarray, second: np.ndarray, seed: int) -> float:
    """Return the MAUVE score of two sets of embeddings.

    Both are clustered together, in the directions that hold 90% of their variance, and their histograms are compared.
    """
    both = np.concatenate([first, second])
    cluster_count = max(round(min(len(first), len(second)) / _ROWS_PER_CLUSTER), 2)
    cluster_count = min(cluster_count, len(np.unique(both, axis=0)))
    if cluster_count < 2:
        return 1.0
    reduced = PCA(_EXPLAINED_VARIANCE).fit_transform(both)
    clusters = KMeans(cluster_count, n_init=5, random_state=seed % 2**32).fit_predict(reduced)
    p = np.bincount(clusters[: len(first)], minlength=cluster_count) / len(first)
    q = np.bincount(clusters[len(first) :], minlength=cluster_count) / len(second)
    return area(p, q)


def area(p: np.ndarray, q: np.ndarray) -> float:
    """Return the area under the curve of (exp(−c KL(Q‖R)), exp(−c KL(P‖R))), as R runs through mixtures of P and Q."""
    mixtures = _MIXTURE_WEIGHTS * p + (1 - _MIXTURE_WEIGHTS) * q
    x = np.r_[1, np.exp(-SCALING * _kl_divergences(q, mixtures)), 0]
    y = np.r_[0, np.exp(-SCALING * _kl_divergences(p, mixtures)), 1]
    return float(-np.trapezoid(y, x))  # x descends


def _kl_divergences(histogram: np.ndarray, mixtures: np.ndarray) -> np.ndarray:
    support = histogram > 0
    terms = histogram[support] * np.log(histogram[support] / mixtures[:, support])
    return np.asarray(terms.sum(1))
