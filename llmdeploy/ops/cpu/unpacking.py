"""Unpacks a tile of weights once for many tokens, if unpacking costs more than multiplying.

`sizes.is_worth_unpacking` decides that. The task that owns the tile unpacks it onto its stack. An
unpacked record holds these 32-bit words, each for all 32 rows in turn:

    quantized weights   every group's effective scale, every group's minimum, then the quads
    F16 and BF16        a scale, then pairs of weights, rounded to int16
"""

from dataclasses import dataclass, replace

from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.activations import MAX_INT16_LEVEL, MIN_DIVISOR, max_magnitude_bits
from llmdeploy.ops.cpu.codegen import F32, I32, I32_BYTES, Function, Operand, Value, Vectors, vector
from llmdeploy.ops.cpu.isa import InstructionSet
from llmdeploy.ops.cpu.records import SCALE, ByteLevels, PackedRecord
from pallas_kernels.formats import Format
from pallas_kernels.lanes import SPAN, TILE_ROWS, WORD_BYTES, lanes

_QUADS_PER_SPAN = SPAN // 4


def int16_pair_offset(pair: int) -> int:
    """Where a pair of columns lies in an unpacked record of floats, after the word of the scale."""
    return (1 + pair) * WORD_BYTES


def _num_factors(fmt: Format) -> int:
    """The number of effective scales and minimums in a block."""
    return len(fmt.numbers) * fmt.block // fmt.group


@dataclass(frozen=True)
class UnpackedRecord:
    """Reads an unpacked record of quantized weights, with the methods of `PackedRecord`."""

    isa: InstructionSet
    format: Format
    start: Value  # the address of the first word of the vector's first row, moved on by `span`

    def group_factor_array(self, which: int) -> Vectors:
        num_groups = self.format.block // self.format.group
        first = self.start + which * (num_groups * WORD_BYTES)
        return Vectors(first, vector(F32, self.isa.lanes), WORD_BYTES)

    def span(self, index: Operand) -> UnpackedRecord:
        return replace(self, start=self.start + index * (_QUADS_PER_SPAN * WORD_BYTES))

    def quad_address(self, index: int) -> Value:
        return self.start + (_num_factors(self.format) + index) * WORD_BYTES

    def quad(self, index: int, levels: ByteLevels) -> Value:
        return self.start.fn.load(self.quad_address(index), vector(I32, self.isa.lanes))


@dataclass(frozen=True)
class UnpackTile(jit.Unit):
    """The function (tile, number of blocks, target)."""

    format: Format
    int16_block: int = 0  # for a float type: the columns that share a scale as int16

    @property
    def record_bytes(self) -> int:
        """The size of an unpacked record."""
        if self.int16_block:
            return int16_pair_offset(self.int16_block // 2)
        return WORD_BYTES * (_num_factors(self.format) + self.format.block // 4)

    def emit(self, module: ir.Module) -> None:
        fn = Function(module, self.symbol, arity=3)
        tile, num_blocks, target = fn.args
        packed_bytes = lanes(self.format).record_bytes * (self.int16_block or 1)
        with fn.loop(num_blocks) as block, fn.loop(TILE_ROWS, step=self.isa.lanes) as first_row:
            source = tile + block * packed_bytes
            unpacked = target + block * self.record_bytes + I32_BYTES * first_row
            if self.int16_block:
                self._round_to_int16(source, first_row, unpacked)
            else:
                self._unpack_codes(source, first_row, unpacked)
        fn.finish()

    def _unpack_codes(self, source: Value, first_row: Value, target: Value) -> None:
        fn = source.fn
        fmt = self.format
        levels = ByteLevels.for_format(fmt, self.isa)
        packed = PackedRecord(self.isa, fmt, source, first_row).with_high_bits()
        unpacked = UnpackedRecord(self.isa, fmt, target)
        for which in range(len(fmt.numbers)):
            for group, factor in enumerate(packed.group_factors(which)):
                unpacked.group_factor_array(which)[group] = factor
        with fn.loop(lanes(fmt).spans) as span:
            packed_span = packed.span(span)
            unpacked_span = unpacked.span(span)
            packed.prefetch(span)
            for quad in range(_QUADS_PER_SPAN):
                fn.store(unpacked_span.quad_address(quad), packed_span.quad(quad, levels))

    def _round_to_int16(self, source: Value, first_row: Value, target: Value) -> None:
        fn = source.fn
        column_bytes = lanes(self.format).record_bytes  # a record of floats is one column
        records = [
            PackedRecord(self.isa, self.format, source + column * column_bytes, first_row)
            for column in range(self.int16_block)
        ]
        for record in records:
            record.prefetch(span=0)
        weights = [record.block_number(SCALE) for record in records]
        max_magnitude = max_magnitude_bits(weights).view(F32)
        fn.store(target, max_magnitude / MAX_INT16_LEVEL)
        inverse_scale = MAX_INT16_LEVEL / max_magnitude.at_least(MIN_DIVISOR)
        for pair in range(self.int16_block // 2):
            low = (weights[2 * pair] * inverse_scale).to(I32)
            high = (weights[2 * pair + 1] * inverse_scale).to(I32)
            fn.store(target + int16_pair_offset(pair), (low & 0xFFFF) | (high << 16))
