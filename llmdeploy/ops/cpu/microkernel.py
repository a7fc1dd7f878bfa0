"""The matmul's microkernel: a few tokens times one tile, which is 32 rows of weights.

It is the counterpart of ggml's vec_dot, and runs on one thread. Each lane of a vector sums one row
of the weights, so nothing is summed across lanes. Within a group the sum is of integers. The
group's scale and minimum, and the activations' scale, are applied to that in float32.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.activations import QuantizeActivations
from llmdeploy.ops.cpu.codegen import (
    F32,
    F32_BYTES,
    I32,
    I32_BYTES,
    I64_BYTES,
    Function,
    Operand,
    Value,
    Variable,
    Vectors,
    vector,
)
from llmdeploy.ops.cpu.isa.portable import TokenAndVector
from llmdeploy.ops.cpu.records import MINIMUM, SCALE, ByteLevels, PackedRecord
from llmdeploy.ops.cpu.unpacking import UnpackedRecord, UnpackTile, int16_pair_offset
from pallas_kernels.format_limits import require_support
from pallas_kernels.formats import Format
from pallas_kernels.lanes import SPAN, TILE_ROWS, lanes

Accumulators = dict[TokenAndVector, Variable]
Records = Sequence[PackedRecord | UnpackedRecord]  # a reader for each vector of rows
_MIN_VECTORS = 2  # of rows, in one pass


@dataclass(frozen=True)
class Microkernel(jit.Unit):
    """The function (tile, number of blocks, token addresses, number of tokens, out, prefetch).

    It writes float32 out[tokens, 32]. The token addresses point to rows that `self.quantizer` made,
    and all `self.max_tokens` of them must be valid. Weights are prefetched `prefetch` bytes ahead.
    """

    format: Format
    unpacked: bool = False  # it is given what `self.unpacker` made of the tile
    int16_block: int = 0  # as in `UnpackTile`

    def __post_init__(self) -> None:
        require_support(self.format, "cpu")

    @property
    def max_tokens(self) -> int:
        return self.isa.accumulators // _MIN_VECTORS

    @property
    def block(self) -> int:
        """The columns in a record of the tile that it is given."""
        return self.int16_block or self.format.block

    @property
    def record_bytes(self) -> int:
        return self.unpacker.record_bytes if self.unpacked else lanes(self.format).record_bytes

    @property
    def unpacker(self) -> UnpackTile:
        return UnpackTile(self.isa, self.format, self.int16_block)

    @cached_property
    def quantizer(self) -> QuantizeActivations:
        """The form of activations that it multiplies with: ggml's `vec_dot_type`."""
        if self.int16_block:
            return QuantizeActivations(
                self.isa,
                block=self.int16_block,
                group=self.int16_block,
                weight_zero=0,
                has_minimums=False,
                as_int16=True,
            )
        return QuantizeActivations(
            self.isa,
            block=self.format.block,
            group=self._dot_columns,
            weight_zero=self._levels.zero,
            has_minimums=self.format.minimum is not None,
        )

    @property
    def _dot_columns(self) -> int:
        """The columns in one integer dot product: a group, or one span of a longer group."""
        return min(self.format.group, SPAN)

    @cached_property
    def _levels(self) -> ByteLevels:
        return ByteLevels.for_format(self.format, self.isa)

    def emit(self, module: ir.Module) -> None:
        """Emits a version for each of a few numbers of tokens. The smallest that fits runs."""
        fn = Function(module, self.symbol, arity=6)
        _, _, _, num_tokens, _, _ = fn.args
        tile_vectors = TILE_ROWS // self.isa.lanes
        for tokens in sorted({1, 2, min(4, self.max_tokens), self.max_tokens}):
            with fn.when(num_tokens <= tokens):
                vectors = max(_MIN_VECTORS, min(tile_vectors, self.isa.accumulators // tokens))
                with fn.loop(tile_vectors, step=vectors) as first_vector:
                    self._emit_pass(fn, tokens, vectors, first_row=first_vector * self.isa.lanes)
                fn.finish()
        fn.finish()

    def _emit_pass(self, fn: Function, tokens: int, vectors: int, first_row: Value) -> None:
        """One pass over all the columns, for as many rows as the accumulators hold."""
        tile, num_blocks, token_addresses, _, out, prefetch_bytes = fn.args
        isa = self.isa
        token_rows = [fn.load(token_addresses + I64_BYTES * token) for token in range(tokens)]
        keys = product(range(tokens), range(vectors))
        sums = {key: fn.variable(vector(F32, isa.lanes)) for key in keys}
        with fn.loop(num_blocks) as block:
            record = tile + block * self.record_bytes
            first_rows = [first_row + v * isa.lanes for v in range(vectors)]
            activations = [row + block * self.quantizer.block_bytes for row in token_rows]
            if self.unpacked:
                starts = [record + I32_BYTES * row for row in first_rows]
                if self.int16_block:
                    self._add_int16_block(fn, starts, activations, sums)
                else:
                    unpacked = [UnpackedRecord(isa, self.format, start) for start in starts]
                    self._add_int8_block(fn, unpacked, activations, sums)
            else:
                packed = [
                    PackedRecord(isa, self.format, record, row, prefetch_bytes)
                    for row in first_rows
                ]
                if self.format.codes:
                    packed = [reader.with_high_bits() for reader in packed]
                    self._add_int8_block(fn, packed, activations, sums)
                else:
                    self._add_float_column(fn, packed, activations, sums)
        for (token, v), total in sums.items():
            index = first_row + (token * TILE_ROWS + v * isa.lanes)
            fn.store(out + F32_BYTES * index, total.get())

    def _add_int8_block(
        self, fn: Function, records: Records, activations: list[Value], sums: Accumulators
    ) -> None:
        num_spans = lanes(self.format).spans
        # The groups' factors are unpacked to memory first, so that the spans can be a loop.
        factors = [
            [record.group_factor_array(which) for which in range(len(self.format.numbers))]
            for record in records
        ]
        block_sums = {key: fn.variable(vector(F32, self.isa.lanes)) for key in sums}
        with fn.loop(num_spans) if num_spans > 1 else nullcontext(0) as span:
            self._add_span(fn, span, records, factors, activations, block_sums)
        for (token, v), total in sums.items():
            total.add(block_sums[token, v].get() * self._activation_scale(activations[token]))

    def _add_span(
        self,
        fn: Function,
        span: Operand,
        records: Records,
        factors: list[list[Vectors]],
        activations: list[Value],
        block_sums: Accumulators,
    ) -> None:
        fmt = self.format
        levels = self._levels
        columns = self._dot_columns
        dots_per_span = SPAN // columns
        quads_per_dot = columns // 4
        spans = [record.span(span) for record in records]
        if isinstance(records[0], PackedRecord):
            records[0].prefetch(span)
        for i in range(dots_per_span):
            dot_index = span * dots_per_span + i  # within the block
            group = dot_index if columns == fmt.group else dot_index // (fmt.group // columns)
            sum_addresses = [
                x + self.quantizer.sum_offset(0) + I32_BYTES * dot_index for x in activations
            ]
            inputs = [x + dot_index * columns for x in activations]
            # The activations' sums cancel the weights' zero point. With minimums those sums are
            # floats, so the zero point joins the minimum below instead.
            if levels.zero and not fmt.minimum:
                initial_sums = [fn.load(address, I32) for address in sum_addresses]
            else:
                initial_sums = [fn.constant(I32, 0) for _ in activations]
            # A generator, so that each quad is unpacked just before its use, to spare registers.
            quads = range(i * quads_per_dot, (i + 1) * quads_per_dot)
            weights = ([reader.quad(quad, levels) for reader in spans] for quad in quads)
            dots = self.isa.int8_dots(
                weights,
                inputs,
                initial_sums,
                max_weight=levels.max_magnitude,
                signed_weights=levels.signed,
            )
            for (token, v), dot in dots.items():
                block_sum = block_sums[token, v]
                scale = factors[v][SCALE][group]
                scaled = dot.to(F32) * scale
                if fmt.block > columns:
                    block_sum.add(scaled)
                else:  # this is the block's only dot product
                    block_sum.set(scaled)
                if fmt.minimum:
                    minimum = factors[v][MINIMUM][group]
                    if levels.zero:
                        minimum -= scale * float(levels.zero)
                    block_sum.add(minimum * fn.load(sum_addresses[token], F32))

    def _add_int16_block(
        self, fn: Function, starts: list[Value], activations: list[Value], sums: Accumulators
    ) -> None:
        """`starts` has, for each vector of rows, its address within the unpacked record."""
        words = vector(I32, self.isa.lanes)
        dots = {key: fn.constant(words, 0) for key in sums}
        for pair in range(self.int16_block // 2):
            weights = [fn.load(start + int16_pair_offset(pair), words) for start in starts]
            for token, address in enumerate(activations):
                x = fn.load(address + I32_BYTES * pair, I32).splat(self.isa.lanes)
                for v, weight_vector in enumerate(weights):
                    dots[token, v] = self.isa.int16_dot(dots[token, v], weight_vector, x)
        scales = [fn.load(start, vector(F32, self.isa.lanes)) for start in starts]
        for (token, v), total in sums.items():
            scaled = dots[token, v].to(F32) * scales[v]
            total.add(scaled * self._activation_scale(activations[token]))

    def _add_float_column(
        self,
        fn: Function,
        records: list[PackedRecord],
        activations: list[Value],
        sums: Accumulators,
    ) -> None:
        records[0].prefetch(span=0)
        weights = [record.block_number(SCALE) for record in records]
        for (token, v), total in sums.items():
            total.add(weights[v] * fn.load(activations[token], F32))

    def _activation_scale(self, block: Value) -> Value:
        return block.fn.load(block + self.quantizer.scale_offset, F32)
