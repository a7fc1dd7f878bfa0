"""What every version of the kernels is given: weights, the KV cache, and the layout of a step.

A step is one forward pass over the new tokens of several sequences. Their tokens lie one sequence
after another on a single axis, which is padded to the size that the step was compiled for. The
`live` arrays say how much is not padding. Padding may hold anything, NaN included, and so may the
results for it.
"""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.heads import CacheType
from pallas_kernels.matrix import Matrix


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linear:
    """A linear layer, or one for each expert: y = (x @ matrix.T) * scale + bias."""

    matrix: Matrix  # [rows, columns] or [experts, rows, columns]; rows are the output features
    bias: jax.Array | None = None  # float32 [rows] or [experts, rows]
    scale: jax.Array | None = None  # float32 [1] or [experts]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RMSNorm:
    """RMS normalization over the last axis. It is an operand so that kernels can fuse it."""

    weight: jax.Array  # float32 [features]
    epsilon: float = field(metadata={"static": True})

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.epsilon) * self.weight


# The norms of each query head and of each key head (QK norm), with weights [head_dim].
HeadNorms = tuple[RMSNorm, RMSNorm]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """One layer's paged KV cache.

    Each array is [pages, ...], with the rest of its shape from `Heads.page_shapes`. A family of
    kernels may order the values within a page in its own way, so only the family that wrote a
    cache can read it.
    """

    cache_type: CacheType = field(metadata={"static": True})
    data: jax.Array  # the keys and values, or their quantized codes
    scales: jax.Array | None = None  # only in a quantized cache


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionMetadata:
    """Tells attention where each token of a step lies in its sequence and in the KV cache.

    The tokens are cut into query tiles. A tile holds consecutive tokens of one sequence, which
    share one pass over that sequence's keys. A position counts tokens from a sequence's start.
    """

    # int32 [2]: the number of tokens, and the number of tiles, that are not padding.
    live: jax.Array
    # int32 [tiles, 4]: the index of a tile's first token in the step, its number of tokens, the
    # position of its first token, and its sequence.
    tiles: jax.Array
    # int32 [sequences, max pages]: each sequence's pages in order, which vLLM calls a block table.
    page_table: jax.Array
    # int32 [tokens]: where each token's key and value are written, as page * PAGE_SIZE + offset.
    slot_mapping: jax.Array
    # float32 [tokens, head_dim] each. RoPE turns a head x into x * cos + x[rope_partners] * sin, so
    # `sin` carries the sign, and features that are not rotated have 1 and 0.
    cos: jax.Array
    sin: jax.Array
    # The most tokens that a tile holds, as `Ops.tile_tokens` asked.
    tile_tokens: int = field(metadata={"static": True})
    # int32 [sequences]: every token of a sequence attends up to this position, even if that lies
    # after its own. An image's tokens see each other in this way. 0 leaves attention causal.
    horizons: jax.Array | None = None
    # int32 [sequences]: the position of each sequence's first token in this step.
    starts: jax.Array | None = None
    # If true, an earlier layer has already cached this step's keys and values. `attend` is then
    # given only queries, and leaves the cache as it is.
    read_only: bool = field(default=False, metadata={"static": True})
    # int32 [tokens, top_k]: in sparse attention, the keys that each token attends to, as slots like
    # those of `slot_mapping`. A token that sees fewer than `top_k` keys lists them all in order,
    # and then repeats the last. It is for one latent head, without sinks, a window or horizons.
    selection: jax.Array | None = None


