"""Find parties that give one class different names, and tell that from label skew.

Each party is compared with the labels of the parties before it. Only two labels that no party holds together can be
one class. That they are one is judged by the names, by the rows' words, or by the rows of each label.
docs/reference/files.md gives the rules.
"""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from statistics import fmean

from fedloom.config import flag
from fedloom.corpus import Form
from fedloom.data.labels import similar_names
from fedloom.data.labels.renames import escape, map_option
from fedloom.data.labels.similar_texts import TextMatch, TextsByLabel, match_by_texts
from fedloom.errors import quoted_list

_MIN_EXPECTED_ROWS = 5  # a party may lack by chance a label of which it would have fewer
_MIN_OVERLAP = 0.75  # two parties have one scheme if each has this share of the other's number of labels
_MIN_COSINE = 0.6  # of the profiles of labels that are one class
_MIN_SINGLE_COSINE = 0.8  # where one pair of labels is all the evidence
_MAX_SHARE_RATIO = 6  # between a label's shares at two parties with one scheme
_MAX_LABELS = 10  # that shares or presence alone can vouch for: of more, some are rare enough to be lacked by chance
_MAX_MIX_DISTANCE = 0.25  # total variation between the mixes of two parties with one scheme, where few names agree
_MAX_LISTED_PARTIES = 5
_MAX_LISTED_LABELS = 20

LabelCounts = Mapping[str, int]
Guesses = dict[str, str | None]  # a party's label → the other parties' name for it, or None if it cannot be guessed


@dataclass(frozen=True)
class Party:
    """What is known of a party's labels."""

    labels: Collection[str]
    counts: LabelCounts | None = None  # its rows of each label
    texts: TextsByLabel | None = None  # only a simulation has them


@dataclass(frozen=True)
class Mismatch:
    """A party whose labels look like other names for those of the other parties."""

    party: str
    guesses: Guesses
    lacks: list[str]  # the other parties' labels that it could mean


@dataclass
class _Scheme:
    """The labels of the parties that agree so far."""

    parties: list[Party] = field(default_factory=list)
    labels: set[str] = field(default_factory=set)

    def add(self, party: Party) -> None:
        self.parties.append(party)
        self.labels.update(party.labels)

    def counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for party in self.parties:
            counts.update(_counts_of(party))
        return counts

    def texts(self) -> TextsByLabel:
        texts: defaultdict[str, list[str]] = defaultdict(list)
        for party in self.parties:
            for label, label_texts in (party.texts or {}).items():
                texts[label].extend(label_texts)
        return texts


def find_mismatches(form: Form, parties: Mapping[str, Party], *, by_names_only: bool = False) -> list[Mismatch]:
    """Return the parties that seem to have other names for the rest's labels. Case is already spelt alike."""
    if form in ("spans", "words"):  # parties often mark different types in the same kind of text
        by_names_only = True
        parties = {name: Party(party.labels, party.counts) for name, party in parties.items()}
    holders = defaultdict(set)
    for name, party in parties.items():
        for label in party.labels:
            holders[label].add(name)
    order_key = _order_key(parties)

    scheme = _Scheme()
    mismatches: list[Mismatch] = []
    found: Guesses = {}
    for name in sorted(parties, key=order_key):
        party = parties[name]
        new = [label for label in party.labels if label not in scheme.labels]
        lacks = sorted(scheme.labels.difference(party.labels)) if new else []
        lacks = [other for other in lacks if any(holders[other].isdisjoint(holders[label]) for label in new)]
        guesses: Guesses = {}
        if lacks:
            comparison = _Comparison(party, scheme, new, lacks, holders, list(parties.values()))
            guesses = comparison.guesses(by_names_only)
        guesses = {label: found[label] for label in new if label in found} | guesses
        if guesses:
            mismatches.append(Mismatch(name, guesses, lacks))
            found = guesses | found
        else:
            scheme.add(party)
    return mismatches


def _order_key(parties: Mapping[str, Party]) -> Callable[[str], tuple[int, ...]]:
    """Return a key that puts first the party whose names the others should take."""
    numbers_last = _numbers_stand_apart(parties.values())
    parties_with_set = Counter(frozenset(party.labels) for party in parties.values())

    def key(name: str) -> tuple[int, ...]:
        party = parties[name]
        has_numbers = numbers_last and any(map(similar_names.is_number, party.labels))
        rows = sum(_counts_of(party).values())
        return has_numbers, -len(party.labels), -parties_with_set[frozenset(party.labels)], -rows

    return key


def _numbers_stand_apart(parties: Iterable[Party]) -> bool:
    """Return whether some parties have only numbers and the rest only words, apart from labels that all have."""
    label_sets = [set(party.labels) for party in parties if party.labels]
    if not label_sets:
        return False
    common = set.intersection(*label_sets)
    kinds = [set(map(similar_names.is_number, labels - common)) for labels in label_sets]
    return {True} in kinds and {False} in kinds and {True, False} not in kinds


