"""Reads and writes one key or value of the paged KV cache, in any of the cache's types.

`Heads.page_shapes` gives the layout. A q8_0 or q4_0 cache holds signed codes, with a float16 scale
for each block of 32 features. In q4_0, byte i of a block holds features i and i + 16.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.heads import CACHE_BLOCK, PAGE_SIZE, Heads
from pallas_kernels.mosaic.half2 import (
    BOTH_HALVES,
    FLOAT32_ROUNDING_BIAS,
    LOW_BYTES,
    MINUS_ZERO,
    integers_to_half2,
    stored_floats_to_half2,
)
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_word, as_words
from pallas_kernels.operands import KVCache

_BFLOAT16_NAN = 0x7FFF


@dataclass(frozen=True)
class CacheRow:
    """For each thread, the key or the value of one token and one KV head.

    Reads take eight features from `feature` + `offset` on. `feature` is a traced multiple of 8, and
    `offset` a constant multiple of 32, which costs no address arithmetic.
    """

    threads: Threads
    cache: KVCache  # holds refs
    heads: Heads
    plane: Word  # the flat index of (page, KV head, keys or values)
    page_offset: Word  # the token, within its page

    def cp_async(
        self, feature: Word, shared: Ref, shared_index: Word, *, offset: int, where: Any
    ) -> None:
        """Starts copying eight features of a float16 cache to word shared_index + offset / 2."""
        index = self._row_start(unit_bits=32) + (feature >> 1)
        self.threads.cp_async(
            self.cache.data, index, shared, shared_index, offset=offset // 2, where=where
        )

    def read_half2(self, feature: Word, *, offset: int) -> list[Word]:
        """Loads eight features, and converts them to four pairs."""
        kind = self.cache.cache_type
        if kind.quantized:
            return self._read_quantized(feature, offset)
        index = self._row_start(unit_bits=32) + (feature >> 1) * (kind.bits // 16)
        first_word = offset * kind.bits // 32
        words = []
        for word in range(first_word, first_word + kind.bits // 4, 4):
            words += self.threads.load(self.cache.data, index, 4, offset=word)
        return stored_floats_to_half2(self.threads, words, kind.dtype)

    def write(self, feature: Word, low: jax.Array, high: jax.Array, *, where: jax.Array) -> None:
        """Stores an even feature and the next. A warp's lanes must hold 64 neighbouring ones."""
        threads, kind, data = self.threads, self.cache.cache_type, self.cache.data
        if kind.quantized:
            self._write_quantized(feature, low, high, where)
        elif kind.dtype == "float32":
            index = self._row_start(unit_bits=32) + feature
            threads.store(data, index, as_words([low, high]), where=where)
        else:
            if kind.dtype == "float16":
                pair = threads.pack_half2(low, high)
            else:
                pair = _bfloat16_bits(low) | (_bfloat16_bits(high) << 16)
            index = self._row_start(unit_bits=32) + (feature >> 1)
            threads.store(data, index, [pair], where=where)

    def _read_quantized(self, feature: Word, offset: int) -> list[Word]:
        threads, bits = self.threads, self.cache.cache_type.bits
        row_start = self._row_start(unit_bits=32)
        word_in_row = feature >> 2 if bits == 8 else (feature >> 5) * 4 + (feature >> 2 & 3)
        words = threads.load(
            self.cache.data, row_start + word_in_row, 2, offset=offset * bits // 32
        )
        if bits == 4:  # the second half of a block lies in the high nibbles
            words = [(word >> (feature >> 2 & 4)) & 0x0F0F0F0F for word in words]
        (scale,) = threads.load(
            self.cache.scales,
            self._scale_index(feature),
            offset=offset // CACHE_BLOCK * PAGE_SIZE,
            bits=16,
        )
        sign_bit = 1 << (bits - 1)
        pairs = []
        for word in words:
            for selector in (0x4140, 0x4342):  # spreads two bytes over the halves of a word
                codes = threads.byte_perm(word, 0, selector)
                # Flipping the sign bit turns a signed code into an unsigned one with a zero point.
                unsigned = codes ^ (sign_bit * BOTH_HALVES)
                levels = integers_to_half2(threads, [(unsigned, LOW_BYTES)], zero_point=sign_bit)
                pairs.append(threads.half2_fma(levels, scale * BOTH_HALVES, MINUS_ZERO))
        return pairs

    def _write_quantized(
        self, feature: Word, low: jax.Array, high: jax.Array, where: jax.Array
    ) -> None:
        """The block's value of the largest magnitude gets the most negative code, as in Q4_0."""
        threads, bits = self.threads, self.cache.cache_type.bits
        block_lanes = CACHE_BLOCK // 2
        min_code = -(1 << (bits - 1))
        max_code = -min_code - 1
        block_min = threads.reduce_lanes(jnp.minimum(low, high), jnp.minimum, block_lanes)
        block_max = threads.reduce_lanes(jnp.maximum(low, high), jnp.maximum, block_lanes)
        extreme = jnp.where(block_max > -block_min, block_max, block_min)
        scale = (extreme / min_code).astype(jnp.float16).astype(jnp.float32)
        writes_scale = where & ((feature & (CACHE_BLOCK - 1)) == 0)
        threads.store(
            self.cache.scales,
            self._scale_index(feature),
            [threads.pack_half2(scale, scale)],
            where=writes_scale,
            bits=16,
        )
        divisor = jnp.where(scale == 0, 1, scale)

        def quantize(value: jax.Array) -> Word:
            clamped = jnp.minimum(jnp.maximum(value / divisor, min_code), max_code)
            return as_word(clamped + FLOAT32_ROUNDING_BIAS) & ((1 << bits) - 1)

        codes = quantize(low) | (quantize(high) << 8)
        index_in_row = feature >> 1  # in half-words
        if bits == 4:
            # The lanes of a block's first 16 features also store the nibbles of the other 16.
            codes |= threads.shuffle_xor(codes, 8) << 4
            index_in_row = (feature >> 5) * 8 + (index_in_row & 7)
            where &= (feature & 16) == 0
        index = self._row_start(unit_bits=16) + index_in_row
        threads.store(self.cache.data, index, [codes], where=where, bits=16)

    def _row_start(self, *, unit_bits: int) -> Word:
        row_length = self.heads.head_dim * self.cache.cache_type.bits // unit_bits
        return (self.plane * PAGE_SIZE + self.page_offset) * row_length

    def _scale_index(self, feature: Word) -> Word:
        block = self.plane * (self.heads.head_dim // CACHE_BLOCK) + (feature >> 5)
        return block * PAGE_SIZE + self.page_offset


def _bfloat16_bits(value: jax.Array) -> Word:
    """Rounds to nearest even. NaN is handled apart, since rounding it up would give zero."""
    bits = as_word(value)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16) & 0xFFFF
    is_not_nan = value == value
    return jnp.where(is_not_nan, rounded, _BFLOAT16_NAN)
