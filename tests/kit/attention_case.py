"""Sequences fed to an `attend` kernel in steps, beside their float64 answer."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.heads import CACHE_TYPES, PAGE_SIZE
from pallas_kernels.operands import AttentionMetadata, KVCache, RMSNorm
from tests.kit.reference import attend

TOLERANCE = {"f32": 2e-5, "f16": 3e-3, "bf16": 2e-2, "q8_0": 3e-2, "q4_0": 0.3}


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
):
    """The relative error. `steps` lists, for each step, the new tokens of each sequence.

    With `ahead`, the first sequence's tokens see all of their own step, as those of an image do.
    """
    rng, kind, lengths = np.random.default_rng(0), CACHE_TYPES[cache_type], np.sum(steps, 0)
    count, most = heads.num_heads + heads.planes * heads.num_kv_heads, -(-max(lengths) // PAGE_SIZE)
    qkv = [rng.standard_normal((n, count, heads.head_dim)).astype(np.float32) for n in lengths]
    angles = rng.uniform(0, 6.3, (max(lengths), heads.head_dim))
    angles = angles[:, np.minimum(np.arange(heads.head_dim), heads.partners)]
    turned = np.sign(np.arange(heads.head_dim) - heads.partners)
    cos, sin = np.where(turned, np.cos(angles), 1), np.sin(angles) * turned
    sink = rng.normal(2, 1, heads.num_heads).astype(np.float32) if sinks else None
    weights = rng.uniform(0.5, 1.5, (2, heads.head_dim)).astype(np.float32)
    head_norms = tuple(RMSNorm(weight, 1e-6) for weight in weights) if norms else None
    table = rng.permutation(len(lengths) * most).reshape(-1, most).astype(np.int32)
    arrays = {
        name: jnp.full((table.size, *shape), 0 if dtype == "int8" else stale, dtype)
        for name, (shape, dtype) in heads.page_shapes(kind).items()
    }
    cache, done, got = KVCache(kind, **arrays), np.zeros_like(lengths), [[] for _ in lengths]
    run = jax.jit(kernel, static_argnums=2)
    for counts in steps:
        # Where the tiles follow the size of a step, each step has its own size.
        longest = sum(counts) if callable(tile_tokens) else max(map(sum, steps))
        tokens = longest // 8 * 8 + 8
        size = tile_tokens(tokens) if callable(tile_tokens) else tile_tokens
        where = [(s, p) for s, n in enumerate(counts) for p in range(done[s], done[s] + n)]
        tiles = [
            (i, min(size, done[s] + counts[s] - p), p, s)
            for i, (s, p) in enumerate(where)
            if (p - done[s]) % size == 0
        ]
        live = np.int32([len(where), len(tiles)])
        tiles += [(0, 0, 0, 0)] * (len(lengths) + tokens // size - len(tiles))
        s, p = np.array(where + [(0, 0)] * (tokens - len(where))).T
        slots = table[s, p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE
        rotation = np.float32(cos[p]), np.float32(sin[p])
        horizons = np.int32([done[0] + counts[0] - 1] + [0] * len(done[1:])) if ahead else None
        at = AttentionMetadata(
            live,
            np.int32(tiles),
            table,
            np.int32(slots),
            *rotation,
            size,
            horizons,
            np.int32(done),
        )
        x = np.stack([qkv[a][b].reshape(-1) for a, b in zip(s, p, strict=True)])
        x[len(where) :] = np.nan
        out, cache = run(x, cache, heads, at, sink, head_norms)
        for row, (sequence, _) in zip(np.float64(out[: len(where)]), where, strict=True):
            got[sequence].append(row)
        done += counts

    expected = []
    later = np.concatenate([np.arange(counts[0])[::-1] for counts in steps]) * ahead
    for x in qkv:
        n = len(x)
        if norms:
            normed, x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6), x.copy()
            scales = np.repeat(
                [*weights, np.ones(heads.head_dim)],
                [heads.num_heads, heads.num_kv_heads, heads.num_kv_heads],
                0,
            )
            end = None if heads.normed_values else -heads.num_kv_heads
            x[:, :end] = (normed * scales)[:, :end]
        rotated = x * cos[:n, None] + x[..., heads.partners] * sin[:n, None]
        q, k = rotated[:, : heads.num_heads], rotated[:, heads.num_heads :][:, : heads.num_kv_heads]
        v = k[..., -heads.latent_dim :] if heads.latent_dim else x[:, -heads.num_kv_heads :]
        expected.append(
            attend(q, k, v, heads.scale, heads.sliding_window, sink, 0 if expected else later)
        )
    got, expected = np.concatenate(got), np.concatenate(expected)
    return (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