def _counts_of(party: Party) -> LabelCounts:
    """Return a party's rows of each label. If they are not known, each label is taken to be as frequent as the next."""
    return party.counts or dict.fromkeys(party.labels, 100)


@dataclass(frozen=True)
class _Comparison:
    """One party beside the scheme of the parties before it."""

    party: Party
    scheme: _Scheme
    new: list[str]  # its labels that the scheme lacks
    lacks: list[str]  # the scheme's labels that it lacks
    holders: Mapping[str, set[str]]  # of each label
    all_parties: list[Party]

    def guesses(self, by_names_only: bool) -> Guesses:
        """Return the party's labels that seem to be other names. There are none if it only has other classes."""
        respelt = self._match(lambda label, other: similar_names.bare_name(label) == similar_names.bare_name(other))
        alike = self._match(similar_names.abbreviates) | self._match_poles() | respelt
        are_most_alike = 2 * len(alike) >= max(len(self.new), len(self.lacks))
        if are_most_alike or self._has_numbers_for_words():
            by_texts = _likely(self._renames_by_texts())
            free_labels = set(self.lacks) - set(alike.values())
            return self._completed({label: other for label, other in by_texts.items() if other in free_labels} | alike)
        if respelt or by_names_only:
            return dict(respelt)
        if not self._has_as_many_labels() or not self._others_have_whole_schemes():
            return {}

        renames = self._renames_by_texts()
        if renames:
            min_cosine = _MIN_SINGLE_COSINE if len(renames) == 1 else _MIN_COSINE
            is_mismatch = fmean(rename.cosine for rename in renames) >= min_cosine
        else:
            is_mismatch = self._mixes_mirror_each_other()
        if not is_mismatch:
            return {}
        return self._completed(_likely(renames) | alike)

    def _match(self, are_alike: Callable[[str, str], bool]) -> dict[str, str]:
        """Return each new label that is like exactly one label that no party holds beside it."""
        matches = {}
        for label in self.new:
            others = [other for other in self.lacks if self.holders[other].isdisjoint(self.holders[label])]
            others = [other for other in others if are_alike(label, other)]
            if len(others) == 1:
                matches[label] = others[0]
        return matches

    def _match_poles(self) -> dict[str, str]:
        if similar_names.are_poles(self.party.labels) and similar_names.are_poles(self.scheme.labels):
            return self._match(similar_names.is_same_pole)
        return {}

    def _has_numbers_for_words(self) -> bool:
        """Return whether numbers stand against words. One word beside numbers, such as `unknown`, is a class."""
        if len(self.lacks) < 2 or not all(map(similar_names.is_number, self.new)):
            return False
        number_count = sum(map(similar_names.is_number, self.holders))
        return number_count >= 2 and _numbers_stand_apart(self.all_parties)

    def _frequent_differences(self) -> tuple[list[str], list[str]]:
        """Return the new and the lacking labels, without those so rare that the other side may lack them by chance."""
        counts = _counts_of(self.party)
        scheme_counts = self.scheme.counts()
        return _frequent(self.new, counts, scheme_counts), _frequent(self.lacks, scheme_counts, counts)

    def _has_as_many_labels(self) -> bool:
        """Return whether renaming could give the party about the labels of the scheme."""
        new, lacks = self._frequent_differences()
        if not new or not lacks:
            return False
        shared_count = len(self.party.labels) - len(self.new)
        fewer, more = sorted((shared_count + len(new), shared_count + len(lacks)))
        return fewer >= max(2, _MIN_OVERLAP * more)

    def _renames_by_texts(self) -> list[TextMatch]:
        """Return the labels whose rows are most like those of another name, or none if the texts say too little."""
        if not self.party.texts:
            return []
        matches = match_by_texts(self.party.texts, self.scheme.texts())
        return [match for match in matches if match.label != match.other]

    def _mixes_mirror_each_other(self) -> bool:
        """Return whether the party has three or more labels, in about the scheme's shares once they are renamed."""
        if len(self.new) > _MAX_LABELS:
            return False
        if not self.party.counts and (len(self.scheme.labels) > _MAX_LABELS or len(self.new) != len(self.lacks)):
            return False
        counts = _counts_of(self.party)
        scheme_counts = self.scheme.counts()
        shared = sorted(self.scheme.labels.intersection(self.party.labels))
        if len(shared) < 2 and not self._are_the_only_two_schemes():
            return False

        # The commonest new label stands against the commonest lacking one, and so on.
        shares = _shares(counts, shared) + sorted(_shares(counts, self.new), reverse=True)
        scheme_shares = _shares(scheme_counts, shared) + sorted(_shares(scheme_counts, self.lacks), reverse=True)
        pairs = list(zip_longest(shares, scheme_shares, fillvalue=0.0))
        fewer_rows = min(sum(counts.values()), sum(scheme_counts.values()))
        frequent_pairs = [pair for pair in pairs if max(pair) * fewer_rows >= _MIN_EXPECTED_ROWS]
        is_skewed = any(max(pair) > _MAX_SHARE_RATIO * (min(pair) + 1 / fewer_rows) for pair in frequent_pairs)
        distance = sum(max(pair) - min(pair) for pair in pairs) / 2
        do_most_names_agree = len(shared) > max(len(self.new), len(self.lacks))
        return len(frequent_pairs) >= 3 and not is_skewed and (do_most_names_agree or distance <= _MAX_MIX_DISTANCE)

    def _others_have_whole_schemes(self) -> bool:
        """Return whether the other parties have the labels that this one lacks, or others in their place.

        If many simply lack them, classes differ from party to party, and that explains this one too.
        """
        _, lacks = self._frequent_differences()
        scheme_counts = self.scheme.counts()
        others = [party for party in self.all_parties if party is not self.party and party.labels]
        whole_count = 0
        for party in others:
            absent = _frequent(set(lacks).difference(party.labels), scheme_counts, _counts_of(party))
            in_their_place = set(party.labels) - self.scheme.labels
            if len(absent) <= len(in_their_place) + (1 - _MIN_OVERLAP) * len(lacks):
                whole_count += 1
        return whole_count >= _MIN_OVERLAP * len(others)

    def _are_the_only_two_schemes(self) -> bool:
        """Return whether each party has only this party's labels, or only the scheme's. Shards have more sets."""
        own = set(self.party.labels)
        return all(
            own.issuperset(each.labels) or self.scheme.labels.issuperset(each.labels) for each in self.all_parties
        )

    def _completed(self, matches: Mapping[str, str]) -> Guesses:
        """Return the matches, and the new labels that have none, as long as a lacking label is left for them."""
        guesses: Guesses = dict(matches)
        open_labels = [label for label in self.new if label not in matches]
        free_labels = [other for other in self.lacks if other not in matches.values()]
        if not free_labels:
            return guesses
        # Numbers may be shifted by one, as in 0 to 3 against 1 to 4.
        are_numbers = all(map(similar_names.is_number, [*open_labels, *free_labels]))
        if len(open_labels) == len(free_labels) == 1 and not are_numbers:
            return guesses | {open_labels[0]: free_labels[0]}
        return guesses | dict.fromkeys(open_labels)


