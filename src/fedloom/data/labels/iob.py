"""Tagging schemes: telling entities from plain word tags, and writing entities in IOB2."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from fedloom.data.labels.normalize import merge_spellings

OUTSIDE = {"O", "o", "0", "_", "-"}
UNTYPED = "ENTITY"  # the type of a bare B or I
_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)|([bieslu])-(.+)")
_SUFFIXED = re.compile(r"(.+)[-_]([BIES])")
_POSITIONS = {"L": "E", "U": "S", "M": "I"}

Scheme = Mapping[str, tuple[str, str]]  # tag → its place in a span (B, I, E, S or O), and its type


def marks_spans(counts: Counter[str]) -> bool:
    """Whether tags with these counts mark entities. A part of speech may be called O, but is not the commonest."""
    marked = sum(count for tag, count in counts.items() if _PREFIXED.fullmatch(tag))
    outside = counts["O"] + counts["o"] + (counts["0"] if marked else 0)
    return marked + outside > counts.total() / 2 or 0 < max(counts.values(), default=0) == counts["O"]


def is_prefixed(tag: str) -> bool:
    return bool(_PREFIXED.fullmatch(tag))


def strays_in(counts: Counter[str]) -> set[str]:
    """The few tags with no prefix among many that have one: slips, or the last word of a title."""
    bare = {tag for tag in counts.keys() - OUTSIDE if not is_prefixed(tag)}
    marked = sum(count for tag, count in counts.items() if is_prefixed(tag))
    return bare if sum(counts[tag] for tag in bare) < marked / 2 else set()


def scheme_of(counts: Counter[str]) -> tuple[Scheme, list[str]]:
    """What each tag means, and notes on types whose spellings were merged."""
    is_bare = counts.keys() - OUTSIDE <= set("BIESLU") and bool(counts["B"] or counts["I"])
    is_suffixed = all(_SUFFIXED.fullmatch(tag) and not is_prefixed(tag) for tag in counts.keys() - OUTSIDE)
    parts = {}
    for tag in counts.keys() - OUTSIDE:
        if is_bare:
            parts[tag] = tag, UNTYPED
        elif is_suffixed:
            parts[tag] = tag[-1], tag[:-2]
        else:
            parts[tag] = (tag[0].upper(), tag[2:]) if is_prefixed(tag) else ("I", tag)
    types: Counter[str] = Counter()
    for tag in sorted(parts):
        types[parts[tag][1]] += counts[tag]
    spelling, notes = merge_spellings(types)
    scheme = {tag: (_POSITIONS.get(place, place), spelling[kind]) for tag, (place, kind) in parts.items()}
    return scheme | dict.fromkeys(OUTSIDE, ("O", "")), notes


def to_iob2(tags: Iterable[str], scheme: Scheme) -> tuple[str, ...]:
    """A tag that continues no open span of its type begins one, which is what IOB1 and IO mean by it."""
    written, open_type = [], ""
    for tag in tags:
        place, kind = scheme[tag]
        written.append("O" if place == "O" else tag_of("I" if place in "IE" and kind == open_type else "B", kind))
        open_type = kind if place in "BI" else ""
    return tuple(written)


def tag_of(place: str, kind: str) -> str:
    return sys.intern(f"{place}-{kind}")


def types_of(tags: Sequence[str]) -> list[str]:
    """The type of each span in IOB2 tags."""
    return [tag[2:] for tag in tags if tag[0] == "B"]
