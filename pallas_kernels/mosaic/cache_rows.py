"""Reads and writes a key or a value of the paged cache, whatever its type."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.heads import CACHE_BLOCK, PAGE_SIZE, Heads
from pallas_kernels.mosaic.dequantize import MINUS_ZERO, ROUNDER, float_pairs, small_integers
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_word
from pallas_kernels.operands import KVCache


@dataclass(frozen=True)
class CacheRow:
    """One token's row of one plane, for each thread."""

    t: Threads
    cache: KVCache  # holding refs
    heads: Heads
    plane: Word  # counted through the whole array: (page, key head, keys or values)
    offset: Word  # within the page

    def _start(self, bits: int) -> Word:
        return (self.plane * PAGE_SIZE + self.offset) * (
            self.heads.head_dim * self.cache.kind.bits // bits
        )

    def _scale_place(self, feature: Word) -> Word:
        return (
            self.plane * (self.heads.head_dim // CACHE_BLOCK) + (feature >> 5)
        ) * PAGE_SIZE + self.offset

    def copy_async(self, feature: Word, more: int, shared: Ref, place: Word, where: Any) -> None:
        """Starts copying what `read` would give to word place + more / 2. float16 only."""
        start = self._start(32) + (feature >> 1)
        self.t.copy_async(self.cache.data, start, shared, place, offset=more // 2, where=where)

    def read(self, feature: Word, more: int) -> list[Word]:
        """The four pairs from feature + more on: multiples of 8 and of 32."""
        t, kind = self.t, self.cache.kind
        start, moved = self._start(32), more * kind.bits // 32
        if not kind.quantized:
            place = start + (feature >> 1) * (kind.bits // 16)
            offsets = range(moved, moved + kind.bits // 4, 4)
            words = [
                word for at in offsets for word in t.load(self.cache.data, place, 4, offset=at)
            ]
            return float_pairs(t, words, kind.dtype)
        within = feature >> 2 if kind.bits == 8 else (feature >> 5) * 4 + (feature >> 2 & 3)
        words = t.load(self.cache.data, start + within, 2, offset=moved)
        if kind.bits == 4:
            words = [word >> (feature >> 2 & 4) & 0x0F0F0F0F for word in words]
        zero, place = 1 << kind.bits - 1, self._scale_place(feature)
        (scale,) = t.load(self.cache.scales, place, offset=more // CACHE_BLOCK * PAGE_SIZE, bits=16)
        halves = (t.permute(word, 0, selector) for word in words for selector in (0x4140, 0x4342))
        levels = (small_integers(t, [(half ^ zero * 0x10001, 0x00FF00FF)], zero) for half in halves)
        return [t.pair_fma(level, scale * 0x10001, MINUS_ZERO) for level in levels]

    def write(self, feature: Word, low: jax.Array, high: jax.Array, where: jax.Array) -> None:
        """Stores an even feature and the next. The lanes of a warp hold 64 neighbouring ones."""
        t, kind, data = self.t, self.cache.kind, self.cache.data
        if kind.quantized:
            self._write_quantized(feature, low, high, where)
        elif kind.dtype == "float32":
            t.store(data, self._start(32) + feature, [as_word(low), as_word(high)], where=where)
        else:
            pair = (
                t.pair(low, high) if kind.dtype == "float16" else _bfloat(low) | _bfloat(high) << 16
            )
            t.store(data, self._start(32) + (feature >> 1), [pair], where=where)

    def _write_quantized(
        self, feature: Word, low: jax.Array, high: jax.Array, where: jax.Array
    ) -> None:
        t, bits = self.t, self.cache.kind.bits
        least = t.over_lanes(jnp.minimum(low, high), jnp.minimum, CACHE_BLOCK // 2)
        most = t.over_lanes(jnp.maximum(low, high), jnp.maximum, CACHE_BLOCK // 2)
        half = 1 << bits - 1
        scale = (
            (jnp.where(most > -least, most, least) / -half).astype(jnp.float16).astype(jnp.float32)
        )
        first = where & (feature & 31 == 0)
        t.store(
            self.cache.scales,
            self._scale_place(feature),
            [t.pair(scale, scale)],
            where=first,
            bits=16,
        )
        divisor = jnp.where(scale == 0, 1, scale)
        rounded = (
            jnp.minimum(jnp.maximum(x / divisor, -half), half - 1) + ROUNDER for x in (low, high)
        )
        first_code, second_code = (as_word(x) & 2 * half - 1 for x in rounded)
        codes, within = first_code | second_code << 8, feature >> 1
        if bits == 4:
            codes |= t.exchange(codes, 8) << 4
            within, where = (feature >> 5) * 8 + (within & 7), where & (feature & 16 == 0)
        t.store(self.cache.data, self._start(16) + within, [codes], where=where, bits=16)


def _bfloat(value: jax.Array) -> Word:
    bits = as_word(value)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 & 0xFFFF
    return jnp.where(value == value, rounded, 0x7FFF)  # rounding up would turn NaN into zero
