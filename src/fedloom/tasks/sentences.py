"""Split a running text into sentences, so that a tagger reads a note as it reads each sentence alone.

The rule is one regular expression, so that an exported model can carry it. It looks only at the characters near a
break, so a sentence is split in the same way whatever is joined to it. A stored run depends on it.
"""

from collections.abc import Iterator

import regex

# Those that seldom end a sentence, and often stand before a name or a number.
_ABBREVIATIONS = (
    "mr|mrs|ms|mx|dr|drs|prof|rev|fr|sr|sra|jr|st|ste|mt|ft|gen|gov|sen|rep|col|capt|lt|sgt|hon|mme|mlle|hr|dott|sig"
    "|vs|cf|al|approx|ca|fig|figs|eq|ref|vol|pp|nr|tel|ave|dept|univ|bzw|vgl|jan|feb|aug|sept|oct|nov|dec"
)
_CLOSERS = r"""(?:[ ]?[\p{Pe}\p{Pf}]|["']|[ ]["'](?!\S)){0,4}+"""  # tokenised text has a space before each
_NOT_A_PAUSE = r"(?![,;:/\p{STerm}])"
_BLANK = r"[^\S\r\n]"

# A mark that ends a sentence, with the space after it. Tokenised text has a space before it too, as in "Dr . Li".
_AFTER_A_MARK = (
    r"[.!?…](?![.!?…])"
    rf"(?<!(?<![\w'’])(?:\p{{L}}|(?i:{_ABBREVIATIONS}))[ ]?\.)"  # not an initial or an abbreviation
    r"(?!(?<=[\d<=>][ ]\.)[ ]\d)"  # not a tokenised number, as in "0 . 5"
    rf"{_CLOSERS}\s++{_NOT_A_PAUSE}"
)
# Other scripts' marks, such as 。 and ।, are not used in abbreviations, and may have no space after them.
_AFTER_ANOTHER_SCRIPTS_MARK = rf"(?![.!?．])\p{{STerm}}{_CLOSERS}\s*+{_NOT_A_PAUSE}"
_AT_AN_EMPTY_LINE = rf"\R{_BLANK}*+\R\s*+"
_AT_A_LINE_BREAK = (
    rf"(?<![,:]{_BLANK}{{0,4}}|\r)"  # "Name:" stays with what follows it
    # Prose that was wrapped to a width has long lines, and its sentence goes on in lower case or soon has a mark.
    rf"(?!(?<=[^\r\n]{{40}})\R{_BLANK}*+(?:\p{{Ll}}|[^\p{{STerm}}]{{0,300}}+\p{{STerm}}))"
    r"\R\s*+"
)
SENTENCE_END = "|".join([_AFTER_A_MARK, _AFTER_ANOTHER_SCRIPTS_MARK, _AT_AN_EMPTY_LINE, _AT_A_LINE_BREAK])
_SENTENCE_END = regex.compile(SENTENCE_END)


def sentence_bounds(text: str) -> Iterator[tuple[int, int]]:
    """Yield where each sentence starts and ends, without the white space around it. A blank text is one sentence."""
    if not text.strip():
        yield 0, len(text)
        return
    start = 0
    for match in _SENTENCE_END.finditer(text):
        yield from _stripped(text, start, match.end())
        start = match.end()
    yield from _stripped(text, start, len(text))


def _stripped(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the bounds of a part of the text without the white space around it, unless that is all of it."""
    part = text[start:end]
    length = len(part.strip())
    if length:
        start = end - len(part.lstrip())
        yield start, start + length
