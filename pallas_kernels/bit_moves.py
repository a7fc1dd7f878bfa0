"""Applies one fixed rearrangement of bits to many records, with vector instructions."""

from __future__ import annotations

from functools import cache

import numpy as np

from pallas_kernels.formats import Format
from pallas_kernels.planes import UNUSED

_CHUNK_WORDS = 16  # the compiled loop reads and writes so many words of a record at a time
_CHUNK_BYTES = 4 * _CHUNK_WORDS


def sign_bits(fmt: Format) -> np.ndarray:
    """The bits of a block to invert, so that every field reads as unsigned."""
    fields = (fmt.codes, *fmt.group_fields)
    tops = [field.addresses[:, -1] for field in fields if field and field.signed]
    return np.concatenate(tops) if tops else np.zeros(0, int)


def extended(fmt: Format, blocks: np.ndarray) -> np.ndarray:
    """Blocks [..., bytes], each followed by its format's derived word if there is one."""
    if fmt.derived is None:
        return blocks
    out = np.empty((*blocks.shape[:-1], fmt.extended_bytes), np.uint8)
    out[..., : fmt.nbytes] = blocks
    out[..., fmt.nbytes :].view(np.uint32)[..., 0] = _deriving(fmt)(blocks)[0]
    return out


@cache
def _deriving(fmt: Format) -> BitMoves:
    assert fmt.derived is not None
    return BitMoves(fmt.derived.reshape(1, -1), np.zeros(0), fmt.nbytes)


class BitMoves:
    """`sources[word, bit]` is the bit of a record that lands there; `inverted` ones are flipped.

    A word with several sets of 32 sources gets their exclusive or.
    A record may be gathered from several rows of a matrix: `record_bytes` from each, in turn.
    """

    def __init__(
        self, sources: np.ndarray, inverted: np.ndarray, record_bytes: int, rows: int = 1
    ) -> None:
        self.words, self._record_bytes, self._rows = len(sources), record_bytes, rows
        self._row_chunks = np.arange(0, record_bytes, _CHUNK_BYTES)
        sources = np.pad(sources, ((0, -self.words % _CHUNK_WORDS), (0, 0)), constant_values=UNUSED)
        used = sources != UNUSED
        bits = np.arange(sources.shape[1]) % 32
        row, bit_in_row = np.divmod(np.where(used, sources, 0), 8 * record_bytes)
        origins = row * len(self._row_chunks) * _CHUNK_WORDS + bit_in_row // 32
        rotations = (bits - bit_in_row) % 32
        # The bits of a word that share an origin and a rotation make one move. Unused bits join
        # their word's first move, with no bit in its mask, so that every word has a move.
        keys = origins * 32 + rotations
        keys = np.where(used, keys, keys[np.arange(len(keys)), used.argmax(1)][:, None])
        distinct, move_of_bit = np.unique(
            np.arange(len(keys))[:, None] << 32 | keys, return_inverse=True
        )
        masks = np.zeros(len(distinct), np.int64)
        np.bitwise_xor.at(masks, move_of_bit.reshape(keys.shape), used << bits)
        word_of_move, keys = np.divmod(distinct, 1 << 32)
        self._moves = np.stack([keys // 32, keys % 32, masks], 1).astype(np.uint32)
        bounds = np.searchsorted(word_of_move, np.arange(len(sources) + 1))
        flipped = np.bitwise_xor.reduce(np.isin(sources, inverted) << bits, axis=1)
        self._outputs = np.stack([bounds[:-1], bounds[1:], flipped], 1).astype(np.uint32)

    def __call__(self, records: np.ndarray) -> np.ndarray:
        """uint8 [..., record_bytes] to uint32 [words, ...], for records of one row."""
        out = np.empty((*records.shape[:-1], self.words), np.uint32)
        self.repack(records.reshape(1, 1, -1), out)
        return np.moveaxis(out, -1, 0)

    def repack(self, tiles: np.ndarray, out: np.ndarray) -> None:
        """uint8 [tiles, rows, records * record_bytes] into contiguous [tiles, records, words]."""
        count, rows, row_bytes = tiles.shape
        if rows != self._rows or row_bytes % self._record_bytes:
            raise ValueError(f"tiles of {tiles.shape} do not hold whole records")
        starts = np.add.outer(
            np.arange(count) * rows * row_bytes, np.arange(0, row_bytes, self._record_bytes)
        ).ravel()
        if out.nbytes != 4 * self.words * len(starts) or not out.flags.c_contiguous:
            raise ValueError(f"{len(starts)} records cannot be written to {out.shape}")
        source, out = tiles.ravel(), out.reshape(len(starts), self.words)
        chunk_starts = np.add.outer(np.arange(rows) * row_bytes, self._row_chunks).ravel()
        # Whole chunks of the last records would reach past the end, so those read a padded copy.
        inside = np.searchsorted(starts + chunk_starts[-1] + _CHUNK_BYTES, len(source), "right")
        if inside:
            self._run(source, starts[:inside], chunk_starts, out)
        if inside < len(starts):
            rest = np.concatenate([source[starts[inside] :], np.zeros(_CHUNK_BYTES, np.uint8)])
            self._run(rest, starts[inside:] - starts[inside], chunk_starts, out[inside:])

    def _run(
        self, source: np.ndarray, starts: np.ndarray, chunk_starts: np.ndarray, out: np.ndarray
    ) -> None:
        from pallas_kernels.bit_moves_llvm import move_bits  # planning need not import LLVM

        move_bits(
            source=source.ctypes.data,
            record_starts=starts.ctypes.data,
            records=len(starts),
            chunk_starts=chunk_starts.ctypes.data,
            chunks=len(chunk_starts),
            moves=self._moves.ctypes.data,
            outputs=self._outputs.ctypes.data,
            words=self.words,
            out=out.ctypes.data,
        )
