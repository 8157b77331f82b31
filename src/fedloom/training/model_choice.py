"""Choose the model of a classifier or a tagger when the user has named none.

Each candidate reads the same sample of the training rows once. The closed-form head is solved on its features, and
the head's cross-validated fit ranks the candidates. No validation or test row is read.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.algorithms import ridge_head
from fedloom.client.head_sums import feature_sums, sample_for_head
from fedloom.config import Config
from fedloom.config.candidates import CANDIDATES, READS_ANY_SCRIPT
from fedloom.corpus import Corpus
from fedloom.data.dataset import FederatedDataset
from fedloom.errors import FedloomError, OutOfMemoryError, counted
from fedloom.models.build import build_runner
from fedloom.models.coverage import Coverage, measure_coverage
from fedloom.models.load import load_tokenizer
from fedloom.models.usage import with_model_usage
from fedloom.reporting.progress import Progress
from fedloom.server.roles import TRAINS, assign_roles
from fedloom.simulation.readability import TextColumn, text_columns, why_unreadable
from fedloom.tasks.registry import open_task

_CLASSIFIER_ROWS = 500
_ROWS_PER_TURN = 5
_TAGGER_CHARACTERS = 40_000  # a tagger has an output for each word, so it needs fewer rows
_TOKENS_PER_ROW = 96  # that a classifier's candidates read

# English has about 1.1 tokens a word, and medical English 1.4. Beyond these, the text may be in another language.
_ENGLISH_TOKENS_PER_WORD = 1.3
_ENGLISH_UNKNOWN_SHARE = 0.02
_MAX_TOKEN_RATIO = 1.25  # over the multilingual model's tokens; an English model with more does not suit the text

# A fit is tied with the best if it is lower by at most this share of the explained or the unexplained variance,
# whichever is smaller, plus a constant. That is about the noise of the sample.
_TIE_SHARE = 0.05
_TIE_CONSTANT = 0.005


@dataclass(frozen=True)
class Candidate:
    """What became of one model. run.json stores these fields by name."""

    model: str
    status: str  # chosen, tried, not_tried, unsuited or unavailable
    reason: str = ""
    fit: float | None = None  # the cross-validated share of the labels' variance that its features explain
    cost: float | None = None  # the billions of multiplications that it took to read the sample


@dataclass(frozen=True)
class ModelChoice:
    """A run's configuration with its model, and how that was chosen."""

    config: Config
    candidates: list[Candidate]
    notes: list[str]

    def records(self) -> list[dict[str, Any]]:
        """Return the candidates as they are stored."""
        return [asdict(candidate) for candidate in self.candidates]


def choose_model(
    given: Config, config: Config, dataset: FederatedDataset, progress: Progress, *, compares_fits: bool = True
) -> ModelChoice:
    """Return the configuration with the model that suits the data. `given` is as it was before the task's defaults.

    Without `compares_fits`, the first candidate whose tokenizer suits the text is taken.
    """
    if given.model or config.fork or dataset.task not in CANDIDATES or not config.release.chooses_model:
        return ModelChoice(config, [], [])

    # Sites' rows are out of the server's reach, and under DP a look at the rows would spend privacy.
    can_read_rows = bool(dataset.clients) and config.dp == "none"
    if can_read_rows:
        rows = _training_rows(config, dataset)
    else:
        rows = np.concatenate([np.empty(0, np.int64), *dataset.server.values()])
    columns = text_columns(config, dataset, rows)
    rows = _in_seeded_order(config, dataset, rows)
    candidates = _check_tokenizers(config, dataset, [dataset.texts[row] for row in rows.tolist()], columns)

    suited_count = sum(candidate.status == "not_tried" for candidate in candidates)
    if not compares_fits or not can_read_rows or config.scratch or suited_count < 2:
        candidates = _take_first(candidates, can_read_rows)
        notes = []
    else:
        corpus = dataset.corpus.take(_sample(dataset, rows).tolist())
        progress.say(f"Trying {counted(suited_count, 'model')} on {counted(len(corpus.texts), 'training row')}.")
        candidates = _take_best([_try(candidate, config, dataset, corpus) for candidate in candidates])
        notes = ["A model's fit is the share of the labels' variance that it explains untrained, by cross-validation."]

    chosen = [candidate.model for candidate in candidates if candidate.status == "chosen"]
    if not chosen:
        causes = " ".join(f"{candidate.model}: {candidate.reason}." for candidate in candidates)
        remedy = "Make one of them available, or give --model a folder."
        if any(candidate.status == "unsuited" for candidate in candidates):
            remedy = f"Give --model one that reads the text, such as {READS_ANY_SCRIPT[dataset.task]}."
        raise FedloomError(f"No candidate can be used. {causes} {remedy}")
    notes += [_describe(candidate) for candidate in candidates]
    return ModelChoice(config.model_copy(update={"model": chosen[0], "candidates": []}), candidates, notes)


