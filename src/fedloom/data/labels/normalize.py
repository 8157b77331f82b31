"""When two spellings are one label, and when a column is not a column of classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from fedloom.data.schema.known_names import name_key
from fedloom.errors import quoted_list

ENOUGH_TO_JUDGE = 30  # in fewer rows, every class may well occur once
FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
PLACEHOLDERS = {"na", "n/a", "#n/a", "nan", "null", "<na>", "\\n", "?", "-", "#ref!", "#value!", "#name?"}


def label_key(name: str) -> str:
    """The form under which two spellings are the same label."""
    key = name_key(name)
    if re.fullmatch(r"-?\d(\.\d+)?e[-+]\d\d?", key):  # NumPy and spreadsheets may write 1 as 1.00e+00
        key = repr(float(key))
    whole = re.fullmatch(r"(-?\d+)(\.0+|,00?)", key)
    return whole[1] if whole else key


def merge_spellings(counts: Counter[str]) -> tuple[dict[str, str], list[str]]:
    """The label that each spelling stands for, and notes on what was merged."""
    spellings = defaultdict(list)
    for name, _ in counts.most_common():
        spellings[label_key(name)].append(name)
    labels, merged, apart = {}, [], []
    for key, (commonest, *others) in spellings.items():
        labels[commonest] = key if re.fullmatch(r"-?\d+", key) else commonest
        for other in others:
            # Case is all that tells a code such as "a" from "A", and a slip of the finger is not that frequent.
            is_code = (
                len(other) == 1 and other == commonest.swapcase() and counts[other] > max(1, counts[commonest] / 5)
            )
            labels[other] = other if is_code else labels[commonest]
            if is_code:
                apart.append(f"The labels {commonest!r} and {other!r} are both frequent, so they stay two classes.")
            elif other != labels[other]:
                merged.append(f"{other!r} as {labels[other]!r}")
    rest = f" and {len(merged) - 5} more" if len(merged) > 5 else ""
    return labels, ([f"Merged spellings of a label: read {', '.join(merged[:5])}{rest}."] if merged else []) + apart


def not_classes(counts: Counter[str]) -> str | None:
    """Why values with these counts cannot be classes, if they cannot."""
    rows = counts.total()
    if rows >= ENOUGH_TO_JUDGE and len(counts) > 0.8 * rows:
        return f"{len(counts):,} of its {rows:,} values are distinct"
    fractions = list(filter(FRACTION.fullmatch, counts))
    if len(fractions) > max(ENOUGH_TO_JUDGE, len(counts) / 2):
        return f"it holds {len(counts):,} different numbers such as {fractions[0]}, which are measurements"
    return None


def combinations(counts: Mapping[str, int]) -> list[str]:
    """The labels that are several other labels with a mark between them."""
    parts = {name: re.split(r"\s*[,;|]\s*", name) for name in counts if not re.fullmatch(r"[\d,]+", name)}
    return [name for name, pieces in parts.items() if len(pieces) > 1 and all(piece in counts for piece in pieces)]


def separator_of(counts: Mapping[str, int], is_expected: bool) -> str | None:
    """The mark that parts several labels in a cell. A mark within one label's name leaves pieces that never recur."""
    for mark in "|;,\n":
        joined = [cell for cell in counts if mark in cell and not re.fullmatch(r"-?\d+,(0+|5)", cell)]
        if not joined:
            continue
        pieces = {cell: {name_key(piece.strip("[]")) for piece in cell.split(mark)} - {""} for cell in counts}
        runtime_factory = Counter(piece for each in set(map(frozenset, pieces.values())) for piece in each)
        shared = [runtime_factory[piece] > 1 for cell in joined for piece in pieces[cell]]
        # Names such as "Europe|West" always have as many pieces as each other.
        is_varied = len(set(map(len, pieces.values()))) > 1
        if (is_expected and (mark != "," or any(shared))) or (
            is_varied and sum(shared) > len(shared) * (0.5 if mark == "," else 0.3)
        ):
            return mark
    return None


def doubts(counts: Counter[str]) -> list[str]:
    """Notes on labels that are kept as classes, though they may be slips."""
    notes = []
    known = {label_key(name): name for name in counts}
    for name in counts:
        bare = known.get(label_key(name.rstrip(".,;:!?。、")), name)
        if counts[bare] > counts[name]:
            notes.append(f"The label {name!r} is a class of its own beside {bare!r}. Correct it if that is a slip.")
    if blanks := [name for name in counts if label_key(name) in PLACEHOLDERS]:
        notes.append(f"{quoted_list(blanks)} is read as a class. Empty those cells if it means that there is no label.")
    if joined := combinations(counts):
        notes.append(f"Each combination of labels, such as {joined[0]!r}, is a class of its own.")
    return notes[:5]
