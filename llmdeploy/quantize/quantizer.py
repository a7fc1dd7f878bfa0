"""Quantizes weights to a GGUF type, with SIMD code that is generated from the type's `Format`.

It handles every format whose codes are plain integers, with no lookup table or grid. Each SIMD lane
works on a block of its own, so no work crosses lanes. `scale_search.py` chooses each block's scales
and levels, and this file packs them into the format's bits.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.codegen import F16, I16, I32, Function, Value, Vectors, vector
from llmdeploy.ops.cpu.isa import INSTRUCTION_SETS
from llmdeploy.quantize.scale_search import (
    LANES,
    VECTOR_BYTES,
    QuantizedBlock,
    ScaleSearch,
    vectors_at,
)
from llmdeploy.spec.machine import instruction_sets
from pallas_kernels.arithmetic import ceil_div, round_up
from pallas_kernels.format_limits import require_support
from pallas_kernels.formats import Format

_WORD_BYTES = 4
_WORD_BITS = 32


def quantize(values: np.ndarray, fmt: Format) -> np.ndarray:
    """Turns finite float32 [rows, columns] into GGUF's bytes, uint8 [rows, row_bytes]."""
    require_support(fmt, "quantizer")
    blocks = values.reshape(-1, fmt.block)
    num_blocks = len(blocks)
    if padding := round_up(num_blocks, LANES) - num_blocks:
        blocks = np.pad(blocks, ((0, padding), (0, 0)))
    # A batch is as many blocks as there are lanes. The generated code wants the lane axis last.
    batches = blocks.reshape(-1, LANES, fmt.block)
    weights = np.ascontiguousarray(batches.swapaxes(1, 2), np.float32)
    words = np.empty((len(batches), _words_per_block(fmt), LANES), np.uint32)
    _compile_quantizer(fmt)(weights.ctypes.data, words.ctypes.data, len(batches))
    block_bytes = np.ascontiguousarray(words.swapaxes(1, 2)).view(np.uint8).reshape(len(blocks), -1)
    return block_bytes[:num_blocks, : fmt.nbytes].reshape(len(values), -1)


def _words_per_block(fmt: Format) -> int:
    return ceil_div(fmt.nbytes, _WORD_BYTES)


@cache
def _compile_quantizer(fmt: Format) -> Callable[[int, int, int], int]:
    fastest_instruction_set = INSTRUCTION_SETS[instruction_sets()[0]]
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    return signature(jit.address(Quantizer(fastest_instruction_set, fmt)))


@dataclass(frozen=True)
class Quantizer(jit.Unit):
    """Generates a function of (source address, target address, num_batches) for one format.

    It reads float32 [num_batches, block, lane], and writes uint32 [num_batches, word, lane].
    """

    format: Format

    def emit(self, module: ir.Module) -> None:
        fmt = self.format
        function = Function(module, self.symbol, 3)
        source, target, num_batches = function.args
        with function.loop(num_batches) as batch:
            weights = vectors_at(source + batch * (fmt.block * VECTOR_BYTES))
            words = vectors_at(target + batch * (_words_per_block(fmt) * VECTOR_BYTES))
            block = ScaleSearch(function, fmt, weights).quantize_block()
            _pack_block(function, fmt, block, words)
        function.finish()


def _pack_block(function: Function, fmt: Format, block: QuantizedBlock, words: Vectors) -> None:
    """Generates the code that puts each bit of a block where the format stores it."""
    # Each word is the sum of its parts, which have no bit in common.
    word_parts: dict[int, list[Value]] = defaultdict(list)
    # A format without a minimum, or without group minimums, has no place for those, so zip drops
    # them.
    for number, value in zip(fmt.numbers, (block.scale, block.minimum), strict=False):
        float16_bits = (value * number.factor).to(F16).view(I16).to(I32, unsigned=True)
        word, byte = divmod(number.offset, _WORD_BYTES)
        word_parts[word].append(float16_bits << (8 * byte))
    assert fmt.codes
    group_fields = zip(fmt.group_fields, block.group_multipliers, strict=False)
    for field, values in [(fmt.codes, block.levels), *group_fields]:
        for index, addresses in enumerate(field.addresses.tolist()):
            code = values[index].to(I32) + (0 if field.signed else field.zero)
            for first_bit, length in _contiguous_runs(addresses):
                word, shift = divmod(addresses[first_bit], _WORD_BITS)
                mask = (1 << length) - 1
                word_parts[word].append(((code >> first_bit) & mask) << shift)
    for word in range(_words_per_block(fmt)):
        words[word] = sum(word_parts[word], function.constant(vector(I32, LANES), 0))


def _contiguous_runs(addresses: list[int]) -> Iterator[tuple[int, int]]:
    """Yields (first bit, length) for each run of a code's bits that stays together in one word."""
    start = 0
    for end in range(1, len(addresses) + 1):
        if (
            end == len(addresses)
            or addresses[end] != addresses[end - 1] + 1
            or addresses[end] % _WORD_BITS == 0
        ):
            yield start, end - start
            start = end
