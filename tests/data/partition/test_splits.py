import numpy as np
import pytest

from fedloom.data.partition.splits import TEST, TRAIN, VAL, hold_out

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


def test_a_stored_runs_split_stays_what_it_was():
    assert hold_out(TEXTS[:12], None, 0, 0.3, 0.3).tolist() == [1, 0, 0, 0, 0, 0, 2, 0, 1, 1, 1, 0]