def _likely(renames: Iterable[TextMatch]) -> dict[str, str]:
    return {rename.label: rename.other for rename in renames if rename.cosine >= _MIN_COSINE}


def _frequent(labels: Iterable[str], counts: LabelCounts, other_counts: LabelCounts) -> list[str]:
    """Return the labels that the other side would have several rows of if it had the same mix."""
    scale = min(sum(other_counts.values()) / sum(counts.values()), 1)
    return [label for label in labels if counts.get(label, 0) * scale >= _MIN_EXPECTED_ROWS]


def _shares(counts: LabelCounts, labels: Sequence[str]) -> list[float]:
    total = sum(counts.values())
    return [counts.get(label, 0) / total for label in labels]


def describe_mismatches(form: Form, mismatches: Sequence[Mismatch], labels: Sequence[str], *, at_sites: bool) -> str:
    """Return the message that stops a run, with the maps to give. `labels` are those of all parties."""
    option = flag(map_option(form))
    first = mismatches[0]
    sentences = [
        f"{first.party!r} has the labels {quoted_list(first.guesses)} where others have {quoted_list(first.lacks)}, "
        "and they look like other names for the same classes."
    ]
    for mismatch in mismatches[:_MAX_LISTED_PARTIES]:
        renames = ",".join(f"{escape(old)}={escape(new or 'NEW')}" for old, new in sorted(mismatch.guesses.items()))
        if at_sites:
            sentences.append(f"Have {mismatch.party!r} join with `{option} {shlex.quote(renames)}`.")
        else:
            sentences.append(f"Give `{option} {shlex.quote(f'{escape(mismatch.party)}:{renames}')}`.")
    if len(mismatches) > _MAX_LISTED_PARTIES:
        sentences.append(f"Do the same for {quoted_list(each.party for each in mismatches[_MAX_LISTED_PARTIES:])}.")
    if any(None in mismatch.guesses.values() for mismatch in mismatches):
        sentences.append("Write the others' label in place of each NEW.")
    else:
        sentences.append("Check that guess first.")
    if len(labels) <= _MAX_LISTED_LABELS and not any("," in label for label in labels):
        sentences.append(f"If the classes really differ, declare them: `--labels {shlex.quote(','.join(labels))}`.")
    else:
        sentences.append("If the classes really differ, declare them all with --labels.")
    return " ".join(sentences)
