"""Set intersection from a batched oblivious PRF (Kolesnikov, Kumaresan, Rosulek and Trieu 2016, ePrint 2016/799).

The receiver puts each item x in one bin j of a cuckoo table, and learns F_j(x) = H(j ‖ t_j). The sender can compute
F_j(y) = H(j ‖ q_j ⊕ (C(y) & s)) for any y, and sends it for the three bins of each of its items. Each party is the
receiver for one half of the digests and the sender for the other, so that neither waits while the other works.
"""

from hashlib import blake2s

import numpy as np

from fedloom.privacy.psi import cuckoo
from fedloom.privacy.psi.items import Items
from fedloom.privacy.psi.oblivious_transfer import transfer
from fedloom.privacy.psi.primitives import VALUE, WORD, Dialogue, encrypted, numbered_digests, parsed

# The paper's width for 2^24 items: but for a chance of 2^-40, the codewords that meet differ in 128 places or more.
CODE_BITS = 448
_WORDS = CODE_BITS // 64
# Of F's 128 bits, the first 96 are a tag (the paper asks for 40 + 2 log2 n), and the rest hide the item's value.
_TAG_END = 2**32 - 1


def intersect(
    asked: Items, table: cuckoo.Table, offered: Items, peer_size: int, code_key: bytes
) -> Dialogue[tuple[np.ndarray, np.ndarray]]:
    """The peer's value for each item of both halves, or 0. `table` holds `asked`; `peer_size` is a half's."""
    seeds = yield from transfer(CODE_BITS)

    codewords = np.zeros((cuckoo.bin_count(len(asked.values)), _WORDS), WORD)
    codewords[table.bins] = _encoded(code_key, asked.digests)
    kept, sent = seeds.hide(codewords)
    own = numbered_digests(table.bins, kept.take(table.bins, axis=0))
    functions = table.bins // (len(codewords) // cuckoo.HASHES)
    del codewords, kept
    letter = yield b"".join([table.key, sent.data])

    rows = seeds.correlate(parsed(memoryview(letter)[cuckoo.KEY_BYTES :], WORD, cuckoo.bin_count(peer_size), _WORDS))
    tags = _tags(offered, letter[: cuckoo.KEY_BYTES], rows, _encoded(code_key, offered.digests) & seeds.choices)
    del sent, rows, letter
    theirs = parsed((yield tags.tobytes()), WORD, cuckoo.HASHES, peer_size, 2)

    # The answer has a value for each of the peer's items, so its length says nothing of the overlap. Nor does it say
    # which of an item's three tags matched: where an item lies in the table depends on the other items.
    found, answer = np.zeros(len(own), VALUE), np.zeros(peer_size, VALUE)
    for function, listed in enumerate(theirs):
        placed = np.flatnonzero(functions == function)
        here, there = matches(own[placed], listed)
        found[placed[here]] = (own[placed[here], 1] ^ listed[there, 1]) >> 32
        answer[there] = asked.values[placed[here]]
    return found, parsed((yield answer.tobytes()), VALUE, len(offered.values))


def matches(own: np.ndarray, listed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places in each array of the tags that both have."""
    here, order = np.argsort(own[:, 0]), np.argsort(listed[:, 0])
    heads = listed[order, 0]
    at = np.searchsorted(heads, own[here, 0])
    pairs = [np.empty((2, 0), np.int64)]
    while len(here):  # once for each tag of a run that starts with the same 64 bits
        is_near = (at < len(heads)) & (heads.take(at, mode="clip") == own[here, 0])
        here, at = here[is_near], at[is_near]
        is_same = (own[here, 1] ^ listed[order[at], 1]) & _TAG_END == 0
        pairs.append(np.stack([here[is_same], order[at[is_same]]]))
        here, at = here[~is_same], at[~is_same] + 1
    here, there = np.concatenate(pairs, axis=1)
    return here, there


def _encoded(key: bytes, digests: np.ndarray) -> np.ndarray:
    """The pseudorandom code C: AES of the digest under four keys, cut to the code's width."""
    blocks = [encrypted(blake2s(bytes([part]), key=key, digest_size=16).digest(), digests) for part in range(4)]
    return np.concatenate([*blocks[:3], blocks[3][:, :1]], axis=1)


def _tags(offered: Items, table_key: bytes, rows: np.ndarray, masked_codewords: np.ndarray) -> np.ndarray:
    """[hash, item, 2], in the items' secret order.

    The paper appends the hash's index to an item, lest two functions give it one bin and so two equal tags.
    Here the functions share no bin, so the bin's number in H does that.
    """
    tags = np.stack(
        [
            numbered_digests(bins, rows.take(bins, axis=0) ^ masked_codewords)
            for bins in cuckoo.candidates(table_key, offered.digests, len(rows))
        ]
    )
    tags[:, :, 1] ^= offered.values.astype(WORD) << 32
    return tags
