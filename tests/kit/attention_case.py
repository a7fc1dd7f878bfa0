"""Feeds random sequences to an `attend` kernel in steps, and compares it with float64."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.arithmetic import ceil_div, round_up
from pallas_kernels.heads import CACHE_TYPES, PAGE_SIZE
from pallas_kernels.operands import AttentionMetadata, KVCache, RMSNorm
from tests.kit.matmul_case import worst_relative_error
from tests.kit.reference import attend, softmax

# The relative error that each cache type may cause.
TOLERANCE = {"f32": 2e-5, "f16": 3e-3, "bf16": 2e-2, "q8_0": 3e-2, "q4_0": 0.3}
_EPSILON = 1e-6


@dataclass(frozen=True)
class Step:
    """The arrays have a row for each token, padding included."""

    qkv: np.ndarray
    metadata: AttentionMetadata
    num_tokens: int
    sequences: np.ndarray
    positions: np.ndarray


class AttentionCase:
    """Random sequences, and a cache for them that starts full of `stale`.

    `counts` lists, for each step, the number of new tokens of each sequence.
    """

    def __init__(self, heads, cache_type, counts, stale):
        self.heads = heads
        self.counts = counts
        rng = np.random.default_rng(0)
        lengths = np.sum(counts, 0)
        token_shape = (heads.num_heads + heads.planes * heads.num_kv_heads, heads.head_dim)
        self.inputs = [rng.standard_normal((n, *token_shape)).astype(np.float32) for n in lengths]
        self.cos, self.sin = _random_rotations(heads, max(lengths), rng)
        max_pages = ceil_div(max(lengths), PAGE_SIZE)
        self.page_table = np.int32(rng.permutation(len(lengths) * max_pages).reshape(-1, max_pages))
        self.cache = _stale_cache(heads, CACHE_TYPES[cache_type], self.page_table.size, stale)

    def steps(self, tile_tokens, ahead=False):
        num_sequences = len(self.inputs)
        starts = np.zeros(num_sequences, int)
        for counts in self.counts:
            num_tokens = sum(counts)
            if callable(tile_tokens):  # then each step has a size of its own
                padded_tokens = round_up(num_tokens + 1, 8)
                tile_size = tile_tokens(padded_tokens)
            else:
                padded_tokens = round_up(max(map(sum, self.counts)) + 1, 8)
                tile_size = tile_tokens
            sequences, positions = _place_tokens(starts, counts, padded_tokens)
            tiles = _query_tiles(starts, counts, tile_size)
            num_padding_tiles = num_sequences + padded_tokens // tile_size - len(tiles)
            pages = self.page_table[sequences, positions // PAGE_SIZE]
            horizons = None
            if ahead:
                horizons = np.zeros(num_sequences, np.int32)
                horizons[0] = starts[0] + counts[0] - 1
            metadata = AttentionMetadata(
                live=np.int32([num_tokens, len(tiles)]),
                tiles=np.int32(tiles + [(0, 0, 0, 0)] * num_padding_tiles),
                page_table=self.page_table,
                slot_mapping=np.int32(pages * PAGE_SIZE + positions % PAGE_SIZE),
                cos=np.float32(self.cos[positions]),
                sin=np.float32(self.sin[positions]),
                tile_tokens=tile_size,
                horizons=horizons,
                starts=np.int32(starts),
            )
            places = zip(sequences, positions, strict=True)
            qkv = np.stack([self.inputs[i][position].ravel() for i, position in places])
            qkv[num_tokens:] = np.nan
            yield Step(qkv, metadata, num_tokens, sequences, positions)
            starts += counts

    def rotate_and_split(self, x):
        """A sequence's queries, keys and values, from its input [tokens, heads, head_dim]."""
        heads = self.heads
        cos, sin = self.cos[: len(x), None], self.sin[: len(x), None]
        rotated = x * cos + x[..., heads.rope_partners] * sin
        q = rotated[:, : heads.num_heads]
        k = rotated[:, heads.num_heads : heads.num_heads + heads.num_kv_heads]
        v = k[..., -heads.latent_dim :] if heads.latent_dim else x[:, -heads.num_kv_heads :]
        return q, k, v


