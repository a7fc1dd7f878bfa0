"""How a mixture of experts chooses each token's experts, in plain XLA."""

from __future__ import annotations

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax

LEAST_TOTAL = 2**-14  # of the chosen experts' weights, before it divides them


@dataclass(frozen=True)
class Router:
    top_k: int  # experts for each token
    sigmoid: bool = False  # turns scores into weights; otherwise a softmax does
    normalized: bool = True  # the chosen experts' weights add up to `scale`
    scale: float = 1.0
    num_groups: int = 1  # experts come only from the groups whose two best are best
    top_k_groups: int = 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Routing:
    router: Router = field(metadata={"static": True})
    scores: jax.Array  # float32 [tokens, experts]
    bias: jax.Array | None = None  # float32 [experts]; it affects only the choice
    first_expert: jax.Array | None = None  # int32 [1], if this device holds only some experts

    @property
    def chooses_by_score(self) -> bool:
        """Whether the raw scores rank the experts as their weights would."""
        return not self.router.sigmoid and self.bias is None and self.router.num_groups == 1


def route(routing: Routing, held: int) -> tuple[jax.Array, jax.Array]:
    """Each token's experts and their weights. An expert on another device is numbered `held`."""
    router, scores = routing.router, routing.scores
    odds = jax.nn.sigmoid(scores) if router.sigmoid else jax.nn.softmax(scores)
    merit = scores if routing.chooses_by_score else odds
    if routing.bias is not None:
        merit += routing.bias
    if router.num_groups > 1:
        grouped = merit.reshape(len(merit), router.num_groups, -1)
        two_best = jnp.take_along_axis(grouped, _top_k(grouped, 2), -1).sum(-1)
        groups = _top_k(two_best, router.top_k_groups)
        chosen = (groups[..., None] == jnp.arange(router.num_groups)).any(1)
        merit = jnp.where(chosen[..., None], grouped, -jnp.inf).reshape(merit.shape)
    routes = _top_k(merit, router.top_k)
    if routing.chooses_by_score and router.normalized:  # saves the softmax over all experts
        weights = jax.nn.softmax(jnp.take_along_axis(scores, routes, 1))
    else:
        weights = jnp.take_along_axis(odds, routes, 1)
        if router.normalized:
            weights /= jnp.maximum(weights.sum(1, keepdims=True), LEAST_TOTAL)
    if routing.first_expert is not None:
        routes -= routing.first_expert
        routes = jnp.where((routes >= 0) & (routes < held), routes, held)
    return routes, weights * router.scale


def weighted_sum(
    outputs: jax.Array, routes: jax.Array, weights: jax.Array, held: int, residual: jax.Array | None
) -> jax.Array:
    """Of outputs [tokens, used, features]. Those of experts on another device hold anything."""
    outputs = jnp.where(routes[..., None] < held, outputs, 0)
    terms = [outputs[:, i] * weights[:, i, None] for i in range(routes.shape[1])]
    total = sum(terms[1:], terms[0])
    return total if residual is None else residual + total


def _top_k(values: jax.Array, count: int) -> jax.Array:
    """The indices of the largest values on the last axis; in range even where those are NaN."""

    def by_ranking() -> jax.Array:
        index = jnp.arange(values.shape[-1])
        mine, other = values[..., None], values[..., None, :]
        rank = ((other > mine) | (other == mine) & (index < index[:, None])).sum(-1)
        return jnp.where(rank[..., None, :] == jnp.arange(count)[:, None], index, 0).max(-1)

    # On a GPU, comparing every pair fuses, which a sort does not.
    return lax.platform_dependent(cpu=lambda: lax.top_k(values, count)[1], default=by_ranking)