def _training_rows(config: Config, dataset: FederatedDataset) -> np.ndarray:
    roles = assign_roles(config, {name: len(splits["train"]) for name, splits in dataset.clients.items()})
    return np.concatenate([dataset.clients[name]["train"] for name, role in roles.items() if role == TRAINS])


def _in_seeded_order(config: Config, dataset: FederatedDataset, rows: np.ndarray) -> np.ndarray:
    """Shuffle rows by a hash of their text, so that a sample does not depend on the partition. Drop repeated texts."""
    rows = np.sort(rows)
    draws = seeds.draws(config.seed, "model choice", dataset.keys(rows.tolist()))
    _, first_of_each = np.unique(draws, return_index=True)
    return np.asarray(rows[first_of_each])


def _sample(dataset: FederatedDataset, rows: np.ndarray) -> np.ndarray:
    """Return the first of these rows. A classifier gets about as many of each label."""
    if dataset.task == "tag":
        characters = np.cumsum([len(dataset.texts[row]) for row in rows.tolist()])
        return rows[: np.searchsorted(characters, _TAGGER_CHARACTERS) + 1]
    labels = dataset.labels[rows]
    by_label = np.argsort(labels, kind="stable")
    rank_in_label = np.arange(len(rows)) - np.searchsorted(labels[by_label], labels[by_label])
    # Labels take turns to give a few rows each. With very many labels, one row of each would show nothing.
    in_turns = np.argsort(rank_in_label // _ROWS_PER_TURN, kind="stable")
    return np.asarray(rows[by_label][in_turns][:_CLASSIFIER_ROWS])


def _check_tokenizers(
    config: Config, dataset: FederatedDataset, texts: Sequence[str], columns: list[TextColumn]
) -> list[Candidate]:
    """Return the candidates, with `not_tried` for each whose tokenizer suits the texts. No weights are fetched.

    A tokenizer must also read each of `columns`, however small a share of all the texts that is.
    """
    built_in = CANDIDATES[dataset.task]
    candidates = {}
    coverages = {}

    def check(model: str) -> None:
        try:
            tokenizer, _ = load_tokenizer(model, config.max_length, option="--candidates")
        except FedloomError as error:
            candidates[model] = Candidate(model, "unavailable", str(error).rstrip("."))
            return
        coverages[model] = measure_coverage(tokenizer, texts)
        candidates[model] = Candidate(model, "not_tried")
        for column in columns:
            reason = why_unreadable(model, column.coverage(tokenizer))
            if reason:
                candidates[model] = Candidate(model, "unsuited", f"it cannot read all of the text: {reason}")
                del coverages[model]
                return

    for model in config.candidates or built_in.english:
        check(model)
    if config.candidates or any(_is_like_english(coverage) for coverage in coverages.values()):
        return list(candidates.values())

    english = dict(coverages)
    check(built_in.multilingual)
    if candidates[built_in.multilingual].status != "not_tried":
        return list(candidates.values())
    multilingual = coverages[built_in.multilingual]
    for model, coverage in english.items():
        ratio = coverage.tokens_per_word / multilingual.tokens_per_word
        if candidates[model].status == "not_tried" and ratio > _MAX_TOKEN_RATIO:
            reason = f"it splits the words into {ratio:.1f} times as many tokens as the multilingual model"
            candidates[model] = Candidate(model, "unsuited", reason)
        elif ratio <= 1 and coverage.unknown_share <= _ENGLISH_UNKNOWN_SHARE:
            reason = "an English model needs no more tokens for the words"
            candidates[built_in.multilingual] = Candidate(built_in.multilingual, "unsuited", reason)
    return list(candidates.values())


def _is_like_english(coverage: Coverage) -> bool:
    return coverage.tokens_per_word <= _ENGLISH_TOKENS_PER_WORD and coverage.unknown_share <= _ENGLISH_UNKNOWN_SHARE


def _try(candidate: Candidate, config: Config, dataset: FederatedDataset, corpus: Corpus) -> Candidate:
    """Return the candidate with its fit and its cost on the sample, or else with the reason that it cannot be had."""
    if candidate.status != "not_tried":
        return candidate
    try:
        fit, cost = _fit_and_cost(config.model_copy(update={"model": candidate.model}), dataset, corpus)
    except OutOfMemoryError:
        raise
    except FedloomError as error:
        return Candidate(candidate.model, "unavailable", str(error).rstrip("."))
    return Candidate(candidate.model, "tried", fit=fit, cost=cost)


def _fit_and_cost(config: Config, dataset: FederatedDataset, corpus: Corpus) -> tuple[float, float]:
    frozen = {"tune": "head", "head_init": "solved", "new_head": False, "embeddings": None, "windows": 1}
    config = with_model_usage(config.model_copy(update=frozen))
    task, text_tokenizer = open_task(config, dataset.form, dataset.label_names, dataset.unannotated_sets)
    if dataset.task == "classify":
        text_tokenizer = replace(text_tokenizer, max_length=min(text_tokenizer.max_length, _TOKENS_PER_ROW))
    examples = task.encode(text_tokenizer, corpus).examples
    runner = build_runner(config, text_tokenizer.tokenizer, task.head)
    sums = feature_sums(task, sample_for_head(task, runner, examples, round=0, rate=1.0))
    fit = ridge_head.solve(sums.xx, sums.xy, sums.yy).fit
    weight_count = runner.model.num_parameters(exclude_embeddings=True)
    return round(fit, 4), round(weight_count * int(examples.tokens.sizes.sum()) / 1e9, 3)


def _take_best(candidates: list[Candidate]) -> list[Candidate]:
    """Choose the cheapest of the candidates whose fit is the best or is tied with it."""
    fits = {candidate.model: candidate.fit for candidate in candidates if candidate.fit is not None}
    if not fits:
        return candidates
    best_fit = max(fits.values())
    lowest_tied_fit = best_fit - _TIE_SHARE * min(best_fit, 1 - best_fit) - _TIE_CONSTANT
    tied = [candidate for candidate in candidates if fits.get(candidate.model, -1) >= lowest_tied_fit]
    winner = min(tied, key=lambda candidate: candidate.cost or 0)
    if winner.fit == best_fit:
        return _with_choice(candidates, winner, "it fits best")
    return _with_choice(candidates, winner, "it fits nearly as well as the best, and costs less")


def _take_first(candidates: list[Candidate], can_read_rows: bool) -> list[Candidate]:
    """Choose the first candidate whose tokenizer suits the text."""
    suited = [candidate for candidate in candidates if candidate.status == "not_tried"]
    if not suited:
        return candidates
    if can_read_rows:
        return _with_choice(candidates, suited[0], "it is the first that suits the text")
    return _with_choice(candidates, suited[0], "it comes first, and models are not compared on private rows")


def _with_choice(candidates: list[Candidate], winner: Candidate, reason: str) -> list[Candidate]:
    chosen = replace(winner, status="chosen", reason=reason)
    return [chosen if candidate is winner else candidate for candidate in candidates]


def _describe(candidate: Candidate) -> str:
    """Return a candidate's line in the comparison."""
    line = f"Candidate {candidate.model}:"
    if candidate.fit is not None:
        line += f" fit {candidate.fit:.3f}, for {candidate.cost:,.0f} billion multiplications."
    if candidate.status == "chosen":
        line += f" Chosen, since {candidate.reason}."
    elif candidate.status == "unsuited":
        line += f" Passed over, since {candidate.reason}."
    elif candidate.status == "unavailable":
        line += f" Passed over. {candidate.reason}."
    elif candidate.status == "not_tried":
        line += " Not tried."
    return line
