"""Reads repacked weights into vectors: their scales as floats, and their levels as bytes.

A record is one block of columns for the 32 rows of a tile; `pallas_kernels/lanes.py` describes it.
`pallas_kernels/formats.py` explains codes, levels, groups and grids.
"""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from llmdeploy.ops.cpu.codegen import F16, F32, I16, I32, I32_BYTES, Operand, Value, Vectors, vector
from llmdeploy.ops.cpu.floats import load_floats
from llmdeploy.ops.cpu.isa import InstructionSet
from llmdeploy.ops.cpu.sizes import LINE_BYTES
from pallas_kernels.formats import Format, Grid, minifloat_bits
from pallas_kernels.lanes import WORD_BYTES, Section, lanes

PREFETCH_BYTES = 4096  # how far ahead of the weights in use the kernels prefetch
# The indices of the two in `Format.numbers` and `Format.group_fields`.
SCALE = 0
MINIMUM = 1

_TABLE_ENTRIES = 16  # of a byte shuffle
_GRID_LEVELS = 8  # a grid's levels take half of that table, and their negatives the rest
_TOP_BIT_OF_EACH_BYTE = -0x7F7F7F80  # 0x80808080 as an int32
_LOW_3_BITS_OF_EACH_BYTE = 0x07070707


@dataclass(frozen=True)
class ByteLevels:
    """How a format's levels are given to the int8 dot product: as level + zero, in a byte."""

    zero: int
    max_magnitude: int  # of those bytes
    signed: bool  # the levels span too much for the instruction set's unsigned bytes
    table: list[int] | None  # the byte for each 4-bit code, if the code is not that byte itself

    @classmethod
    def for_format(cls, fmt: Format, isa: InstructionSet) -> ByteLevels:
        table = _grid_tables(fmt.grid).levels if fmt.grid else fmt.table
        if table:
            levels = list(table)
        elif fmt.codes:
            levels = [code - fmt.codes.zero for code in range(1 << fmt.codes.bits)]
        else:
            levels = [0]
        low = min(levels)
        high = max(levels)
        signed = high - low > isa.max_unsigned_weight
        if signed:  # the levels are shifted only as far as an int8 requires
            zero = min(max(0, -128 - low), 127 - high)
            max_magnitude = 128
        else:
            zero = -low
            max_magnitude = high + zero
        byte_table = None
        if table:
            byte_table = [level + zero for level in table] + [0] * (_TABLE_ENTRIES - len(table))
        return cls(zero=zero, max_magnitude=max_magnitude, signed=signed, table=byte_table)


@dataclass(frozen=True)
class _GridTables:
    """A grid, rewritten so that one 32-bit gather and a byte shuffle unpack an entry."""

    levels: tuple[int, ...]  # 16 of them; setting bit 3 of an index negates the level
    # A word for each entry, of indices into `levels`. The low nibbles are for its first four
    # weights, and the high nibbles for the next four.
    entries: list[int]


@cache
def _grid_tables(grid: Grid) -> _GridTables:
    levels, indices = np.unique(grid.entries, return_inverse=True)
    quads = indices.reshape(len(grid.entries), -1, 4) << (8 * np.arange(4))
    words = (quads.sum(2) << (4 * np.arange(quads.shape[1]))).sum(1)
    padded = np.pad(levels, (0, _GRID_LEVELS - len(levels)))
    return _GridTables(levels=tuple(np.append(padded, -padded).tolist()), entries=words.tolist())


