"""Feed-forward blocks: a gated network, routed experts, or both."""

from __future__ import annotations

from dataclasses import replace

import jax
from jax import lax

from llmdeploy.arch.config import Layer
from llmdeploy.layers.scope import AXIS, Scope, once, summed
from pallas_kernels.composed import ComposedOps, Mlp
from pallas_kernels.operands import RMSNorm
from pallas_kernels.routing import Router, Routing


def feed_forward(s: Scope, layer: Layer, x: jax.Array) -> jax.Array:
    """x plus the block's result."""
    norm, experts = layer.feed_forward_norm, layer.experts
    if layer.sandwich:
        return x + s.norm("post_ffw_norm")(_sandwiched(s, layer, x))
    dense, sparse = "dense" in layer.divided, "experts" in layer.divided
    base = once(x, dense)
    if not experts:
        return summed(_network(s, layer, x, residual=base), dense)
    if s.has("ffn_gate_inp_shexp"):
        share = (s.norm(norm)(x) * s.vector("ffn_gate_inp_shexp.weight")).sum(1, keepdims=True)
        base += jax.nn.sigmoid(share) * _network(s, layer, x, "_shexp")
    elif experts.shared_hidden:
        base = _network(s, layer, x, "_shexp", residual=base)
    scores = s.project(x, "ffn_gate_inp", norm=norm)
    if dense and not sparse:  # every device computes the whole mixture, so it joins after the sum
        return _mixture(s, layer, x, norm, scores, residual=summed(base, dense))
    base = once(base, sparse and not dense)
    return summed(_mixture(s, layer, x, norm, scores, residual=base), sparse)


def _sandwiched(s: Scope, layer: Layer, x: jax.Array) -> jax.Array:
    dense = summed(_network(s, layer, x), "dense" in layer.divided)
    if not layer.experts:
        return dense
    router = replace(s.linear("ffn_gate_inp"), scale=None)  # that is the weight of a norm
    norm = RMSNorm(s.vector("ffn_gate_inp.scale"), s.epsilon)
    scores = s.ops_for("ffn_gate_inp").project(x, [router], s.live, norm=norm) * x.shape[1] ** -0.5
    sparse = summed(_mixture(s, layer, x, "pre_ffw_norm_2", scores), "experts" in layer.divided)
    return s.norm("post_ffw_norm_1")(dense) + s.norm("post_ffw_norm_2")(sparse)


def _mlp(s: Scope, layer: Layer, norm: str, suffix: str) -> tuple[ComposedOps, Mlp]:
    names = [f"ffn_{part}{suffix}" for part in ("gate", "up", "down")]
    gate, up, down = map(s.linear, names)
    return s.ops_across(*names), Mlp(s.norm(norm), gate, up, down, layer.gate)


def _network(
    s: Scope, layer: Layer, x: jax.Array, suffix: str = "", residual: jax.Array | None = None
) -> jax.Array:
    ops, mlp = _mlp(s, layer, layer.feed_forward_norm, suffix)
    return ops.feed_forward(x, mlp, s.live, residual)


def _mixture(
    s: Scope,
    layer: Layer,
    x: jax.Array,
    norm: str,
    scores: jax.Array,
    residual: jax.Array | None = None,
) -> jax.Array:
    experts = layer.experts
    assert experts
    router = Router(
        top_k=experts.used,
        sigmoid=experts.sigmoid,
        normalized=experts.normalized,
        scale=experts.scale,
        num_groups=experts.groups,
        top_k_groups=experts.top_k_groups,
    )
    first_expert = lax.axis_index(AXIS)[None] * experts.held if experts.held else None
    routing = Routing(router, scores, s.vector("exp_probs_b.bias"), first_expert)
    ops, mlp = _mlp(s, layer, norm, "_exps")
    return ops.fused_moe(x, mlp, routing, s.live, residual)
