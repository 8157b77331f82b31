import random
from itertools import pairwise

import pytest

from fedloom.data import near_copies
from fedloom.data.near_copies import count_near_copies

SENTENCE = "the patient was given two tablets of aspirin every morning for a week and then went home"


@pytest.mark.parametrize(
    ("text", "other", "expected"),
    [
        (SENTENCE, SENTENCE.replace("aspirin", "ibuprofen"), 1),  # 14 of 18 pairs
        (SENTENCE, SENTENCE.replace("aspirin", "ibuprofen").replace("week", "month"), 0),  # 12 of 20
        (SENTENCE, f"Fwd: {SENTENCE.upper()}!", 1),
        (SENTENCE, " ".join(reversed(SENTENCE.split())), 0),
        ("don't", "Dont!", 1),
        ("good", "bad", 0),
        (":)", ":(", 0),
        ("这家餐厅的服务非常满意我们下次还会再来", "这家餐厅的服务非常满意，我们下次还会再来的", 1),
        ("服务非常满意", "服务非常糟糕", 0),
    ],
)
def test_what_a_near_copy_is(text, other, expected):
    assert count_near_copies([text], ["something else", other, "?"]) == expected


def test_the_count_is_that_of_comparing_all_pairs(monkeypatch):
    monkeypatch.setattr(near_copies, "_BATCH_WORDS", 500)
    monkeypatch.setattr(near_copies, "_BATCH_TRAINING_ROWS", 128)
    draw = random.Random(0)
    training = [[f"w{draw.randrange(500)}" for _ in range(draw.randint(3, 60))] for _ in range(400)]
    test = [[word if draw.random() > 0.08 else "edited" for word in words] for words in draw.sample(training, 150)]

    def similarity(words, other):
        pairs = set(pairwise(words))
        other_pairs = set(pairwise(other))
        return len(pairs & other_pairs) / len(pairs | other_pairs)

    expected = sum(any(similarity(words, other) >= 0.7 for other in training) for words in test)
    assert 40 < expected < 110
    assert count_near_copies(list(map(" ".join, test)), list(map(" ".join, training))) == expected
