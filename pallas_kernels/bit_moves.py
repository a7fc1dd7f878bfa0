"""Repacks weights: applies one fixed rearrangement of bits to many records. Imports no JAX.

A layout only says which bit of the GGUF blocks lands in each bit of its words. `BitMoves` turns
that into a table of rotations and masks, which the one vector loop in `bit_moves_llvm.py` runs.
"""

from functools import cache

import numpy as np

from pallas_kernels.formats import Format
from pallas_kernels.planes import UNUSED
lazy from pallas_kernels.bit_moves_llvm import move_bits  # planning need not import LLVM

_CHUNK_WORDS = 16  # the compiled loop reads and writes so many words of a record at a time
_CHUNK_BYTES = 4 * _CHUNK_WORDS


def sign_bits(fmt: Format) -> np.ndarray:
    """The addresses of the bits in a block to invert, so that every field reads as unsigned."""
    fields = (fmt.codes, *fmt.group_fields)
    top_bits = [field.addresses[:, -1] for field in fields if field and field.signed]
    return np.concatenate(top_bits) if top_bits else np.zeros(0, int)


def with_derived_word(fmt: Format, blocks: np.ndarray) -> np.ndarray:
    """Appends the word `Format.derived` to each of blocks [..., bytes], if the format has one."""
    if fmt.derived is None:
        return blocks
    out = np.empty((*blocks.shape[:-1], fmt.extended_bytes), np.uint8)
    out[..., : fmt.nbytes] = blocks
    out[..., fmt.nbytes :].view(np.uint32)[..., 0] = _derived_word_moves(fmt)(blocks)[0]
    return out


@cache
def _derived_word_moves(fmt: Format) -> BitMoves:
    assert fmt.derived is not None
    return BitMoves(fmt.derived.reshape(1, -1), inverted=np.zeros(0), record_bytes=fmt.nbytes)


class BitMoves:
    """A rearrangement of the bits of an input record into 32-bit output words.

    An input record is `record_bytes` from each of `rows` rows of a matrix, in turn.
    `sources[word, bit]` is the address in that record of the bit that lands there, or UNUSED.
    A word with several sets of 32 sources gets their XOR. Bits whose addresses are in `inverted`
    are flipped on the way.
    """

    def __init__(
        self, sources: np.ndarray, inverted: np.ndarray, record_bytes: int, rows: int = 1
    ) -> None:
        self.words = len(sources)
        self._record_bytes = record_bytes
        self._rows = rows
        self._chunk_offsets = np.arange(0, record_bytes, _CHUNK_BYTES)  # within a row's part
        sources = np.pad(sources, ((0, -self.words % _CHUNK_WORDS), (0, 0)), constant_values=UNUSED)
        is_used = sources != UNUSED
        target_bits = np.arange(sources.shape[1]) % 32
        row, bit_in_row = np.divmod(np.where(is_used, sources, 0), 8 * record_bytes)
        input_words = row * len(self._chunk_offsets) * _CHUNK_WORDS + bit_in_row // 32
        rotations = (target_bits - bit_in_row) % 32

        # The bits of an output word that share an input word and a rotation make one move. Unused
        # bits join their word's first move without entering its mask, so every word has a move.
        keys = input_words * 32 + rotations
        output_words = np.arange(len(keys))
        keys = np.where(is_used, keys, keys[output_words, is_used.argmax(1)][:, None])
        moves, move_of_bit = np.unique((output_words[:, None] << 32) | keys, return_inverse=True)
        masks = np.zeros(len(moves), np.int64)
        np.bitwise_xor.at(masks, move_of_bit.reshape(keys.shape), is_used << target_bits)
        word_of_move, key_of_move = np.divmod(moves, 1 << 32)
        self._moves = np.stack([key_of_move // 32, key_of_move % 32, masks], 1).astype(np.uint32)

        first_moves = np.searchsorted(word_of_move, np.arange(len(sources) + 1))
        flipped = np.bitwise_xor.reduce(np.isin(sources, inverted) << target_bits, axis=1)
        self._outputs = np.stack([first_moves[:-1], first_moves[1:], flipped], 1).astype(np.uint32)

    def __call__(self, records: np.ndarray) -> np.ndarray:
        """Turns records of one row, uint8 [..., record_bytes], into uint32 [words, ...]."""
        out = np.empty((*records.shape[:-1], self.words), np.uint32)
        self.repack(records.reshape(1, 1, -1), out)
        return np.moveaxis(out, -1, 0)

    def repack(self, tiles: np.ndarray, out: np.ndarray) -> None:
        """Turns uint8 [tiles, rows, records * record_bytes] into `out` [tiles, records, words]."""
        num_tiles, rows, row_bytes = tiles.shape
        if rows != self._rows or row_bytes % self._record_bytes:
            raise ValueError(f"tiles of {tiles.shape} do not hold whole records")
        tile_starts = np.arange(num_tiles) * rows * row_bytes
        starts = np.add.outer(tile_starts, np.arange(0, row_bytes, self._record_bytes)).ravel()
        if out.nbytes != 4 * self.words * len(starts) or not out.flags.c_contiguous:
            raise ValueError(f"{len(starts)} records cannot be written to {out.shape}")
        source = tiles.ravel()
        out = out.reshape(len(starts), self.words)
        chunk_starts = np.add.outer(np.arange(rows) * row_bytes, self._chunk_offsets).ravel()

        # Whole chunks of the last records would reach past the end, so those read a padded copy.
        read_ends = starts + chunk_starts[-1] + _CHUNK_BYTES
        num_safe = np.searchsorted(read_ends, len(source), "right")
        if num_safe:
            self._run(source, starts[:num_safe], chunk_starts, out)
        if num_safe < len(starts):
            tail_start = starts[num_safe]
            tail = np.concatenate([source[tail_start:], np.zeros(_CHUNK_BYTES, np.uint8)])
            self._run(tail, starts[num_safe:] - tail_start, chunk_starts, out[num_safe:])

    def _run(
        self, source: np.ndarray, starts: np.ndarray, chunk_starts: np.ndarray, out: np.ndarray
    ) -> None:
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
