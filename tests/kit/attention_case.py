"""Sequences fed to an `attend` kernel in steps, beside their float64 answer."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.heads import CACHE_TYPES, PAGE
from pallas_kernels.operands import Cache, Norm, Positions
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
    count, most = heads.queries + heads.planes * heads.keys, -(-max(lengths) // PAGE)
    qkv = [rng.standard_normal((n, count, heads.size)).astype(np.float32) for n in lengths]
    angles = rng.uniform(0, 6.3, (max(lengths), heads.size))
    angles = angles[:, np.minimum(np.arange(heads.size), heads.partners)]
    turned = np.sign(np.arange(heads.size) - heads.partners)
    cos, sin = np.where(turned, np.cos(angles), 1), np.sin(angles) * turned
    sink = rng.normal(2, 1, heads.queries).astype(np.float32) if sinks else None
    weights = rng.uniform(0.5, 1.5, (2, heads.size)).astype(np.float32)
    head_norms = tuple(Norm(weight, 1e-6) for weight in weights) if norms else None
    table = rng.permutation(len(lengths) * most).reshape(-1, most).astype(np.int32)
    arrays = {
        name: jnp.full((table.size, *shape), 0 if dtype == "int8" else stale, dtype)
        for name, (shape, dtype) in heads.page_shapes(kind).items()
    }
    cache, done, got = Cache(kind, **arrays), np.zeros_like(lengths), [[] for _ in lengths]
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
        slots = table[s, p // PAGE] * PAGE + p % PAGE
        rotation = np.float32(cos[p]), np.float32(sin[p])
        horizons = np.int32([done[0] + counts[0] - 1] + [0] * len(done[1:])) if ahead else None
        at = Positions(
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
                [*weights, np.ones(heads.size)], [heads.queries, heads.keys, heads.keys], 0
            )
            end = None if heads.normed_values else -heads.keys
            x[:, :end] = (normed * scales)[:, :end]
        rotated = x * cos[:n, None] + x[..., heads.partners] * sin[:n, None]
        q, k = rotated[:, : heads.queries], rotated[:, heads.queries :][:, : heads.keys]
        v = k[..., -heads.latent :] if heads.latent else x[:, -heads.keys :]
        expected.append(attend(q, k, v, heads.scale, heads.window, sink, 0 if expected else later))
    got, expected = np.concatenate(got), np.concatenate(expected)
    return (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