def attention_error(
    kernel,
    tile_tokens,
    heads,
    cache_type,
    steps,
    *,
    sinks=False,
    norms=False,
    stale=0.0,
    ahead=False,
    selected=None,
):
    """Returns the worst token's relative error.

    `steps` lists, for each step, the number of new tokens of each sequence. `tile_tokens` is a
    number, or a function of a step's padded size. The cache starts full of `stale`. With `ahead`,
    the first sequence's tokens attend to all of their own step, as those of an image do. For sparse
    attention, `selected` has a row for each position, with the positions that it attends to.
    """
    case = AttentionCase(heads, cache_type, steps, stale)
    rng = np.random.default_rng(1)
    sink_logits = rng.normal(2, 1, heads.num_heads).astype(np.float32) if sinks else None
    norm_weights = rng.uniform(0.5, 1.5, (2, heads.head_dim)).astype(np.float32)
    head_norms = tuple(RMSNorm(weight, _EPSILON) for weight in norm_weights) if norms else None

    compiled = jax.jit(kernel, static_argnums=2)
    cache = case.cache
    outputs = [[] for _ in case.inputs]
    for step in case.steps(tile_tokens, ahead):
        metadata = step.metadata
        if selected is not None:
            selection = slots(case.page_table[step.sequences], selected[step.positions])
            metadata = replace(metadata, selection=selection)
        out, cache = compiled(step.qkv, cache, heads, metadata, sink_logits, head_norms)
        for row, sequence in zip(np.asarray(out)[: step.num_tokens], step.sequences, strict=False):
            outputs[sequence].append(row)

    expected = []
    for sequence, x in enumerate(case.inputs):
        if norms:
            x = _apply_head_norms(heads, x, norm_weights)
        later_tokens_seen = 0
        if ahead and sequence == 0:
            later_tokens_seen = np.concatenate([np.arange(counts[0])[::-1] for counts in steps])
        if heads.symmetric_window:
            later_tokens_seen = np.minimum(later_tokens_seen, heads.sliding_window - 1)
        q, k, v = case.rotate_and_split(x)
        if selected is None:
            window = heads.sliding_window
            expected.append(attend(q, k, v, heads.scale, window, sink_logits, later_tokens_seen))
        else:
            expected.append(_attend_to_selected(q, k[:, 0], v[:, 0], heads.scale, selected))
    return worst_relative_error(np.concatenate(outputs), np.concatenate(expected))


def slots(page_table, positions):
    """Where positions lie in the cache. Any leading axes are those of both arrays."""
    pages = np.take_along_axis(page_table, positions // PAGE_SIZE, -1)
    return np.int32(pages * PAGE_SIZE + positions % PAGE_SIZE)


def _attend_to_selected(q, k, v, scale, selected):
    keys = [np.unique(row) for row in selected[: len(q)]]
    return [(softmax(q[i] @ k[own].T * scale) @ v[own]).ravel() for i, own in enumerate(keys)]


def reading_only(kernel):
    """An `attend` whose result comes from a second call, which only reads the first's cache."""

    def attend(qkv, cache, heads, metadata, sinks, norms):
        _, cache = kernel(qkv, cache, heads, metadata, sinks, norms)
        queries = qkv[:, : heads.num_heads * heads.head_dim]
        return kernel(queries, cache, heads, replace(metadata, read_only=True), sinks, norms)

    return attend


def _random_rotations(heads, length, rng):
    """RoPE's cos and signed sin [length, head_dim], with a random angle for each pair."""
    features = np.arange(heads.head_dim)
    angles = rng.uniform(0, 6.3, (length, heads.head_dim))[
        :, np.minimum(features, heads.rope_partners)
    ]
    signs = np.sign(features - heads.rope_partners)  # 0 for a feature that is not rotated
    return np.where(signs, np.cos(angles), 1), np.sin(angles) * signs


def _stale_cache(heads, cache_type, num_pages, stale):
    arrays = {
        name: jnp.full((num_pages, *shape), 0 if dtype == "int8" else stale, dtype)
        for name, (shape, dtype) in heads.page_shapes(cache_type).items()
    }
    return KVCache(cache_type, **arrays)


def _place_tokens(starts, counts, padded_tokens):
    """The sequence and the position of each token of a step. Padding gets zeros."""
    places = [
        (sequence, position)
        for sequence, (start, count) in enumerate(zip(starts, counts, strict=True))
        for position in range(start, start + count)
    ]
    return np.array(places + [(0, 0)] * (padded_tokens - len(places))).T


def _query_tiles(starts, counts, tile_size):
    """The rows of `AttentionMetadata.tiles`, without padding."""
    tiles = []
    first_token = 0
    for sequence, (start, count) in enumerate(zip(starts, counts, strict=True)):
        for offset in range(0, count, tile_size):
            tile_count = min(tile_size, count - offset)
            tiles.append((first_token + offset, tile_count, start + offset, sequence))
        first_token += count
    return tiles


def _apply_head_norms(heads, x, norm_weights):
    normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + _EPSILON)
    head_counts = [heads.num_heads, heads.num_kv_heads, heads.num_kv_heads]
    weights = np.repeat([*norm_weights, np.ones(heads.head_dim)], head_counts, 0)
    end = None if heads.normed_values else -heads.num_kv_heads
    result = x.copy()
    result[:, :end] = (normed * weights)[:, :end]
    return result
