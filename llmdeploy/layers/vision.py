"""The vision transformer, on the language model's own kernels, for one chunk of patches.

Every patch attends to all. So each layer first caches the keys and values of every chunk, and then
finishes each chunk. One compiled shape serves images of any size.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from llmdeploy.arch.architectures import GELU
from llmdeploy.arch.vision import PATCHES, POSITIONS, QWEN
from llmdeploy.layers.scope import Scope, Tools, Weights
from llmdeploy.ops.interface import Ops
from llmdeploy.plans.plan import ProjectorPlan
from pallas_kernels.heads import PAGE_SIZE
from pallas_kernels.operands import AttentionMetadata, KVCache, Linear, RMSNorm, cut_into_tiles


@dataclass(frozen=True)
class Blocks:
    """`span` is int32 [3]: the chunk's first patch, its count of patches, and the image's."""

    projector: ProjectorPlan
    ops: Ops

    def embed(
        self,
        weights: Weights,
        span: jax.Array,
        pixels: jax.Array,
        rows: jax.Array,
        shares: jax.Array,
    ) -> jax.Array:
        vision, s = self.projector.vision, self._scope(weights, span[1])
        mean, deviation = (
            np.array(each, np.float32)[:, None] for each in (vision.mean, vision.deviation)
        )
        x = ((pixels / 255 - mean) / deviation).reshape(len(pixels), -1)
        table = weights[POSITIONS].reshape(-1, vision.width)
        placed: Any = sum(table[rows[:, i]] * shares[:, i, None] for i in range(4))
        if vision.kind != QWEN:
            return s.project(2 * x - 1, "v.patch_embd", residual=placed)
        # A still image is two equal frames, each with a kernel of its own.
        second = self.ops.project(x, [Linear(weights[PATCHES[1]])], s.live, residual=placed)
        return s.project(x, "v.patch_embd", residual=second)

    def prepare(
        self, weights: Weights, span: jax.Array, x: jax.Array, places: jax.Array, cache: KVCache
    ) -> tuple[jax.Array, KVCache]:
        vision, s = self.projector.vision, self._scope(weights, span[1])
        size = vision.width // vision.heads
        if vision.kind == QWEN:
            qkv = s.project(_layer_norm(s, x, "ln1"), "attn_qkv").reshape(len(x), -1, size)
        else:
            qkv = s.project(x, "attn_q", "attn_k", "attn_v", norm="ln1").reshape(
                len(x), 3, -1, size
            )
            gains = jnp.stack(
                [s.vector("attn_q_norm.weight"), s.vector("attn_k_norm.weight"), jnp.ones(size)]
            )
            qkv = RMSNorm(gains[:, None], s.epsilon)(qkv)
            # Gemma turns each half of a head by itself, and the kernels pair the two halves.
            turned = qkv[:, :2].reshape(len(x), -1, 2, 2, size // 4).swapaxes(2, 3)
            qkv = jnp.concatenate([turned.reshape(len(x), -1, size), qkv[:, 2]], 1)
        qkv = jnp.pad(qkv, ((0, 0), (0, 0), (0, self.projector.heads.head_dim - size))).reshape(
            len(x), -1
        )
        at = self._positions(span, places, cache)
        # Only the cache is wanted, so each tile is put where it has the least to attend to.
        at = replace(at, tiles=at.tiles.at[:, 2].set(0), horizons=None)
        return qkv, self.ops.attend(qkv, cache, self.projector.heads, at, None, None)[1]

    def finish(
        self,
        weights: Weights,
        span: jax.Array,
        x: jax.Array,
        places: jax.Array,
        cache: KVCache,
        qkv: jax.Array,
    ) -> tuple[jax.Array, KVCache]:
        vision, s, at = (
            self.projector.vision,
            self._scope(weights, span[1]),
            self._positions(span, places, cache),
        )
        mixed, cache = self.ops.attend(qkv, cache, self.projector.heads, at, None, None)
        mixed = mixed.reshape(len(x), vision.heads, -1)[
            ..., : vision.width // vision.heads
        ].reshape(x.shape)
        if vision.kind == QWEN:
            x = s.project(mixed, "attn_out", residual=x)
            return _padded(
                s, _gelu(s.project(_layer_norm(s, x, "ln2"), "ffn_up")), "ffn_down", residual=x
            ), cache
        x += s.norm("attn_post_norm")(s.project(mixed, "attn_out"))
        hidden = s.project(x, "ffn_gate", "ffn_up", norm="ln2", gate=GELU)
        return x + s.norm("ffn_post_norm")(_padded(s, hidden, "ffn_down")), cache

    def merge(self, weights: Weights, span: jax.Array, x: jax.Array) -> jax.Array:
        """The embeddings of the chunk's tokens."""
        vision, each = self.projector.vision, self.projector.vision.family.merge**2
        s = self._scope(weights, span[1] // each)
        if vision.kind == QWEN:
            joined = _layer_norm(s, x, "v.post_ln").reshape(len(x) // each, -1)
            return s.project(_gelu(s.project(joined, "mm.0")), "mm.2")
        x = x.reshape(-1, each, vision.width).mean(1) * vision.width**0.5
        if "v.std_bias" in weights and "v.std_scale" in weights:
            x = (x - weights["v.std_bias"]) * weights["v.std_scale"]
        return s.project(RMSNorm(jnp.ones(1), s.epsilon)(x), "mm.input_projection")

    def _scope(self, weights: Weights, count: jax.Array) -> Scope:
        return Scope(Tools(self.ops), weights, self.projector.vision.epsilon, count[None])

    def _positions(self, span: jax.Array, places: jax.Array, cache: KVCache) -> AttentionMetadata:
        vision, heads, (first, count, total) = self.projector.vision, self.projector.heads, span
        quarter, size = heads.rotary_dim // 4, self.ops.tile_tokens(heads, len(places), 1)
        frequencies = np.float32(vision.family.rope_base ** -(np.arange(quarter) / quarter))
        angles = (places if vision.kind == QWEN else places[:, ::-1])[..., None] * frequencies
        angles, rest = (
            angles.reshape(len(places), -1),
            jnp.zeros((len(places), heads.head_dim - heads.rotary_dim)),
        )
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        sequence, offset, counts = cut_into_tiles(count[None], size, len(places))
        return AttentionMetadata(
            jnp.stack([count, (counts > 0).sum()]),
            jnp.stack([offset, counts, first + offset, sequence], 1),
            jnp.arange(len(cache.data))[None],
            jnp.minimum(first + jnp.arange(len(places)), len(cache.data) * PAGE_SIZE - 1),
            jnp.concatenate([cos, cos, rest + 1], 1),
            jnp.concatenate([-sin, sin, rest], 1),
            size,
            total[None] - 1,
        )


def _layer_norm(s: Scope, x: jax.Array, name: str) -> jax.Array:
    return s.norm(name)(x - x.mean(-1, keepdims=True)) + s.vector(f"{name}.bias")


def _gelu(x: jax.Array) -> jax.Array:
    return GELU(x, 1, jnp.exp, jnp.maximum, jnp.minimum)


def _padded(s: Scope, x: jax.Array, name: str, **options: Any) -> jax.Array:
    """A matrix that was quantized on loading has been padded to whole blocks."""
    missing = s.weights[f"{name}.weight"].columns - x.shape[1]
    return s.project(jnp.pad(x, ((0, 0), (0, missing))), name, **options)
