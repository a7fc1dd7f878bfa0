"""What every version of the matmul and attention kernels is given."""

from __future__ import annotations

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.heads import CacheType
from pallas_kernels.matrix import Matrix


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: jax.Array | None = None  # float32 [rows] or [experts, rows]
    scale: jax.Array | None = None  # float32 [1] or [experts]; applied before the bias


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RMSNorm:
    """RMS normalization."""

    weight: jax.Array
    epsilon: float = field(metadata={"static": True})

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.epsilon) * self.weight


HeadNorms = tuple[RMSNorm, RMSNorm]  # of each query head, and of each key head


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """One layer's pages, shaped as `Heads.page_shapes` says."""

    kind: CacheType = field(metadata={"static": True})
    data: jax.Array
    scales: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionMetadata:
    """Where the tokens of a step stand. They are cut into tiles, each within one sequence."""

    live: jax.Array  # int32 [2]: how many tokens, and how many tiles, are not padding
    tiles: jax.Array  # int32 [tiles, 4]: first token, count, first position, sequence
    pages: jax.Array  # int32 [sequences, pages]
    slots: jax.Array  # int32 [tokens]: page * PAGE + offset, where each token is cached
    cos: jax.Array  # float32 [tokens, head size]; RoPE is x * cos + x[partners] * sin
    sin: jax.Array
    tile_tokens: int = field(metadata={"static": True})
    horizons: jax.Array | None = None  # int32 [sequences]: any token sees this far ahead
    starts: jax.Array | None = None  # int32 [sequences]: the position of each one's first token


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SequenceTable:
    """Where the tokens of a step stand, for layers that keep a state and no cache."""

    live: jax.Array  # int32 [2]: how many tokens, and how many sequences, are not padding
    table: jax.Array  # int32 [sequences, 4]: first token, count, first position, slot
    owner: jax.Array  # int32 [tokens]: each token's sequence
    kept: jax.Array | None = None  # int32 [sequences]: later tokens do not change the state


def most_tiles(runs: int, size: int, total: int) -> int:
    """That so many runs can fill, if they hold `total` items in all."""
    runs = min(runs, total)
    return runs + (total - runs) // size


def cut_into_tiles(counts: jax.Array, size: int, total: int) -> tuple[jax.Array, ...]:
    """Cuts runs of `counts` items, at most `total` in all, into tiles of up to `size`.

    Returns each tile's run, its offset within that run and its count. Empty tiles come last.
    """
    index = jnp.arange(most_tiles(len(counts), size, total))
    each = -(-counts // size)
    ends = running_total(each)
    run = jnp.minimum((index[:, None] >= ends).sum(1), len(counts) - 1)
    offset = (index - (ends - each)[run]) * size
    return run, offset, jnp.clip(counts[run] - offset, 0, size)


def running_total(values: jax.Array) -> jax.Array:
    """A cumulative sum over the last axis, for short axes: it fuses, which `cumsum` does not."""
    index = jnp.arange(values.shape[-1])
    return jnp.where(index[:, None] >= index, values[..., None, :], 0).sum(-1)


def group_by_expert(
    routes: jax.Array, experts: int, live: jax.Array, size: int
) -> tuple[jax.Array, ...]:
    """Sorts the (token, choice) pairs of the first `live` tokens into tiles of one expert each.

    A route of `experts` or more joins none. Returns each tile's expert, its count, and its pairs
    [tiles, size], padded with `routes.size`.
    """
    chosen = jnp.where(jnp.arange(len(routes))[:, None] < live, routes, experts).reshape(-1)
    counts = (chosen == jnp.arange(experts)[:, None]).sum(1)
    expert, offset, count = cut_into_tiles(counts, size, routes.size)
    places = ((running_total(counts) - counts)[expert] + offset)[:, None] + jnp.arange(size)
    pairs = jnp.argsort(chosen).at[places].get(mode="clip")
    return expert, count, jnp.where(jnp.arange(size) < count[:, None], pairs, routes.size)
