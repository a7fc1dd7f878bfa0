"""The weight layout of the Mosaic GPU kernels, in the order of `mma` fragments.

As in Marlin, weights are repacked at load time so that each thread reads, with wide coalesced
loads, exactly the weights that its `mma` A fragment holds. They never pass through shared memory.

A warp is eight *quads* of four lanes. In an A fragment, lane q of quad r holds rows r and r + 8,
and of every 16 columns the pairs that start at 2q and 2q + 8.

A *tile* is 16 rows, and is stored as a run of *records*. A record covers one quantization block's
columns, but at least one *k-step* of 64 columns. It has these sections:

    header        for each quad: the blocks' scales and minimums, the group scales and minimums,
                  and the high bits of grid indices. Row r is in the low half of each word, and
                  row r + 8 in the high half.
    each k-step   for each lane, the codes of its 32 weights; then for each quad, the low bytes
                  of grid indices.

Only the types with a codebook (IQ1 to IQ3) have grid indices. A section's words are cut into
vectors of up to four, and the vectors of all lanes or quads lie side by side.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain

import numpy as np

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.bit_moves import BitMoves, sign_bits, with_derived_word
from pallas_kernels.format_limits import require_support
from pallas_kernels.formats import Format
from pallas_kernels.gpu_sizes import WARP_SIZE
from pallas_kernels.planes import UNUSED, Packing

TILE_ROWS = 16
K_STEP = 64  # columns
PAIRS_PER_K_STEP = 16  # pairs of weights in one thread: the A fragments of four `mma`s
_QUADS = 8  # in a warp
_SLOT_BITS = 16  # a word packs values in two halves, which dequantize to one half2
_NO_BITS = np.zeros((0, 0), int)


@dataclass(frozen=True)
class Vector:
    """One vector load. Lane or quad i reads `size` words at offset + i * size in the record."""

    offset: int
    size: int
    per_lane: bool  # otherwise the four lanes of a quad read the same words

    @property
    def end(self) -> int:
        return self.offset + self.size * (WARP_SIZE if self.per_lane else _QUADS)


@dataclass(frozen=True)
class Fragments:
    """The layout of one weight type."""

    format: Format
    tile_rows: int = TILE_ROWS

    @property
    def record_columns(self) -> int:
        return max(K_STEP, self.format.block)

    @property
    def blocks_per_record(self) -> int:
        return self.record_columns // self.format.block

    @property
    def k_steps_per_record(self) -> int:
        return self.record_columns // K_STEP

    @cached_property
    def codes(self) -> Packing:
        """A lane's codes in one k-step. Floats are their own codes; a float32 fills a word."""
        if self.format.codes:
            return Packing(PAIRS_PER_K_STEP, self.format.codes.bits, _SLOT_BITS)
        return Packing(PAIRS_PER_K_STEP * self.format.nbytes // 2, 16, _SLOT_BITS)

    @cached_property
    def block_scales(self) -> Packing:
        """Each block's scale, followed by its minimum if the type has one."""
        fmt = self.format
        count = self.blocks_per_record * len(fmt.numbers) if fmt.codes else 0
        return Packing(count, 8 * fmt.scale.nbytes, _SLOT_BITS)

    @cached_property
    def group_scales(self) -> Packing:
        """All the group scales, followed by all the group minimums."""
        fields = self.format.group_fields
        bits = fields[0].bits if fields else 0
        return Packing(sum(field.count for field in fields), bits, _SLOT_BITS)

    @cached_property
    def grid_high_bits(self) -> Packing:
        """The bits above the low byte of each grid index in a record."""
        num_indices, index_bits = self.format.grid.indices.shape if self.format.grid else (0, 8)
        return Packing(num_indices, index_bits - 8, _SLOT_BITS)

    @cached_property
    def grid_low_bytes(self) -> Packing:
        """The low byte of each grid index in one k-step."""
        return Packing(self.grid_high_bits.bundles // self.k_steps_per_record, 8, _SLOT_BITS)

    @cached_property
    def sections(self) -> list[list[Vector]]:
        """The vectors of a record's header, and then those of each k-step."""
        header_words = self.block_scales.words + self.group_scales.words + self.grid_high_bits.words
        header = [(header_words, False)]
        k_step = [(self.codes.words, True), (self.grid_low_bytes.words, False)]
        sections = []
        offset = 0
        for parts in [header] + [k_step] * self.k_steps_per_record:
            vectors = []
            for num_words, per_lane in parts:
                for size in _vector_sizes(num_words):
                    vectors.append(Vector(offset, size, per_lane))
                    offset = vectors[-1].end
            sections.append(vectors)
        return sections

    @property
    def record_words(self) -> int:
        return self.sections[-1][-1].end

    def tile_shape(self, columns: int) -> tuple[int, ...]:
        """[records, words]. The columns are padded to whole records."""
        return ceil_div(columns, self.record_columns), self.record_words

    def record_addresses(self, block_addresses: np.ndarray) -> np.ndarray:
        """Repeats a field's bit addresses [count, bits] for every GGUF block of a record.

        The result is [16 rows, blocks * count, bits], with the rows' blocks laid end to end.
        """
        count, bits = block_addresses.shape
        num_blocks = TILE_ROWS * self.blocks_per_record
        block_starts = 8 * self.format.extended_bytes * np.arange(num_blocks)
        addresses = block_starts[:, None, None] + block_addresses
        addresses = np.where(block_addresses == UNUSED, UNUSED, addresses)
        return addresses.reshape(TILE_ROWS, self.blocks_per_record * count, bits)

    @cached_property
    def block_scale_addresses(self) -> np.ndarray:
        """[1 or 2, bits]: the bit addresses of the scale and the minimum in a GGUF block."""
        numbers = self.format.numbers
        return np.stack([8 * number.offset + np.arange(8 * number.nbytes) for number in numbers])

    @cached_property
    def source_bits(self) -> np.ndarray:
        """[record words, 32]: for each bit of a record, the address of the GGUF bit it holds."""
        fmt = self.format
        grid_addresses = fmt.grid.indices if fmt.grid else _NO_BITS
        group_addresses = _NO_BITS
        if fmt.group_fields:
            group_addresses = np.vstack([field.addresses for field in fmt.group_fields])
        header_fields = [
            self._arrange_by_quad(self.block_scales, self.block_scale_addresses)[0],
            self._arrange_by_quad(self.group_scales, group_addresses)[0],
            self._arrange_by_quad(self.grid_high_bits, grid_addresses[:, 8:])[0],
        ]
        low_bytes = self._arrange_by_quad(
            self.grid_low_bytes, grid_addresses[:, :8], parts=self.k_steps_per_record
        )
        # Each part is [lanes or quads, words, 32], in the order of `sections`.
        parts = [np.concatenate(header_fields, axis=1)]
        for k_step_codes, k_step_low_bytes in zip(self._arrange_codes(), low_bytes, strict=True):
            parts += [k_step_codes, k_step_low_bytes]

        vectors = chain.from_iterable(self.sections)
        pieces = []
        for words in parts:
            while words.shape[1]:
                piece, words = np.split(words, [next(vectors).size], axis=1)
                pieces.append(piece.reshape(-1, 32))
        return np.vstack(pieces)

    def pack(self, raw: np.ndarray, out: np.ndarray) -> None:
        """Repacks GGUF rows, uint8 [tiles, 16, row bytes], into int32 [tiles, records, words]."""
        num_tiles, num_records = len(raw), out.shape[1]
        block_bytes = self.format.nbytes
        padding = num_records * self.blocks_per_record * block_bytes - raw.shape[-1]
        if padding:
            raw = np.pad(raw, ((0, 0), (0, 0), (0, padding)))
        blocks = raw.reshape(num_tiles, TILE_ROWS, num_records, -1, block_bytes)
        self._bit_moves.repack(
            with_derived_word(self.format, blocks).reshape(num_tiles, TILE_ROWS, -1), out
        )

    @cached_property
    def _bit_moves(self) -> BitMoves:
        inverted = self.record_addresses(sign_bits(self.format)[None].astype(int))
        row_bytes = self.blocks_per_record * self.format.extended_bytes
        return BitMoves(self.source_bits, inverted, row_bytes, TILE_ROWS)

    def _arrange_by_quad(
        self, packing: Packing, block_addresses: np.ndarray, parts: int = 1
    ) -> np.ndarray:
        """[part, quad, word, 32]: the source bits of a field that a quad's lanes share."""
        if not packing.words:
            return np.zeros((parts, _QUADS, 0, 32), int)
        addresses = self.record_addresses(block_addresses)
        # From [row half, quad, part, value, bit] to [part, quad, value, row half, bit].
        addresses = addresses.reshape(2, _QUADS, parts, packing.bundles, packing.bits)
        return packing.arrange(addresses.transpose(2, 1, 3, 0, 4))

    def _arrange_codes(self) -> np.ndarray:
        """[k-step, lane, word, 32]: the source bits of the codes."""
        fmt, k_steps, packing = self.format, self.k_steps_per_record, self.codes
        addresses = self.record_addresses(
            fmt.codes.addresses if fmt.codes else self.block_scale_addresses
        )
        # From [row half, quad, k-step, 8 columns, lane in quad, column in pair, bit]
        # to   [k-step, quad, lane in quad, 8 columns, row half, column in pair, bit].
        addresses = addresses.reshape(2, _QUADS, k_steps, 8, 4, 2, addresses.shape[-1])
        addresses = addresses.transpose(2, 1, 4, 3, 0, 5, 6)
        by_lane = addresses.reshape(k_steps, WARP_SIZE, packing.bundles, 2, packing.bits)
        return packing.arrange(by_lane)


def _vector_sizes(num_words: int) -> list[int]:
    """Cuts a run of words into the widest loads: of four words, then two, then one."""
    return [4] * (num_words // 4) + [size for size in (2, 1) if num_words & size]


@cache
def fragments(fmt: Format) -> Fragments:
    """The layout of a weight type. A type that the kernels cannot dequantize is refused."""
    require_support(fmt, "pallas")
    return Fragments(fmt)
