"""The parts of the two protocols, each against something independent."""

import math
import os

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedloom.privacy.channel import Refusal
from fedloom.privacy.psi import cuckoo, ecdh, items, kkrt, oblivious_transfer
from fedloom.privacy.psi.primitives import WORD, parse_array, rows_as_bytes


def random_digests(count):
    return np.random.default_rng(count).integers(2**64, size=(count, 2), dtype=WORD)


def bits(words):
    return np.unpackbits(words.view(np.uint8), axis=-1, bitorder="little")


def run_both_sides(*sides):
    messages, results = [next(side) for side in sides], []
    while not results:
        for index, message in enumerate(messages[::-1]):
            try:
                messages[index] = sides[index].send(message)
            except StopIteration as end:
                results.append(end.value)
    return results


def test_an_oblivious_transfer_gives_the_chosen_seed_and_not_the_other():
    one, other = run_both_sides(oblivious_transfer.random_transfers(448), oblivious_transfer.random_transfers(448))
    for sender, receiver in ((one, other), (other, one)):
        choices = bits(receiver.choices).tolist()
        assert 150 < sum(choices) < 300
        assert receiver.chosen == [pair[bit] for *pair, bit in zip(sender.zeros, sender.ones, choices, strict=True)]
        assert len({*sender.zeros, *sender.ones}) == 2 * 448


def test_each_column_of_the_rows_is_one_seeds_stream_in_one_order():
    seeds, count = [os.urandom(16) for _ in range(64)], 64 * 300  # more than is transposed in one block
    streams = [
        Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor().update(bytes(count // 8)) for seed in seeds
    ]
    expected = bits(np.frombuffer(b"".join(streams), np.uint8).reshape(64, -1)).T
    assert sorted(rows_as_bytes(bits(oblivious_transfer.expand_seeds(seeds, count)))) == sorted(rows_as_bytes(expected))


def test_the_code_is_wide_enough_for_its_stated_sets():
    too_near = sum(math.comb(kkrt.CODE_BITS, distance) for distance in range(128)) / 2**kkrt.CODE_BITS
    assert cuckoo.HASHES * 2**24 * too_near < 2**-40


@pytest.mark.parametrize("count", [1, 50, 3000, 60_000])
def test_cuckoo_hashing_gives_every_item_one_of_its_bins_to_itself(count):
    digests = random_digests(count)
    table = cuckoo.build(digests)
    assert len(set(table.bins.tolist())) == count
    assert (cuckoo.candidate_bins(table.key, digests, cuckoo.bin_count(count)) == table.bins).any(axis=0).all()


def test_items_that_do_not_fit_are_hashed_again(monkeypatch):
    keys, candidates = [], cuckoo.candidate_bins

    def crowded_at_first(key, digests, bins):
        keys.append(key)
        return candidates(key, digests if len(keys) > 1 else 0 * digests, bins)

    monkeypatch.setattr(cuckoo, "candidate_bins", crowded_at_first)
    table = cuckoo.build(random_digests(4))
    assert (len(set(keys)), table.key, len(set(table.bins.tolist()))) == (2, keys[1], 4)


def test_tags_match_on_96_bits_even_where_64_agree():
    own = np.array([[5, 1], [5, 2], [9, 3], [7, 4]], WORD)
    listed = np.array([[5, 8], [7, 4 + 2**32], [5, 2], [5, 6], [8, 3]], WORD)
    assert sorted(zip(*kkrt.match_tags(own, listed), strict=True)) == [(1, 2), (3, 1)]


def test_digests_that_share_64_bits_stay_apart(monkeypatch):
    monkeypatch.setattr(items, "hash_each", lambda _: np.array([[1, 2], [1, 3], [1, 2], [0, 3], [1, 3], [1, 2]], WORD))
    texts = items.distinct_texts("abacba")
    assert texts.counts[texts.text_of_row].tolist() == [3, 2, 3, 1, 2, 3]
    assert sorted(texts.first_rows) == [0, 1, 3]


def test_points_lie_on_the_curve_and_never_on_its_twist():
    prime = 2**255 - 19
    for point in ecdh.hash_to_curve(random_digests(40)):
        u = int.from_bytes(point, "little")
        assert pow(u**3 + 486662 * u**2 + u, (prime - 1) // 2, prime) == 1


def test_a_message_of_the_wrong_length_is_refused():
    with pytest.raises(Refusal, match="not as long"):
        parse_array(bytes(24), WORD, 2, 2)
