"""The shapes of one layer's attention heads and of its paged KV cache. Imports no JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

PAGE_SIZE = 64  # tokens in a page of the KV cache
CACHE_BLOCK = 32  # features that share a scale in a quantized KV cache

_FLOAT16_MAX = 65504.0
_SCALE_BITS = 16  # a quantized block's scale is a float16


@dataclass(frozen=True)
class CacheType:
    """How a KV cache stores its keys and values."""

    name: str  # as in a recipe's `quantization.kv_cache`
    dtype: str  # of `KVCache.data`
    bits: int  # for each cached feature, not counting the scales

    @property
    def quantized(self) -> bool:
        return self.dtype == "int8"

    @property
    def max_magnitude(self) -> float:
        """The largest magnitude that the cache can hold."""
        if self.quantized:
            return _FLOAT16_MAX * (1 << (self.bits - 1))  # the largest scale times the largest code
        return _FLOAT16_MAX if self.dtype == "float16" else 2.0**127


CACHE_TYPES = {
    cache_type.name: cache_type
    for cache_type in (
        CacheType("f32", "float32", 32),
        CacheType("f16", "float16", 16),
        CacheType("bf16", "bfloat16", 16),
        CacheType("q8_0", "int8", 8),
        CacheType("q4_0", "int8", 4),
    )
}


@dataclass(frozen=True)
class Heads:
    """The attention heads of one layer: multi-head, grouped-query or latent (MLA).

    Attention's input for a token is its query heads, its key heads, then its value heads, each of
    `head_dim` features. Latent attention has no value heads.
    """

    num_heads: int  # query heads; neighbouring ones share a KV head
    num_kv_heads: int
    head_dim: int  # features of a query or a key
    scale: float  # multiplies the scores before the softmax
    rotary_dim: int  # RoPE rotates this many leading features of each query and key
    # If true, RoPE pairs neighbouring features, as GPT-J does. If false, it pairs the two halves
    # of the rotated features, as GPT-NeoX does.
    interleaved_rope: bool
    sliding_window: int = 0  # tokens that a query attends to, itself included; 0 means all
    # If set, a token's value is this many trailing features of its key, and is not stored again.
    latent_dim: int = 0
    # If true, and queries and keys have norms, values are RMS-normed too, without weights.
    normed_values: bool = False
    # If true, the sliding window also limits how far ahead a query sees, as in an encoder.
    symmetric_window: bool = False

    @property
    def queries_per_kv(self) -> int:
        """The number of query heads that share a KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def v_head_dim(self) -> int:
        """The features of a value, and so of each head's output."""
        return self.latent_dim or self.head_dim

    @property
    def planes(self) -> int:
        """How many arrays a page holds for each KV head: keys and values, or only keys."""
        return 1 if self.latent_dim else 2

    @property
    def rope_partners(self) -> list[int]:
        """For each feature of a head, the feature that RoPE pairs it with, or itself if none."""
        half = self.rotary_dim // 2
        if self.interleaved_rope:
            rotated = [i ^ 1 for i in range(2 * half)]
        else:
            rotated = [*range(half, 2 * half), *range(half)]
        return rotated + list(range(self.rotary_dim, self.head_dim))

    def page_shapes(self, kind: CacheType) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of one page of each array of a `KVCache`, by the array's name.

        In q4_0, a byte holds features i and i + 16 of a block.
        """
        leading = (self.num_kv_heads, self.planes)
        row_length = self.head_dim // 2 if kind.bits == 4 else self.head_dim
        shapes: dict[str, tuple[tuple[int, ...], str]] = {
            "data": ((*leading, PAGE_SIZE, row_length), kind.dtype)
        }
        if kind.quantized:
            shapes["scales"] = ((*leading, self.head_dim // CACHE_BLOCK, PAGE_SIZE), "float16")
        return shapes

    def page_bytes(self, kind: CacheType) -> int:
        """The size of one page of one layer, with its scales."""
        row_bits = kind.bits * self.head_dim
        if kind.quantized:
            row_bits += _SCALE_BITS * self.head_dim // CACHE_BLOCK
        return self.num_kv_heads * self.planes * PAGE_SIZE * row_bits // 8


@dataclass(frozen=True)
class DeltaHeads:
    """The heads of a gated delta net, a linear attention with a state in place of a KV cache.

    Each value head has a state [head_dim, head_dim], and uses one query head and one key head.
    """

    num_k_heads: int  # key heads, and as many query heads
    num_v_heads: int
    head_dim: int  # features of a query, a key or a value
    # If true, neighbouring value heads share a key head. If false, they take the key heads in turn.
    grouped: bool = False

    @property
    def values_per_key(self) -> int:
        return self.num_v_heads // self.num_k_heads

    def key_head(self, v_head: Any, divide: Callable = lambda a, b: (a // b, a % b)) -> Any:
        """For any kind of integer: Python's, an array, or a value of a kernel."""
        if self.grouped:
            return divide(v_head, self.values_per_key)[0]
        return divide(v_head, self.num_k_heads)[1]

    @property
    def conv_dim(self) -> int:
        """The channels of the convolution: a token's queries, keys, then values."""
        return (2 * self.num_k_heads + self.num_v_heads) * self.head_dim


@dataclass(frozen=True)
class MambaHeads:
    """The heads of Mamba-2, each with a state [state_size, head_dim].

    A token's input is x for every head, then B for every group, then C for every group. B and C
    act as a key and a query, which the neighbouring heads of a group share.
    """

    num_heads: int
    num_groups: int
    head_dim: int
    state_size: int  # features of B and of C

    @property
    def inner_size(self) -> int:
        """The features of x, and of the output."""
        return self.num_heads * self.head_dim

    @property
    def group_size(self) -> int:
        """One group's features of x."""
        return self.inner_size // self.num_groups

    @property
    def b_column(self) -> int:
        return self.inner_size

    @property
    def c_column(self) -> int:
        return self.b_column + self.num_groups * self.state_size

    @property
    def conv_dim(self) -> int:
        """The channels of the convolution: a token's whole input."""
        return self.c_column + self.num_groups * self.state_size
