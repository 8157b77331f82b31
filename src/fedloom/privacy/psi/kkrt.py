"""Private set intersection from a batched oblivious pseudorandom function (OPRF).

It is the protocol of Kolesnikov, Kumaresan, Rosulek and Trieu (2016, ePrint 2016/799), or KKRT. The receiver puts each
item x in one bin j of a cuckoo table, and learns F_j(x) = H(j ‖ t_j). The sender can compute
F_j(y) = H(j ‖ q_j ⊕ (C(y) & s)) for any y, and sends it for the three bins of each of its items. Each party is the
receiver for one half of the digests and the sender for the other, so that neither waits while the other works.
"""

from hashlib import blake2s

import numpy as np

from fedloom.privacy.psi import cuckoo
from fedloom.privacy.psi.items import PaddedSet
from fedloom.privacy.psi.oblivious_transfer import random_transfers
from fedloom.privacy.psi.primitives import VALUE, WORD, TwoPartyProtocol, aes_prf, hash_indexed_rows, parse_array

# The paper's width for 2^24 items: but for a chance of 2^-40, the codewords that meet differ in 128 bits or more.
CODE_BITS = 448
_CODE_WORDS = CODE_BITS // 64

# Of the OPRF's 128 bits, 96 are a tag (the paper asks for 40 + 2 log2 n): its first word and the low half of its
# second. The high half hides the item's value.
_VALUE_SHIFT = 32
_TAG_MASK = 2**_VALUE_SHIFT - 1


def intersect(
    receiver_set: PaddedSet, table: cuckoo.CuckooTable, sender_set: PaddedSet, peer_size: int, code_key: bytes
) -> TwoPartyProtocol[tuple[np.ndarray, np.ndarray]]:
    """Return the peer's value for each item of both halves, or 0 where it does not hold the item.

    `table` holds the `receiver_set`, and `peer_size` is the size of each of the peer's halves. The matrices are large,
    so each is deleted as soon as it has been used.
    """
    seeds = yield from random_transfers(CODE_BITS)

    # As the receiver: evaluate the OPRF on the item in each bin.
    table_size = cuckoo.bin_count(len(receiver_set.values))
    codewords = np.zeros((table_size, _CODE_WORDS), WORD)
    codewords[table.bins] = _codewords(code_key, receiver_set.digests)
    t_rows, u_rows = seeds.extend_as_receiver(codewords)
    oprf_outputs = hash_indexed_rows(table.bins, t_rows.take(table.bins, axis=0))
    del codewords, t_rows
    payload = yield b"".join([table.key, u_rows.data])

    # As the sender: evaluate the peer's OPRFs on each item, in each of its three bins.
    peer_table_key = payload[: cuckoo.KEY_BYTES]
    peer_table_size = cuckoo.bin_count(peer_size)
    peer_u_rows = parse_array(memoryview(payload)[cuckoo.KEY_BYTES :], WORD, peer_table_size, _CODE_WORDS)
    q_rows = seeds.extend_as_sender(peer_u_rows)
    masked_codewords = _codewords(code_key, sender_set.digests) & seeds.choices
    tags = _sender_tags(sender_set, peer_table_key, q_rows, masked_codewords)
    del u_rows, peer_u_rows, q_rows, masked_codewords, payload
    payload = yield tags.tobytes()

    # As the receiver: find the matches, and answer each with this party's value.
    # The answer has a value for each of the peer's items, so its length says nothing of the overlap. Nor does it say
    # which of an item's three tags matched: where an item lies in the table depends on the other items.
    peer_tags = parse_array(payload, WORD, cuckoo.HASHES, peer_size, 2)
    hash_of_item = table.bins // (table_size // cuckoo.HASHES)
    peer_values = np.zeros(len(oprf_outputs), VALUE)
    answer = np.zeros(peer_size, VALUE)
    for hash_index, tags_of_hash in enumerate(peer_tags):
        items_of_hash = np.flatnonzero(hash_of_item == hash_index)
        matched, peer_items = match_tags(oprf_outputs[items_of_hash], tags_of_hash)
        items = items_of_hash[matched]
        peer_values[items] = (oprf_outputs[items, 1] ^ tags_of_hash[peer_items, 1]) >> _VALUE_SHIFT
        answer[peer_items] = receiver_set.values[items]
    payload = yield answer.tobytes()
    return peer_values, parse_array(payload, VALUE, len(sender_set.values))


def match_tags(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices, in each of two [tag, 2] arrays, of the tags that both have."""
    left_indices = np.argsort(left[:, 0])  # a search for sorted keys is faster
    right_order = np.argsort(right[:, 0])
    right_first_words = right[right_order, 0]
    positions = np.searchsorted(right_first_words, left[left_indices, 0])
    pairs = [np.empty((2, 0), np.int64)]
    while len(left_indices):  # once for each tag of a run that starts with the same 64 bits
        is_in_range = positions < len(right_first_words)
        same_first_word = right_first_words.take(positions, mode="clip") == left[left_indices, 0]
        is_candidate = is_in_range & same_first_word
        left_indices = left_indices[is_candidate]
        positions = positions[is_candidate]

        right_indices = right_order[positions]
        difference = left[left_indices, 1] ^ right[right_indices, 1]
        is_match = (difference & _TAG_MASK) == 0
        pairs.append(np.stack([left_indices[is_match], right_indices[is_match]]))
        left_indices = left_indices[~is_match]
        positions = positions[~is_match] + 1
    left_matches, right_matches = np.concatenate(pairs, axis=1)
    return left_matches, right_matches


def _codewords(code_key: bytes, digests: np.ndarray) -> np.ndarray:
    """Return the pseudorandom code C of each digest: its AES under four keys, cut to the code's width."""
    blocks = []
    for index in range(4):
        block_key = blake2s(bytes([index]), key=code_key, digest_size=16).digest()
        blocks.append(aes_prf(block_key, digests))
    blocks[-1] = blocks[-1][:, :1]
    return np.concatenate(blocks, axis=1)


def _sender_tags(items: PaddedSet, table_key: bytes, q_rows: np.ndarray, masked_codewords: np.ndarray) -> np.ndarray:
    """Return the OPRF's outputs with the values hidden in them, as [hash, item, 2] in the items' secret order.

    The paper appends the hash function's index to an item, lest two functions give it one bin and so two equal tags.
    Here the functions share no bin, so the bin's index in H does that.
    """
    tags = np.empty((cuckoo.HASHES, len(items.values), 2), WORD)
    for hash_index, bins in enumerate(cuckoo.candidate_bins(table_key, items.digests, len(q_rows))):
        tags[hash_index] = hash_indexed_rows(bins, q_rows.take(bins, axis=0) ^ masked_codewords)
    tags[:, :, 1] ^= items.values.astype(WORD) << _VALUE_SHIFT
    return tags