@dataclass(frozen=True)
class PackedRecord:
    """Reads as many rows of a record as a vector has lanes, from `first_row` on."""

    isa: InstructionSet
    format: Format
    start: Value  # the record's address, moved on by `span`
    first_row: Value
    prefetch_bytes: Operand = PREFETCH_BYTES
    _high_bits: Vectors | None = None  # the bundles of the whole record's section "highs"
    _first_high_bundle: Operand = 0  # of this span
    # What has been emitted already, so that it is emitted once.
    _loaded_words: dict[int, Value] = field(default_factory=dict)
    _gathered_entries: dict[int, Value] = field(default_factory=dict)

    def with_high_bits(self) -> PackedRecord:
        """Unpacks the grid indices' high bits to the stack, for a loop over the spans to index."""
        packing = lanes(self.format).packing("highs")
        if not packing.bits:
            return self
        bundles = [self._bundle("highs", i) for i in range(packing.bundles)]
        return replace(self, _high_bits=Vectors.on_stack(bundles))

    def span(self, index: Operand) -> PackedRecord:
        """A reader for the quads of one span of 32 columns."""
        layout = lanes(self.format)
        return replace(
            self,
            start=self.start + index * layout.span_bytes,
            _first_high_bundle=index * (layout.packing("highs").bundles // layout.spans),
            _loaded_words={},
            _gathered_entries={},
        )

    def prefetch(self, span: Operand) -> None:
        """Prefetches a span's share of a later record. Memory serves an even stream best."""
        layout = lanes(self.format)
        share = layout.record_bytes // max(1, layout.spans)
        for line in range(0, share, LINE_BYTES):
            self.start.fn.prefetch(self.start + self.prefetch_bytes + span * share + line)

    def block_number(self, which: int) -> Value:
        """The block's SCALE or MINIMUM. The scale of a float type is the weight itself."""
        number = self.format.numbers[which]
        address = self._address(lanes(self.format).number_offset(number), number.nbytes)
        return load_floats(address, number.encoding, self.isa.lanes) * number.factor

    def group_factors(self, which: int) -> list[Value]:
        """Each group's effective SCALE or MINIMUM: the block's, times the group's own."""
        fmt = self.format
        number = self.block_number(which)
        if which >= len(fmt.group_fields):
            return [number] * (fmt.block // fmt.group)
        group_field = fmt.group_fields[which]
        multiples = []
        for i in range(which * group_field.count, (which + 1) * group_field.count):
            stored = _byte(self._bundle("groups", i // 4), i % 4)
            if group_field.minifloat:
                multiples.append(minifloat_bits(stored).to(I16).view(F16).to(F32) * 256.0)
            else:
                multiples.append((stored * group_field.step - group_field.zero).to(F32))
        return [number * multiple for multiple in multiples]

    def group_factor_array(self, which: int) -> Vectors:
        return Vectors.on_stack(self.group_factors(which))

    def quad(self, index: int, levels: ByteLevels) -> Value:
        """The bytes of four neighbouring weights of this span, in each row's lane."""
        codes = self._grid_codes(index) if self.format.grid else self._bundle("codes", index)
        if levels.table:
            return self.isa.look_up_bytes(levels.table, codes)
        return codes ^ _TOP_BIT_OF_EACH_BYTE if levels.signed else codes

    def _grid_codes(self, quad: int) -> Value:
        """A quad's indices into `_GridTables.levels`."""
        fmt = self.format
        assert fmt.grid and fmt.codes
        entry, nibble = divmod(quad, fmt.grid_entry_size // 4)
        if entry not in self._gathered_entries:
            bundle, slot = divmod(entry, 4)
            index = _byte(self._bundle("lows", bundle), slot)
            if self._high_bits:
                index |= _byte(self._high_bits[self._first_high_bundle + bundle], slot) << 8
            table = index.fn.constant_table(fmt.name, _grid_tables(fmt.grid).entries)
            self._gathered_entries[entry] = self.isa.gather(table, index)
        codes = (self._gathered_entries[entry] >> (4 * nibble)) & _LOW_3_BITS_OF_EACH_BYTE
        if fmt.codes.bits:  # the format's codes are the signs
            codes |= self._bundle("codes", quad) << 3
        return codes

    def _bundle(self, section: Section, index: int) -> Value:
        """Four neighbouring values of a section, one in each byte of a row's lane."""
        layout = lanes(self.format)
        offset = layout.section_offset(section)
        return layout.packing(section).unpack(
            lambda word: self._load_word(offset + WORD_BYTES * word), index
        )

    def _load_word(self, offset: int) -> Value:
        if offset not in self._loaded_words:
            address = self._address(offset, I32_BYTES)
            self._loaded_words[offset] = address.fn.load(address, vector(I32, self.isa.lanes))
        return self._loaded_words[offset]

    def _address(self, offset: int, bytes_per_row: int) -> Value:
        return self.start + self.first_row * bytes_per_row + offset


def _byte(words: Value, index: int) -> Value:
    return (words >> (8 * index)) & 0xFF
