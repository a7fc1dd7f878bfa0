"""Feed-forward blocks: a gated network, routed experts, or both."""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from llmdeploy.models.description import Experts, Layer
from llmdeploy.models.scope import AXIS, Scope, once, summed
from pallas_kernels.operands import Norm


def feed_forward(s: Scope, layer: Layer, x: jax.Array) -> jax.Array:
    """x plus the block's result."""
    norm, experts = layer.feed_forward_norm, layer.experts
    if layer.sandwich:
        return x + s.norm("post_ffw_norm")(_sandwiched(s, layer, x))
    dense, sparse = "dense" in layer.divided, "experts" in layer.divided
    base = once(x, dense)
    if not experts:
        return summed(_network(s, layer, x, norm, residual=base), dense)
    if s.has("ffn_gate_inp_shexp"):
        share = (s.norm(norm)(x) * s.vector("ffn_gate_inp_shexp.weight")).sum(1, keepdims=True)
        base += jax.nn.sigmoid(share) * _network(s, layer, x, norm, "_shexp")
    elif experts.shared_hidden:
        base = _network(s, layer, x, norm, "_shexp", residual=base)
    mixture = _mixture(s, layer, x, norm, s.project(x, "ffn_gate_inp", norm=norm))
    return summed(
        once(base, sparse and not dense) + once(mixture, dense and not sparse), dense or sparse
    )


def _sandwiched(s: Scope, layer: Layer, x: jax.Array) -> jax.Array:
    dense = summed(_network(s, layer, x, layer.feed_forward_norm), "dense" in layer.divided)
    if not layer.experts:
        return dense
    router = replace(s.linear("ffn_gate_inp"), scale=None)  # that is the weight of a norm
    norm = Norm(s.vector("ffn_gate_inp.scale"), s.epsilon)
    scores = s.ops_for("ffn_gate_inp").project(x, [router], s.live, norm=norm) * x.shape[1] ** -0.5
    sparse = summed(_mixture(s, layer, x, "pre_ffw_norm_2", scores), "experts" in layer.divided)
    return s.norm("post_ffw_norm_1")(dense) + s.norm("post_ffw_norm_2")(sparse)


def _network(
    s: Scope,
    layer: Layer,
    x: jax.Array,
    norm: str,
    suffix: str = "",
    *,
    residual: jax.Array | None = None,
    routes: jax.Array | None = None,
) -> jax.Array:
    hidden = s.project(
        x, f"ffn_gate{suffix}", f"ffn_up{suffix}", norm=norm, gate=layer.gate, routes=routes
    )
    return s.project(hidden, f"ffn_down{suffix}", residual=residual, routes=routes)


def _mixture(s: Scope, layer: Layer, x: jax.Array, norm: str, scores: jax.Array) -> jax.Array:
    assert layer.experts
    routes, shares = route(layer.experts, scores, s.vector("exp_probs_b.bias"))
    if held := layer.experts.held:  # the kernels skip a route past their last expert
        own = routes // held == lax.axis_index(AXIS)
        routes = jnp.where(own, routes % held, held)
    outputs = _network(s, layer, x, norm, "_exps", routes=routes)
    outputs = jnp.where(own[..., None], outputs, 0) if held else outputs
    terms = [outputs[:, i] * shares[:, i, None] for i in range(layer.experts.used)]
    return sum(terms[1:], terms[0])


def route(
    experts: Experts, scores: jax.Array, bias: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Each token's experts and their shares. The bias affects only the choice."""
    odds = jax.nn.sigmoid(scores) if experts.sigmoid else jax.nn.softmax(scores)
    plain = not experts.sigmoid and bias is None and experts.groups == 1
    merit = scores if plain else odds if bias is None else odds + bias
    if experts.groups > 1:
        grouped = merit.reshape(len(merit), experts.groups, -1)
        two_best = jnp.take_along_axis(grouped, _best(grouped, 2), -1).sum(-1)
        groups = _best(two_best, experts.groups_used)
        chosen = (groups[..., None] == jnp.arange(experts.groups)).any(1)
        merit = jnp.where(chosen[..., None], grouped, -jnp.inf).reshape(merit.shape)
    routes = _best(merit, experts.used)
    if plain and experts.normalized:  # the same shares, without the sum over all experts
        return routes, jax.nn.softmax(jnp.take_along_axis(scores, routes, 1)) * experts.scale
    shares = jnp.take_along_axis(odds, routes, 1)
    if experts.normalized:
        shares /= jnp.maximum(shares.sum(1, keepdims=True), 2**-14)
    return routes, shares * experts.scale


def _best(values: jax.Array, count: int) -> jax.Array:
    """The indices of the largest values on the last axis; in range even where those are NaN."""

    def by_ranking() -> jax.Array:
        index, mine, other = jnp.arange(values.shape[-1]), values[..., None], values[..., None, :]
        rank = ((other > mine) | (other == mine) & (index < index[:, None])).sum(-1)
        return jnp.where(rank[..., None, :] == jnp.arange(count)[:, None], index, 0).max(-1)

    # On a GPU, comparing every pair fuses, which a sort does not.
    return lax.platform_dependent(cpu=lambda: lax.top_k(values, count)[1], default=by_ranking)
