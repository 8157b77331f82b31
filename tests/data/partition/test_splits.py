import numpy as np
import pytest

from fedloom.data.partition.splits import TEST, TRAIN, VAL, hold_out, letters_key, text_key

TEXTS = [f"note {n}" for n in range(20_000)]


def test_shares_are_as_asked():
    splits = hold_out(TEXTS, None, 0, val=0.2, test=0.1)
    assert [np.mean(splits == split) for split in (TRAIN, VAL, TEST)] == pytest.approx([0.7, 0.2, 0.1], abs=0.01)


def test_a_site_with_some_of_the_rows_splits_them_as_the_whole_did():
    assert np.array_equal(hold_out(TEXTS[::-7], None, 3, 0.1, 0.1), hold_out(TEXTS, None, 3, 0.1, 0.1)[::-7])


def test_the_seed_moves_the_split_and_the_other_share_does_not():
    test = hold_out(TEXTS, None, 0, 0.1, 0.1) == TEST
    assert np.array_equal(hold_out(TEXTS, None, 0, 0.4, 0.1) == TEST, test)
    assert not np.array_equal(hold_out(TEXTS, None, 1, 0.1, 0.1) == TEST, test)


def test_repeats_never_straddle_a_split():
    respelled = [f" {text.upper().replace(' ', '  ')}\n" for text in TEXTS]
    assert np.array_equal(hold_out(respelled, None, 0, 0.3, 0.3), hold_out(TEXTS, None, 0, 0.3, 0.3))


@pytest.mark.parametrize(
    "copies",
    [
        ["Don't stop, well-known", "dont stop well known!", "“Don’t stop”… (wellknown)~"],
        ["服务非常满意。", "服务，非常满意！", "服务非常满意～"],
        ["यह अच्छा है।", "यह अच्छा है"],
        ["هل هذا جيد؟", "هل هذا\u200f جيد"],
        ["❤️", "❤!"],
        ["? !", "?!"],
    ],
)
def test_texts_that_differ_in_punctuation_stay_in_one_split_and_are_still_no_duplicates(copies):
    assert all(len(set(hold_out(copies, None, seed, 0.3, 0.3))) == 1 for seed in range(20))
    assert len(set(map(text_key, copies))) == len(copies)


def test_texts_of_punctuation_or_emoji_alone_and_those_that_differ_in_a_vowel_sign_keep_their_own_keys():
    texts = [":)", ":(", "...", "😀", "😡", "काम", "कम", ":) \0 ?", ":( \0 ?"]
    assert len(set(map(letters_key, texts))) == len(texts)


def test_a_stored_runs_split_stays_what_it_was():
    assert hold_out(TEXTS[:12], None, 0, 0.3, 0.3, "text").tolist() == [1, 0, 0, 0, 0, 0, 2, 0, 1, 1, 1, 0]
