import pytest

from fedloom.corpus import Chat, Corpus, Tagged
from fedloom.data.partition.row_keys import row_keys


def classes(form, texts, answers, pairs=None):
    """For each row, the first that it is a copy of."""
    keys = row_keys(Corpus(texts, answers, pairs), form)
    return [keys.index(key) for key in keys]


def test_case_spacing_and_unicode_forms_do_not_matter_but_accents_and_marks_do():
    texts = ["Café Straße", " cafe\u0301\n\u00a0STRASSE ", "Ｃafé straße", "cafe strasse", "café straße."]
    assert classes("text", texts, [None] * 5) == [0, 0, 0, 3, 4]


@pytest.mark.parametrize(
    ("form", "answers"),
    [
        ("label", ["x", "y"]),
        ("labels", [("x",), ()]),
        ("spans", [Tagged((0,), (3,), ("B-PER",)), Tagged((0,), (3,), ("O",))]),
        ("words", [Tagged((0,), (3,), ("NOUN",)), Tagged((0,), (3,), ("VERB",))]),
    ],
)
def test_labels_and_tags_are_no_part_of_a_key(form, answers):
    assert classes(form, ["Ada", "ada"], answers) == [0, 0]


def test_a_second_text_and_a_text_to_write_are_parts_of_their_own():
    texts, seconds = ["a b", "A  b", "a b", "a", "a\nb"], ["c", "C", "d", "b c", "c"]
    assert classes("label", texts, ["x"] * 5, seconds) == [0, 0, 2, 3, 0]
    assert classes("target", texts, seconds) == classes("completion", texts, seconds) == [0, 0, 2, 3, 0]


def test_chats_differ_by_their_tool_calls_and_not_by_the_calls_ids():
    def chat(number, **arguments):
        call = {"type": "function", "id": number, "function": {"name": "weather", "arguments": arguments}}
        return Chat([{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "", "tool_calls": [call]}])

    chats = [chat(1, city="Oslo", day=1), chat(2, day=1, city="Oslo"), chat(1, city="Rio", day=1)]
    assert classes("chat", ["Rain?\n"] * 3, chats) == [0, 0, 2]


def test_no_rows_have_no_keys():
    assert row_keys(Corpus([], [], []), "target") == []