def one_token_tiles(metadata: AttentionMetadata) -> AttentionMetadata:
    """Cuts the tiles up, so that tile i is token i."""
    if metadata.tile_tokens == 1:
        return metadata
    first_token, count, position, sequence = metadata.tiles.T
    token = jnp.arange(len(metadata.slot_mapping))
    offset = token[:, None] - first_token
    is_in_tile = (offset >= 0) & (offset < count)
    columns = [jnp.where(is_in_tile, value, 0).sum(1) for value in (1, position + offset, sequence)]
    tiles = jnp.stack([token, *columns], 1)
    return replace(metadata, live=jnp.repeat(metadata.live[0], 2), tiles=tiles, tile_tokens=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SequenceTable:
    """Tells a recurrent layer, which has a state and no KV cache, which tokens form a sequence."""

    # int32 [2]: the number of tokens, and the number of sequences, that are not padding.
    live: jax.Array
    # int32 [sequences, 4]: the index of a sequence's first token in the step, its number of
    # tokens, the position of that first token, and the slot that holds its state.
    table: jax.Array
    # int32 [tokens]: each token's sequence, as a row of `table`.
    token_sequences: jax.Array
    # int32 [sequences]: how many of a sequence's tokens change its stored state; None means all.
    # The rest are draft tokens, which get an output but may yet be rejected.
    num_kept: jax.Array | None = None
    # int32 [sequences]: how many draft tokens of a sequence's previous step were rejected.
    num_rejected: jax.Array | None = None


def last_rows(x: jax.Array, sequences: SequenceTable, count: int) -> jax.Array:
    """[sequences, count, ...]. Rows from before a sequence's first token hold anything."""
    ends = sequences.table[:, 0] + sequences.table[:, 1]
    return x.at[jnp.maximum(ends[:, None] + jnp.arange(-count, 0), 0)].get(mode="clip")


def store_by_slot(state: jax.Array, sequences: SequenceTable, rows: jax.Array) -> jax.Array:
    """Writes each sequence's rows at the start of its slot's entry. Padding writes nothing."""
    _, num_tokens, _, slot = sequences.table.T
    slot = jnp.where(num_tokens > 0, slot, len(state))
    return state.at[slot, : rows.shape[1]].set(rows, mode="drop")


def max_tiles(runs: int, size: int, total: int) -> int:
    """The most tiles of `size` that `cut_into_tiles` can make of `total` items in `runs` runs."""
    runs = min(runs, total)
    return runs + (total - runs) // size


def cut_into_tiles(counts: jax.Array, size: int, total: int) -> tuple[jax.Array, ...]:
    """Cuts runs of items into tiles of up to `size` items, so that no tile spans two runs.

    A run is, for example, one sequence's tokens. `counts` is int32 [runs], and adds up to at most
    `total`. Returns three int32 [tiles]: each tile's run, its offset within that run, and its
    number of items. Empty tiles come last.
    """
    tile = jnp.arange(max_tiles(len(counts), size, total))
    tiles_per_run = ceil_div(counts, size)
    end_tiles = running_total(tiles_per_run)
    run = jnp.minimum((tile[:, None] >= end_tiles).sum(1), len(counts) - 1)
    offset = (tile - (end_tiles - tiles_per_run)[run]) * size
    return run, offset, jnp.clip(counts[run] - offset, 0, size)


def running_total(values: jax.Array) -> jax.Array:
    """A cumulative sum over the last axis, for short axes. XLA fuses it, unlike `cumsum`."""
    index = jnp.arange(values.shape[-1])
    return jnp.where(index[:, None] >= index, values[..., None, :], 0).sum(-1)


def group_by_expert(
    routes: jax.Array, experts: int, live: jax.Array, size: int
) -> tuple[jax.Array, ...]:
    """Sorts (token, chosen expert) pairs into tiles of up to `size` pairs that share an expert.

    `routes` is int32 [tokens, top_k], and a pair is an index into the flattened `routes`. Pairs
    are left out if their token is not among the first `live`, or their route is `experts` or more.
    Returns each tile's expert [tiles], its number of pairs [tiles], and those pairs [tiles, size],
    padded with `routes.size`.
    """
    is_live = jnp.arange(len(routes))[:, None] < live
    expert_of_pair = jnp.where(is_live, routes, experts).reshape(-1)
    pairs_per_expert = (expert_of_pair == jnp.arange(experts)[:, None]).sum(1)
    expert, offset, count = cut_into_tiles(pairs_per_expert, size, routes.size)
    expert_starts = running_total(pairs_per_expert) - pairs_per_expert
    sorted_indices = (expert_starts[expert] + offset)[:, None] + jnp.arange(size)
    pairs = jnp.argsort(expert_of_pair).at[sorted_indices].get(mode="clip")
    return expert, count, jnp.where(jnp.arange(size) < count[:, None], pairs, routes.size)
