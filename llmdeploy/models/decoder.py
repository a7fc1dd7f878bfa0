"""A decoder layer, and the two ends of a model, as compositions of the blocks."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from llmdeploy.models.attention import attention, latent_attention
from llmdeploy.models.delta_net import delta_net
from llmdeploy.models.description import EMBEDDING, Attention, DeltaNet, Description, Layer
from llmdeploy.models.feed_forward import feed_forward
from llmdeploy.models.scope import Scope, Weights
from llmdeploy.ops.interface import Ops


def embed(ops: Ops, model: Description, weights: Weights, tokens: jax.Array) -> jax.Array:
    return ops.take_rows(weights[EMBEDDING], tokens) * model.embedding_scale


def decoder_layer(
    ops: Ops, layer: Layer, epsilon: float, weights: Weights, x: jax.Array, state: Any, at: Any
) -> tuple[jax.Array, Any]:
    """`state` and `at` are a Cache and Positions for attention; a Recurrence and Runs otherwise."""
    s, mixer = Scope(ops, weights, epsilon, at.live), layer.mixer
    with jax.named_scope("mixer"):
        if isinstance(mixer, DeltaNet):
            mixed, state = delta_net(s, mixer, x, state, at)
        elif isinstance(mixer, Attention):
            mixed, state = attention(s, mixer, x, state, at)
        else:
            mixed, state = latent_attention(s, mixer, x, state, at)
        output = "ssm_out" if isinstance(mixer, DeltaNet) else "attn_output"
        if layer.sandwich:
            x += s.norm("post_attention_norm")(s.project(mixed, output))
        else:
            x = s.project(mixed, output, residual=x)
    with jax.named_scope("feed_forward"):
        return feed_forward(s, layer, x) * weights.get("layer_output_scale.weight", 1), state


def to_logits(
    ops: Ops, model: Description, weights: Weights, x: jax.Array, live: jax.Array
) -> jax.Array:
    s = Scope(ops, weights, model.epsilon, live)
    logits = s.project(x, "output" if s.has("output") else "token_embd", norm="output_norm")
    return model.logit_cap * jnp.tanh(logits / model.logit_cap) if model.logit_cap else logits
