"""The rule by which a tagger splits a text into sentences."""

import textwrap

import pytest

from fedloom.tasks.sentences import sentence_bounds


def split(text):
    return [text[start:end] for start, end in sentence_bounds(text)]


SENTENCES = [
    "Dr. J. Smith met Mrs. Li in St. Gallen.",
    "Was it the U.S. Army, e.g. its band?",
    'He said "go."',
    "then she left!",
    "It weighs 0.5 kg (see example.org).",
    "We gave 0 . 5 mg . / kg i . p . , twice ( P < . 05 ) .",
    "5 - FU was stopped by Dr . Li ( on day two . )",
    "It wasn't.",
    "Well...",
    "她说：“好。”",
    "वह आया।",
    "هل جاء؟",
    "Élodie est là.",
]


@pytest.mark.parametrize("separator", [" ", "  ", "\n", "\r\n", " \n\n"])
def test_a_note_is_split_into_the_sentences_that_were_joined(separator):
    assert [split(sentence) for sentence in SENTENCES] == [[sentence] for sentence in SENTENCES]
    assert split(separator.join(SENTENCES)) == SENTENCES
    assert split(separator.join(reversed(SENTENCES))) == SENTENCES[::-1]


def test_chinese_needs_no_space_between_sentences():
    assert split("他来了。她说：“好。”我们走") == ["他来了。", "她说：“好。”", "我们走"]


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r"])
def test_lines_with_no_full_stop_are_sentences(line_break):
    lines = ["Yesterday Emmy Noether and Ada Lovelace drove to Ouagadougou", "Ada called", "we met Alan"]
    assert split(line_break.join(lines)) == lines


@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
def test_a_heading_stays_with_what_follows_it(line_break):
    assert split(line_break.join(["Name:", "Ada", "Town: ", "Oslo"])) == [
        f"Name:{line_break}Ada",
        f"Town: {line_break}Oslo",
    ]


@pytest.mark.parametrize("width", [60, 72, 80])
def test_wrapped_prose_is_not_split_at_its_line_breaks(width):
    sentences = [f"On day {day} we met Emmy Noether and Ada Lovelace near Rio de Janeiro." for day in range(40)]
    wrapped = textwrap.fill(" ".join(sentences), width)
    assert [sentence.replace("\n", " ") for sentence in split(wrapped)] == sentences


@pytest.mark.parametrize("text", ["", " ", "\n\n"])
def test_a_blank_text_is_one_sentence(text):
    assert split(text) == [text]


def test_only_white_space_lies_between_sentences():
    text = "\n . a.\t\n\n\n?! b \u2028 c:\n\n。。x\x00. "
    assert "".join("".join(split(text)).split()) == "".join(text.split())
    assert all(sentence == sentence.strip() != "" for sentence in split(text))
