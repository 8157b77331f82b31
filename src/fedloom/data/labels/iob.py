"""Recognise tagging schemes (IO, IOB1, IOB2, BIOES, BILOU), and convert their tags to IOB2."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from fedloom.data.labels.normalize import merge_spellings

OUTSIDE = {"O", "o", "0", "_", "-"}  # spellings of the tag of a word that is in no entity
UNTYPED = "ENTITY"  # the type of a bare B or I
_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)|([bieslu])-(.+)")
_SUFFIXED = re.compile(r"(.+)[-_]([BIES])")
_BIOES_POSITIONS = {"L": "E", "U": "S", "M": "I"}

Scheme = Mapping[str, tuple[str, str]]  # tag → its position in a span (B, I, E, S or O), and its entity type


def marks_spans(counts: Counter[str]) -> bool:
    """Return whether tags with these counts mark entities, as against plain tags such as parts of speech."""
    prefixed = _count_prefixed(counts)
    outside = counts["O"] + counts["o"]
    if prefixed:
        outside += counts["0"]
    if prefixed + outside > counts.total() / 2:
        return True
    # A part of speech may be called O, but is not the commonest.
    return counts["O"] > 0 and counts["O"] == max(counts.values())


def is_prefixed(tag: str) -> bool:
    """Return whether a tag starts with its position in a span, as B-PER does."""
    return _PREFIXED.fullmatch(tag) is not None


def stray_tags(counts: Counter[str]) -> set[str]:
    """Return the few tags with no prefix among many that have one: typing errors, or the last word of a title."""
    unprefixed = {tag for tag in counts.keys() - OUTSIDE if not is_prefixed(tag)}
    if sum(counts[tag] for tag in unprefixed) < _count_prefixed(counts) / 2:
        return unprefixed
    return set()


def detect_scheme(counts: Counter[str]) -> tuple[Scheme, list[str]]:
    """Return what each tag means, and notes on entity types whose spellings were merged."""
    entity_tags = sorted(counts.keys() - OUTSIDE)
    is_untyped = set(entity_tags) <= set("BIESLU") and bool(counts["B"] or counts["I"])
    is_suffixed = all(_SUFFIXED.fullmatch(tag) and not is_prefixed(tag) for tag in entity_tags)
    meanings = {}
    for tag in entity_tags:
        if is_untyped:
            meanings[tag] = (tag, UNTYPED)
        elif is_suffixed:
            meanings[tag] = (tag[-1], tag[:-2])
        elif is_prefixed(tag):
            meanings[tag] = (tag[0].upper(), tag[2:])
        else:
            meanings[tag] = ("I", tag)

    type_counts: Counter[str] = Counter()
    for tag, (_, entity_type) in meanings.items():
        type_counts[entity_type] += counts[tag]
    spellings, notes = merge_spellings(type_counts)

    scheme = dict.fromkeys(OUTSIDE, ("O", ""))
    for tag, (position, entity_type) in meanings.items():
        scheme[tag] = (_BIOES_POSITIONS.get(position, position), spellings[entity_type])
    return scheme, notes


def to_iob2(tags: Iterable[str], scheme: Scheme) -> tuple[str, ...]:
    """Convert tags to IOB2. A tag that continues no open span of its type begins one, as IOB1 and IO mean it to."""
    converted = []
    open_type = ""
    for tag in tags:
        position, entity_type = scheme[tag]
        if position == "O":
            converted.append("O")
        elif position in ("I", "E") and entity_type == open_type:
            converted.append(make_tag("I", entity_type))
        else:
            converted.append(make_tag("B", entity_type))
        open_type = entity_type if position in ("B", "I") else ""
    return tuple(converted)


def make_tag(position: str, entity_type: str) -> str:
    """Return a tag such as B-PER. It is interned, since a corpus repeats it for many words."""
    return sys.intern(f"{position}-{entity_type}")


def span_types(tags: Sequence[str]) -> list[str]:
    """Return the entity type of each span in IOB2 tags."""
    return [tag[2:] for tag in tags if tag[0] == "B"]


def _count_prefixed(counts: Counter[str]) -> int:
    return sum(count for tag, count in counts.items() if is_prefixed(tag))
