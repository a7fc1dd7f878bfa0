"""The shape of one layer's attention, and of its paged cache. Imports no JAX."""

from __future__ import annotations

from dataclasses import dataclass

PAGE_SIZE = 64  # tokens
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

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rotary_dim: int  # leading values of each head that RoPE turns
    interleaved_rope: bool  # RoPE turns neighbours; otherwise the two halves of `rotary`
    sliding_window: int = 0  # tokens that a query sees, itself included; 0 for all
    latent_dim: int = 0  # if set, a value is this many trailing values of its key, stored once
    normed_values: bool = False  # values are RMS-normed too, without weights, if the heads are

    @property
    def queries_per_kv(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def v_head_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def planes(self) -> int:
        """Arrays cached for each key head: keys, then values."""
        return 1 if self.latent_dim else 2

    @property
    def partners(self) -> list[int]:
        """The index that RoPE mixes into each value of a head."""
        half = self.rotary_dim // 2
        turned = [
            i ^ 1 if self.interleaved_rope else (i + half) % (2 * half) for i in range(2 * half)
        ]
        return turned + list(range(self.rotary_dim, self.head_dim))

    def page_shapes(self, kind: CacheType) -> dict[str, tuple[tuple[int, ...], str]]:
        """Shape and dtype of one page. In q4_0, a byte holds values i and i + 16 of a block."""
        lead = (self.num_kv_heads, self.planes)
        data = (*lead, PAGE_SIZE, self.head_dim // (2 if kind.bits == 4 else 1))
        shapes: dict[str, tuple[tuple[int, ...], str]] = {"data": (data, kind.dtype)}
        if kind.quantized:
            shapes["scales"] = (*lead, self.head_dim // CACHE_BLOCK, PAGE_SIZE), "float16"
        return shapes

    def page_bytes(self, kind: CacheType) -> int:
        bits = kind.bits * self.head_dim + (
            16 * self.head_dim // CACHE_BLOCK if kind.quantized else 0
        )
        return self.num_kv_heads * self.planes * PAGE_SIZE * bits // 8


@dataclass(frozen=True)
class DeltaHeads:
    """A gated delta net. Value head v uses key head v % keys, and keeps a [size, size] state."""

    num_k_heads: int
    num_v_heads: int
    head_dim: int

    @property
    def conv_dim(self) -> int:
        """A token's input is queries, keys, then values."""
        return (2 * self.num_k_heads + self.num_v_heads) * self.head_dim
