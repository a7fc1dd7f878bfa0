"""A decoder layer, and the two ends of a model, as compositions of the blocks."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from llmdeploy.arch.config import EMBEDDING, Attention, DeltaNet, Layer, ModelConfig
from llmdeploy.layers.attention import attention, latent_attention
from llmdeploy.layers.delta_net import delta_net
from llmdeploy.layers.feed_forward import feed_forward
from llmdeploy.layers.scope import AXIS, Scope, Tools, Weights, once, summed
from llmdeploy.ops.interface import Ops
from pallas_kernels.matrix import Matrix


def embed(ops: Ops, model: ModelConfig, weights: Weights, tokens: jax.Array) -> jax.Array:
    matrix = weights[EMBEDDING]
    size = matrix.layout.tile_rows

    def over_the_link(token: jax.Array) -> jax.Array:
        tile = Matrix(matrix.fetch(token // size, 1), matrix.layout, (size, matrix.columns))
        return ops.take_rows(tile, token[None] % size)[0]

    rows = jax.lax.map(over_the_link, tokens) if matrix.pinned else ops.take_rows(matrix, tokens)
    return rows * model.embedding_scale


def decoder_layer(
    tools: Tools, layer: Layer, epsilon: float, weights: Weights, x: jax.Array, state: Any, at: Any
) -> tuple[jax.Array, Any]:
    """`state` and `at` are a Cache and Positions for attention; else a Recurrence and Sequences."""
    s, mixer = Scope(tools, weights, epsilon, at.live), layer.mixer
    with jax.named_scope("mixer"):
        if isinstance(mixer, DeltaNet):
            mixed, state = delta_net(s, mixer, x, state, at)
        elif isinstance(mixer, Attention):
            mixed, state = attention(s, mixer, x, state, at)
        else:
            mixed, state = latent_attention(s, mixer, x, state, at)
        output = "ssm_out" if isinstance(mixer, DeltaNet) else "attn_output"
        divided = "mixer" in layer.divided
        if layer.sandwich:
            x += s.norm("post_attention_norm")(summed(s.project(mixed, output), divided))
        else:
            x = summed(s.project(mixed, output, residual=once(x, divided)), divided)
    with jax.named_scope("feed_forward"):
        x, scale = feed_forward(s, layer, x), s.vector("layer_output_scale.weight")
    return x if scale is None else x * scale, state


def to_logits(
    ops: Ops, model: ModelConfig, weights: Weights, x: jax.Array, live: jax.Array, norm: str
) -> jax.Array:
    s = Scope(Tools(ops), weights, model.norm_eps, live)
    logits = s.project(x, model.head.removesuffix(".weight"), norm=norm)
    if model.divided_head:
        logits = jax.lax.all_gather(logits, AXIS, axis=1, tiled=True)
    return model.logit_cap * jnp.tanh(logits / model.logit_cap) if model.logit_cap else logits
