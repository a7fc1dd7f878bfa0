"""How a mixture of experts chooses each token's experts and weighs them, in plain XLA."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.router import Router

# The sum of the chosen experts' weights is raised to this before it divides them.
MIN_WEIGHT_SUM = 2**-14


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Routing:
    """All that is needed to route one step's tokens in one layer."""

    router: Router = field(metadata={"static": True})
    # float32 [tokens, experts]: the router's logits, for the experts of all devices.
    scores: jax.Array
    # float32 [experts]: is added after the sigmoid or softmax. It changes which experts are
    # chosen, but not their weights.
    bias: jax.Array | None = None
    # int32 [1]: the first expert that this device holds, if it holds only some.
    first_expert: jax.Array | None = None

    @property
    def chooses_by_score(self) -> bool:
        """Whether the top-k can be taken of the raw logits, since the softmax keeps their order."""
        return not self.router.sigmoid and self.bias is None and self.router.num_groups == 1


def route(routing: Routing, num_local_experts: int) -> tuple[jax.Array, jax.Array]:
    """Returns each token's experts, int32 [tokens, top_k], and their float32 weights.

    Experts are numbered from this device's first. One that another device holds gets the number
    `num_local_experts`.
    """
    router = routing.router
    logits = routing.scores
    probabilities = jax.nn.sigmoid(logits) if router.sigmoid else jax.nn.softmax(logits)
    choice_scores = logits if routing.chooses_by_score else probabilities
    if routing.bias is not None:
        choice_scores += routing.bias
    if router.num_groups > 1:
        choice_scores = _mask_all_but_best_groups(choice_scores, router)
    routes = _top_k(choice_scores, router.top_k)
    if routing.chooses_by_score and router.normalized:  # saves the softmax over all experts
        weights = jax.nn.softmax(jnp.take_along_axis(logits, routes, 1))
    else:
        weights = jnp.take_along_axis(probabilities, routes, 1)
        if router.normalized:
            weights /= jnp.maximum(weights.sum(1, keepdims=True), MIN_WEIGHT_SUM)
    if routing.first_expert is not None:
        routes -= routing.first_expert
        is_local = (routes >= 0) & (routes < num_local_experts)
        routes = jnp.where(is_local, routes, num_local_experts)
    return routes, weights * router.scale


def weighted_sum(
    outputs: jax.Array,
    routes: jax.Array,
    weights: jax.Array,
    num_local_experts: int,
    residual: jax.Array | None,
) -> jax.Array:
    """Sums the experts' outputs [tokens, top_k, features] by the weights that `route` gave.

    The outputs for experts on another device may hold anything, and are left out.
    """
    outputs = jnp.where(routes[..., None] < num_local_experts, outputs, 0)
    terms = [outputs[:, i] * weights[:, i, None] for i in range(routes.shape[1])]
    total = sum(terms[1:], terms[0])
    return total if residual is None else residual + total


def _mask_all_but_best_groups(scores: jax.Array, router: Router) -> jax.Array:
    grouped = scores.reshape(len(scores), router.num_groups, -1)
    group_scores = jnp.take_along_axis(grouped, _top_k(grouped, 2), -1).sum(-1)
    best_groups = _top_k(group_scores, router.top_k_groups)
    is_best = (best_groups[..., None] == jnp.arange(router.num_groups)).any(1)
    return jnp.where(is_best[..., None], grouped, -jnp.inf).reshape(scores.shape)


def _top_k(values: jax.Array, k: int) -> jax.Array:
    """The indices of the k largest values on the last axis. They are in range even with NaNs."""

    def by_ranking() -> jax.Array:
        index = jnp.arange(values.shape[-1])
        value = values[..., None]
        other = values[..., None, :]
        is_outranked = (other > value) | ((other == value) & (index < index[:, None]))
        rank = is_outranked.sum(-1)
        return jnp.where(rank[..., None, :] == jnp.arange(k)[:, None], index, 0).max(-1)

    # On a GPU, XLA fuses a comparison of every pair, but not a sort.
    return lax.platform_dependent(cpu=lambda: lax.top_k(values, k)[1], default=by_ranking)
