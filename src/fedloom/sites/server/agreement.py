"""Choose the task, the labels and the head from what each site says of its rows and its policy."""

from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version
from typing import cast

from fedloom.config import Config
from fedloom.config.task_defaults import with_task_defaults
from fedloom.corpus import Form
from fedloom.data.dataset import FORM_DESCRIPTIONS
from fedloom.data.labels.mismatch import Party, describe_mismatches, find_mismatches
from fedloom.data.labels.vocabulary import LABELS_OF_ANSWER, label_list, match_spellings
from fedloom.data.schema.infer_task import TASKS
from fedloom.errors import FedloomError, quoted_list
from fedloom.protocol.messages import Description, SiteInfo


def agree_with_sites(config: Config, site_infos: Mapping[str, SiteInfo]) -> tuple[Config, Form, list[str]]:
    """Return the configuration with the task's defaults and the labels, the form of the rows, and notes to print."""
    form = _common_form(site_infos)
    notes = []

    site_labels = [info.labels for info in site_infos.values()]
    sites_per_label = Counter(label for labels in site_labels for label in labels)
    labels = config.labels or label_list(sites_per_label, site_labels)
    has_labels = form in LABELS_OF_ANSWER
    min_labels = 2 if form in ("label", "words") else 1
    if has_labels and len(labels) < min_labels:
        raise FedloomError(
            f"The sites have too few labels between them ({quoted_list(labels) or 'none'}). Give --labels."
        )
    if labels and not config.labels:
        parties = {name: Party(_spelt_as(labels, info)) for name, info in site_infos.items()}
        _check_label_names(config, form, labels, parties, by_names_only=True)
        notes += _label_notes(labels, site_infos)

    withholding = [name for name, info in site_infos.items() if not info.gives_head_sums]
    defaults_to_closed_form_head = has_labels and not config.head_init and config.solves_head
    if withholding and defaults_to_closed_form_head:
        config = config.model_copy(update={"head_init": "random"})
        notes.append(
            f"The head is trained and not computed in closed form, since the policy of {quoted_list(withholding)} "
            "keeps its sums back."
        )

    notes += _version_notes(site_infos)
    has_pairs = any(info.has_pairs for info in site_infos.values())
    config = with_task_defaults(config, TASKS[form], form, labels, has_pairs=has_pairs)
    return config.model_copy(update={"labels": labels}), form, notes


def check_label_counts(
    config: Config, form: Form, site_infos: Mapping[str, SiteInfo], descriptions: Mapping[str, Description]
) -> None:
    """Compare the sites' labels again, once they have told their rows of each, or have kept that back."""
    have_counts = all(any(description.labels) for description in descriptions.values())
    parties = {}
    for name, info in site_infos.items():
        counts = None
        if have_counts:
            counts = dict(zip(config.labels, descriptions[name].labels, strict=True))
        parties[name] = Party(_spelt_as(config.labels, info), counts)
    _check_label_names(config, form, config.labels, parties, by_names_only=False)


def _spelt_as(labels: list[str], info: SiteInfo) -> list[str]:
    """Return a site's labels in the run's spelling. A site sends none if they were declared."""
    return sorted(set(filter(None, match_spellings(info.labels, labels).values())))


def _check_label_names(
    config: Config, form: Form, labels: list[str], parties: Mapping[str, Party], *, by_names_only: bool
) -> None:
    """Raise `FedloomError`, with the map to give, if a site seems to have other names for the rest's labels."""
    if not config.release.compares_label_names:
        return
    mismatches = find_mismatches(form, parties, by_names_only=by_names_only)
    if mismatches:
        raise FedloomError(describe_mismatches(form, mismatches, labels, at_sites=True))


def _label_notes(labels: list[str], site_infos: Mapping[str, SiteInfo]) -> list[str]:
    """Return sentences on the list of labels, and on how the sites differ from it."""
    if all(set(info.labels) == set(labels) for info in site_infos.values()):
        return [f"The sites agree on the labels {quoted_list(labels, 20)}."]
    notes = [f"Between them, the sites have the labels {quoted_list(labels, 20)}."]
    for name, info in site_infos.items():
        own_labels = _spelt_as(labels, info)
        lacking = [label for label in labels if label not in own_labels]
        if lacking:
            notes.append(f"{name!r} has no row of {quoted_list(lacking)}.")
        respelt = [label for label in info.labels if label not in labels]
        if respelt:
            notes.append(f"{name!r} spells {quoted_list(respelt)} in its own way, and is read as the list has them.")
    return notes


def _common_form(site_infos: Mapping[str, SiteInfo]) -> Form:
    """Return the form that all the sites' rows have. Raise `FedloomError` that names a site whose rows differ."""
    forms = {name: cast(Form, info.form) for name, info in site_infos.items()}  # the validator has checked each
    if set(forms.values()) == {"label", "labels"}:  # a single label is a list of one
        forms = dict.fromkeys(forms, "labels")

    contents = {}
    for name, form in forms.items():
        contents[name] = FORM_DESCRIPTIONS[form]
        if site_infos[name].has_pairs:
            contents[name] += ", with a second text"
    most_common, _ = Counter(contents.values()).most_common(1)[0]
    majority = [name for name in contents if contents[name] == most_common]
    for name in contents:
        if name not in majority:
            raise FedloomError(
                f"The rows of {name!r} hold {contents[name]}, and those of {quoted_list(majority)} {most_common}. "
                "Give `serve` a --task, or have the site give `join` its columns."
            )
    return next(iter(forms.values()))


def _version_notes(site_infos: Mapping[str, SiteInfo]) -> list[str]:
    """Return a note on each site whose torch or transformers is not the server's."""
    notes = []
    for name, info in site_infos.items():
        differences = [
            f"{library} {info.versions.get(library)}"
            for library in ("torch", "transformers")
            if info.versions.get(library) != version(library)
        ]
        if differences:
            notes.append(f"{name!r} has {' and '.join(differences)}, unlike the server, so its rounding may differ.")
    return notes
