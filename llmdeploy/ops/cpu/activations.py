"""Quantizes one token's activations into the blocks that a weight type is multiplied with.

This does what ggml's quantize_row_q8_0, q8_1 and q8_K do. A matmul calls it with a task for each
token, before any product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.codegen import F32, F32_BYTES, I8, I16, I32, Function, Value, vector
from llmdeploy.ops.cpu.sizes import LINE_BYTES, activation_block_bytes
from pallas_kernels.arithmetic import ceil_div

_MAX_INT8_LEVEL = 127.0
MAX_INT16_LEVEL = 8191.0  # 14 bits, so that the sum of 32 products fits an int32
MIN_DIVISOR = 1e-30  # keeps a block of zeros from dividing by zero


def max_magnitude_bits(floats: Sequence[Value]) -> Value:
    """Each lane's largest magnitude, as int32 bits. Compared so, a NaN wins and is passed on."""
    return reduce(Value.at_least, (x.view(I32) & 0x7FFFFFFF for x in floats))


@dataclass(frozen=True)
class QuantizeActivations(jit.Unit):
    """The function (source, target, columns), which quantizes a row of float32.

    A quantized block holds its integers, their float32 scale, and a 32-bit sum for each group, like
    `bsums` in ggml. If the weights have minimums, that is the sum of the group's integers, as a
    float. Otherwise it is that sum times -`weight_zero`, which cancels the weights' zero point.
    For float weights, whose block is 1, the row is only copied.
    """

    block: int  # columns that share a scale: as many as in a block of the weights
    group: int  # columns in each sum
    weight_zero: int
    has_minimums: bool
    as_int16: bool = False  # int16 in place of int8, and no sums

    @property
    def _value_bytes(self) -> int:
        return 2 if self.as_int16 else 1

    @property
    def scale_offset(self) -> int:
        return self.block * self._value_bytes

    def sum_offset(self, group: int) -> int:
        return activation_block_bytes(self.block, self._value_bytes, num_sums=group)

    @property
    def block_bytes(self) -> int:
        if self.block == 1:
            return F32_BYTES
        num_sums = 0 if self.as_int16 else self.block // self.group
        return activation_block_bytes(self.block, self._value_bytes, num_sums)

    def row_bytes(self, columns: int) -> int:
        """A row takes an odd number of cache lines, so that rows spread over the cache's sets."""
        lines = ceil_div(ceil_div(columns, self.block) * self.block_bytes, LINE_BYTES)
        return (lines | 1) * LINE_BYTES

    def emit(self, module: ir.Module) -> None:
        fn = Function(module, self.symbol, arity=3)
        source, target, columns = fn.args
        if self.block == 1:
            fn.call("memcpy", target, source, columns * F32_BYTES)
        else:
            with fn.loop(columns // self.block) as i:
                self._quantize_block(
                    source + i * (F32_BYTES * self.block), target + i * self.block_bytes
                )
        fn.finish()

    def _quantize_block(self, source: Value, target: Value) -> None:
        fn = source.fn
        lanes = self.isa.lanes
        floats = [
            fn.load(source + F32_BYTES * column, vector(F32, lanes))
            for column in range(0, self.block, lanes)
        ]
        max_magnitude = max_magnitude_bits(floats).reduce_lanes(Value.at_least).view(F32)
        max_level = MAX_INT16_LEVEL if self.as_int16 else _MAX_INT8_LEVEL
        fn.store(target + self.scale_offset, max_magnitude / max_level)
        inverse_scale = max_level / max_magnitude.at_least(MIN_DIVISOR)
        levels = [(x * inverse_scale).to(I32) for x in floats]
        for i, values in enumerate(levels):
            fn.store(
                target + self._value_bytes * i * lanes, values.to(I16 if self.as_int16 else I8)
            )
        if self.weight_zero or self.has_minimums:
            vectors_per_group = self.group // lanes
            for group in range(self.block // self.group):
                members = levels[group * vectors_per_group : (group + 1) * vectors_per_group]
                total = reduce(Value.__add__, members).sum()
                stored = total.to(F32) if self.has_minimums else total * -self.weight_zero
                fn.store(target + self.sum_offset(group), stored)
