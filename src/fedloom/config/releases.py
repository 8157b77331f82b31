"""The defaults that differ between releases. A stored run, configuration or study keeps those of its release.

To change a default, give its old value a line under each earlier release. If no option sets it, add a field.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

ReleaseName = Literal["0.1", "0.2"]
FIRST_RELEASE: ReleaseName = "0.1"  # its files do not name their release
CURRENT_RELEASE: ReleaseName = "0.2"


@dataclass(frozen=True)
class ReleaseDefaults:
    """What one release does where the user has not chosen. The fields' own defaults are the current release's."""

    # The fixed values of options that the current release chooses from the task, the model or the data.
    options: Mapping[str, object] = field(default_factory=dict)
    compares_label_names: bool = True  # parties that seem to name one class differently stop a run
    follows_model_usage: bool = True  # a classifier takes the pooling and the length that its model declares
    chooses_model: bool = True  # among candidates, and refuses one that cannot read the text
    sees_rare_labels: bool = True  # in the head's sample and calibration, and in the choice of round and threshold
    keeps_head_inputs_steady: bool = True  # under a closed-form head: no dropout, smaller steps if deep
    stops_early: bool = True
    skips_head_solves: bool = True  # between the first round and the last. Flags then weigh the first less
    scores_spans_as_predicted: bool = True  # over the words that `predict` finds, and not over the given ones
    # A tagger of whole texts that was trained on sentences leaves names in a note. Where --context text was not the
    # user's choice, --redact also removes what the tagger finds in each sentence alone.
    redacts_by_sentence_too: bool = False
    generic_model_types: tuple[str, ...] | None = None  # those that may take the generic fast path; None for any
    infers_case: bool = True  # a cased vocabulary is not lower-cased for lack of a tokenizer_config.json
    tokenizes_targets: bool = True  # a seq2seq model's targets get their own pieces and language
    freezes_unsaved_weights: bool = True  # a weight that no export holds does not train
    chooses_decoding: bool = True  # a seq2seq run bans blank texts, and chooses its round and settings by ROUGE
    freezes_embeddings: bool = True  # in a simulation, as on sites
    digests_whole_model: bool = True  # sites compare all pretrained weights, the config and the tokenizer
    avoids_small_sums: bool = True  # a round has enough rows, and with few rows the head starts from class means
    clips_updates: bool = True
    shares_passes: bool = True  # small simulated clients go through the model in groups, which draw dropout together
    trains_in_threads: bool = True  # which takes more memory than a stored micro-batch was fitted to
    diagnoses_secure_rounds: bool = True  # each client reports a few bytes on its own update
    flags_wrong_tags: bool = True  # a tagger's client that opposes the others needs a smaller excess of loss
    compares_same_solutions: bool = True  # flags compare losses under the head only among clients that were there
    compares_size_with_two_clients: bool = True  # one client's small updates do not make the others' oversized
    # Under differential privacy:
    tunes_private_runs: bool = True  # a noised head, a tagger's too, is the whole run, which stops if near chance
    joins_copies: bool = True  # copies of a text are one privacy unit
    covers_all_figures: bool = True  # counts are rounded, held-out scores are noised, and δ is well under 1/N
    # How files are read. A stored run must find the rows that it began with.
    recognises_layouts: bool = True  # annotation tools' exports, training layouts, and the names of numbered tags
    checks_spans: bool = True  # against the words that they quote, and for what their offsets count
    reads_whole_chats: bool = True  # with their reasoning, and skips one that the model's template cuts
    tells_scores_from_classes: bool = True  # in a label column with few different numbers too
    restores_cells: bool = True  # nested values in Parquet, merged cells in a sheet, a word in single quotes in a CSV
    refuses_unused_options: bool = True  # a reading option that applies to no file


RELEASES: dict[ReleaseName, ReleaseDefaults] = {
    "0.1": ReleaseDefaults(
        options={
            "prefix": "",
            "split_key": "text",
            "windows": 1,
            "context": "text",
            "tag_tokens": "first",
            "beams": 1,
            "min_new_tokens": 0,
            "no_repeat": 0,
            "compress": "none",
            "secure": False,
        },
        compares_label_names=False,
        follows_model_usage=False,
        chooses_model=False,
        sees_rare_labels=False,
        keeps_head_inputs_steady=False,
        stops_early=False,
        skips_head_solves=False,
        scores_spans_as_predicted=False,
        redacts_by_sentence_too=True,
        generic_model_types=("gpt2", "llama", "qwen2", "qwen3"),
        infers_case=False,
        tokenizes_targets=False,
        freezes_unsaved_weights=False,
        chooses_decoding=False,
        freezes_embeddings=False,
        digests_whole_model=False,
        avoids_small_sums=False,
        clips_updates=False,
        shares_passes=False,
        trains_in_threads=False,
        diagnoses_secure_rounds=False,
        flags_wrong_tags=False,
        compares_same_solutions=False,
        compares_size_with_two_clients=False,
        tunes_private_runs=False,
        joins_copies=False,
        covers_all_figures=False,
        recognises_layouts=False,
        checks_spans=False,
        reads_whole_chats=False,
        tells_scores_from_classes=False,
        restores_cells=False,
        refuses_unused_options=False,
    ),
    "0.2": ReleaseDefaults(),
}
