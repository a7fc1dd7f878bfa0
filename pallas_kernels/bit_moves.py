"""Applies one fixed rearrangement of bits to many records, in a few whole-array operations."""

from __future__ import annotations

from collections import defaultdict
from functools import cache

import numpy as np

from pallas_kernels.formats import Format
from pallas_kernels.planes import UNUSED


def sign_bits(fmt: Format) -> np.ndarray:
    """The bits of a block to invert, so that every field reads as unsigned."""
    fields = (fmt.codes, *fmt.group_fields)
    tops = [field.addresses[:, -1] for field in fields if field and field.signed]
    return np.concatenate(tops) if tops else np.zeros(0, int)


def extended(fmt: Format, blocks: np.ndarray) -> np.ndarray:
    """Blocks [..., bytes], each followed by its format's derived word if there is one."""
    if fmt.derived is None:
        return blocks
    word = np.bitwise_xor.reduce(_deriving(fmt)(blocks))
    return np.concatenate([blocks, word[..., None].view(np.uint8)], -1)


@cache
def _deriving(fmt: Format) -> BitMoves:
    assert fmt.derived is not None
    return BitMoves(fmt.derived, np.zeros(0), fmt.nbytes)


class BitMoves:
    """`sources[word, bit]` is the bit of a record that lands there; `inverted` ones are flipped."""

    def __init__(self, sources: np.ndarray, inverted: np.ndarray, record_bytes: int) -> None:
        self.words = len(sources)
        self._record_bytes = record_bytes
        # Records are copied behind a few pad bytes, chosen so that most words move in one piece.
        options = {pad: _moves(sources, pad) for pad in range(4)}
        self._pad = min(options, key=lambda pad: sum(map(len, options[pad])))
        moves = options[self._pad]
        # Round r makes the r-th move of every word that has one.
        self._rounds = []
        for r in range(max(map(len, moves))):
            targets = [word for word in range(self.words) if r < len(moves[word])]
            origin, left, right, mask = np.array([moves[word][r] for word in targets], np.uint32).T
            rows = slice(None) if len(targets) == self.words else np.array(targets)
            self._rounds.append((rows, origin, left[:, None], right[:, None], mask[:, None]))
        flips = np.isin(sources, inverted) << np.arange(32)
        self._flips = flips.sum(1).astype(np.uint32)[:, None]

    def __call__(self, records: np.ndarray) -> np.ndarray:
        """uint8 [..., record_bytes] to uint32 [words, ...]."""
        lead, end = records.shape[:-1], self._pad + self._record_bytes
        padded = np.empty((*lead, -(-end // 4) * 4), np.uint8)
        padded[..., self._pad : end] = records
        columns = np.ascontiguousarray(padded.view(np.uint32).reshape(-1, padded.shape[-1] // 4).T)
        out = np.repeat(self._flips, columns.shape[1], axis=1)
        for rows, origin, left, right, mask in self._rounds:
            moved = columns[origin]
            if left.any():
                moved <<= left
            if right.any():
                moved >>= right
            moved &= mask
            out[rows] ^= moved
        return out.reshape(self.words, *lead)


def _moves(sources: np.ndarray, pad: int) -> list[list[tuple[int, int, int, int]]]:
    """For each word, its (source word, left shift, right shift, mask) moves."""
    result = []
    for row in sources.tolist():
        masks: dict[tuple[int, int], int] = defaultdict(int)
        for bit, source in enumerate(row):
            if source != UNUSED:
                origin, origin_bit = divmod(source + 8 * pad, 32)
                masks[origin, bit - origin_bit] |= 1 << bit
        result.append([(o, max(by, 0), max(-by, 0), mask) for (o, by), mask in masks.items()])
    return result
