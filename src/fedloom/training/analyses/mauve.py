"""Embed samples of a simulation's texts, and measure by MAUVE how far they overlap."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.analysis.mauve import mauve
from fedloom.config import AnalysisOptions, Config
from fedloom.data.dataset import FederatedDataset
from fedloom.models.embedding import embed
from fedloom.reporting.progress import Progress
from fedloom.server.roles import TOO_SMALL, TRAINS

_MIN_ROWS = 2


@dataclass(frozen=True)
class MauveAnalysis:
    """Compares sets of one dataset's rows."""

    config: Config
    dataset: FederatedDataset
    options: AnalysisOptions
    progress: Progress

    def between_clients(self, test_rows: np.ndarray) -> dict[str, Any]:
        """Return MAUVE between the training rows of each two clients in a sample, and between each and the test."""
        seed = self.config.seed
        train_rows = {name: splits["train"] for name, splits in self.dataset.clients.items()}
        eligible = [name for name, rows in train_rows.items() if len(rows) >= _MIN_ROWS]
        names = seeds.sample(eligible, self.options.most_clients, seed, "mauve")
        embeddings = [self._embed(name, train_rows[name]) for name in names]
        test_embeddings = None
        if len(test_rows) >= _MIN_ROWS:
            test_embeddings = self._embed("the test rows", test_rows)

        pairs = np.ones((len(names), len(names)))
        for first, second in combinations(range(len(names)), 2):
            pairs[first, second] = mauve(embeddings[first], embeddings[second], seed)
            pairs[second, first] = pairs[first, second]
        clients = []
        for name, client_embeddings in zip(names, embeddings, strict=True):
            against_test = None
            if test_embeddings is not None:
                against_test = mauve(client_embeddings, test_embeddings, seed)
            clients.append({"name": name, "rows": len(client_embeddings), "test": against_test})
        return {"model": self.options.mauve_model, "clients": clients, "pairs": pairs.tolist()}

    def between_kept_and_dropped(self, roles: dict[str, str]) -> dict[str, float | None]:
        """Return MAUVE between each two of the training rows that --min-rows kept, those it dropped, and the test."""
        rows_by_group = {
            "kept": self._train_rows_of(roles, TRAINS),
            "dropped": self._train_rows_of(roles, TOO_SMALL),
            "test": self.dataset.rows_of("test"),
        }
        embeddings = {}
        for group, rows in rows_by_group.items():
            if len(rows) >= _MIN_ROWS:
                embeddings[group] = self._embed(f"the {group} rows", rows)
        scores: dict[str, float | None] = {}
        for first, second in combinations(rows_by_group, 2):
            score = None
            if first in embeddings and second in embeddings:
                score = mauve(embeddings[first], embeddings[second], self.config.seed)
            scores[f"{first}_{second}"] = score
        return scores

    def _train_rows_of(self, roles: dict[str, str], role: str) -> np.ndarray:
        rows = [self.dataset.clients[name]["train"] for name in roles if roles[name] == role]
        return np.concatenate([np.empty(0, np.int64), *rows])

    def _embed(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return the embeddings of a sample of the rows. `name` is shown, and also seeds the sample."""
        model = self.options.mauve_model
        sample = seeds.generator(self.config.seed, "mauve", name).permutation(rows)[: self.options.mauve_rows]
        self.progress.say(f"Embedding {len(sample):,} texts of {name} with {model}.")
        texts = [self.dataset.corpus.texts[row] for row in sample]
        return embed(model, texts, self.config.device, "--mauve-model")
