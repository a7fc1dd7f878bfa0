"""The blocks that run a Description. Each takes its layer's weights by their GGUF names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from llmdeploy.models.description import Layer, Rope
from llmdeploy.ops.interface import Ops
from pallas_kernels.heads import Heads
from pallas_kernels.operands import Cache, Linear, Norm, Positions

Weights = Mapping[str, Any]


def rotation(
    heads: Heads, rope: Rope, positions: jax.Array, divisors: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The cosines and signed sines of `Positions`."""
    index, half = np.arange(heads.size), heads.rotary // 2
    pair = np.minimum(index // 2, half - 1) if heads.adjacent_pairs else index % half
    frequencies = jnp.asarray(rope.frequencies(heads.rotary), jnp.float32)
    angles = (
        positions[:, None] * (frequencies if divisors is None else frequencies / divisors)[pair]
    )
    cos = jnp.where(index < heads.rotary, rope.magnitude * jnp.cos(angles), 1)
    return cos, jnp.sin(angles) * (rope.magnitude * np.sign(index - heads.partners)).astype("f")


def decoder_layer(
    ops: Ops, layer: Layer, epsilon: float, w: Weights, x: jax.Array, cache: Cache, at: Positions
) -> tuple[jax.Array, Cache]:
    with jax.named_scope("attention"):
        norm = Norm(w["attn_norm.weight"], epsilon)
        qkv = ops.project(x, _linears(w, "attn_q", "attn_k", "attn_v"), at.live, norm=norm)
        mixed, cache = ops.attend(qkv, cache, layer.heads, at, w.get("attn_sinks.weight"))
        x = ops.project(mixed, _linears(w, "attn_output"), at.live, residual=x)
    with jax.named_scope("feed_forward"):
        norm = Norm(w[f"{layer.feed_forward_norm}.weight"], epsilon)
        return (_experts if layer.experts else _dense)(ops, layer, w, x, norm, at.live), cache


def _dense(
    ops: Ops, layer: Layer, w: Weights, x: jax.Array, norm: Norm, live: jax.Array
) -> jax.Array:
    hidden = ops.project(x, _linears(w, "ffn_gate", "ffn_up"), live, norm=norm, gate=layer.gate)
    return ops.project(hidden, _linears(w, "ffn_down"), live, residual=x)


def _experts(
    ops: Ops, layer: Layer, w: Weights, x: jax.Array, norm: Norm, live: jax.Array
) -> jax.Array:
    scores = ops.project(x, _linears(w, "ffn_gate_inp"), live, norm=norm)
    routes, shares = _route(scores, layer.experts_used)
    both = _linears(w, "ffn_gate_exps", "ffn_up_exps")
    hidden = ops.project(x, both, live, norm=norm, gate=layer.gate, routes=routes)
    outputs = ops.project(hidden, _linears(w, "ffn_down_exps"), live, routes=routes)
    return sum((outputs[:, i] * shares[:, i, None] for i in range(layer.experts_used)), x)


def _route(scores: jax.Array, used: int) -> tuple[jax.Array, jax.Array]:
    """The best experts and their softmax. Ranking by comparison fuses, which a sort does not."""
    index, mine, other = jnp.arange(scores.shape[1]), scores[:, :, None], scores[:, None, :]
    rank = ((other > mine) | (other == mine) & (index < index[:, None])).sum(-1)
    chosen = rank[:, None, :] == jnp.arange(used)[:, None]
    # A maximum, so that the routes stay in range even where the scores are NaN.
    routes = jnp.where(chosen, index, 0).max(-1)
    return routes, jax.nn.softmax(jnp.where(chosen, scores[:, None, :], 0).sum(-1))


def _linears(w: Weights, *names: str) -> list[Linear]:
    return [Linear(w[f"{name}.weight"], w.get(f"{name}.bias")) for name in names]
