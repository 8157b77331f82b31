"""Cluster texts by their embeddings, so that rows with no labels can be partitioned non-IID."""

from collections.abc import Callable, Sequence

import numpy as np

from fedloom import seeds
from fedloom.data.load import Rows
from fedloom.errors import FedloomError

Embed = Callable[[Sequence[str]], np.ndarray]  # a vector for each text


def cluster_texts(rows: Rows, num_clusters: int, seed: int, embed: Embed) -> np.ndarray:
    """Return each row's cluster, by k-means++ (Arthur and Vassilvitskii 2007) on the texts' embeddings."""
    from sklearn.cluster import KMeans  # it takes a second to import

    num_distinct = len(set(rows.texts))
    if num_distinct < num_clusters:
        raise FedloomError(
            f"{rows.source} has {num_distinct} different texts, too few for {num_clusters} clusters. Ask for fewer."
        )
    k_means = KMeans(num_clusters, n_init=3, random_state=seeds.derive(seed, "clusters") % 2**32)
    return np.asarray(k_means.fit_predict(embed(rows.texts)), np.int64)
