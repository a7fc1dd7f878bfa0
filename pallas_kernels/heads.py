"""The shape of one layer's attention, and of its paged cache. Imports no JAX."""

from __future__ import annotations

from dataclasses import dataclass

PAGE = 64  # tokens
CACHE_BLOCK = 32  # values that share a scale in a quantized cache


@dataclass(frozen=True)
class CacheType:
    name: str
    dtype: str
    bits: int

    @property
    def quantized(self) -> bool:
        return self.dtype == "int8"

    @property
    def largest(self) -> float:
        """The largest magnitude that it holds. A quantized block's scale is a float16."""
        if self.quantized:
            return 65504.0 * (1 << self.bits - 1)
        return 65504.0 if self.dtype == "float16" else 2.0**127


CACHE_TYPES = {
    kind.name: kind
    for kind in (
        CacheType("f32", "float32", 32),
        CacheType("f16", "float16", 16),
        CacheType("bf16", "bfloat16", 16),
        CacheType("q8_0", "int8", 8),
        CacheType("q4_0", "int8", 4),
    )
}


@dataclass(frozen=True)
class Heads:
    """Neighbouring query heads share a key head. A token's input is queries, keys, then values."""

    queries: int
    keys: int
    size: int
    scale: float
    rotary: int  # leading values of each head that RoPE turns
    adjacent_pairs: bool  # RoPE turns neighbours; otherwise the two halves of `rotary`
    window: int = 0  # tokens that a query sees, itself included; 0 for all
    latent: int = 0  # if set, a value is this many trailing values of its key, stored once
    normed_values: bool = False  # values are RMS-normed too, without weights, if the heads are

    @property
    def group(self) -> int:
        return self.queries // self.keys

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    @property
    def planes(self) -> int:
        """Arrays cached for each key head: keys, then values."""
        return 1 if self.latent else 2

    @property
    def partners(self) -> list[int]:
        """The index that RoPE mixes into each value of a head."""
        half = self.rotary // 2
        turned = [
            i ^ 1 if self.adjacent_pairs else (i + half) % (2 * half) for i in range(2 * half)
        ]
        return turned + list(range(self.rotary, self.size))

    def page_shapes(self, kind: CacheType) -> dict[str, tuple[tuple[int, ...], str]]:
        """Shape and dtype of one page. In q4_0, a byte holds values i and i + 16 of a block."""
        lead = (self.keys, self.planes)
        data = (*lead, PAGE, self.size // (2 if kind.bits == 4 else 1))
        shapes: dict[str, tuple[tuple[int, ...], str]] = {"data": (data, kind.dtype)}
        if kind.quantized:
            shapes["scales"] = (*lead, self.size // CACHE_BLOCK, PAGE), "float16"
        return shapes

    def page_bytes(self, kind: CacheType) -> int:
        bits = kind.bits * self.size + (16 * self.size // CACHE_BLOCK if kind.quantized else 0)
        return self.keys * self.planes * PAGE * bits // 8


@dataclass(frozen=True)
class DeltaHeads:
    """A gated delta net. Value head v uses key head v % keys, and keeps a [size, size] state."""

    keys: int
    values: int
    size: int

    @property
    def channels(self) -> int:
        """A token's input is queries, keys, then values."""
        return (2 * self.keys + self.values) * self.size
