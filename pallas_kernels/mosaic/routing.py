"""The `route` kernel: top-k routing for a mixture of experts, and the sort by expert after it.

From the router's scores [tokens, experts] it computes each token's experts and their weights, both
[tokens, top_k]. It covers softmax and sigmoid routers, a selection bias, and grouped top-k.

    grid    (groups of four tokens)
    warp    takes one token, with expert e in lane e % 32. It finds the top-k by taking the
            warp's maximum k times.

If tiles are asked for, the block that finishes last also sorts all choices; see expert_sort.py.
"""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.gpu_sizes import WARP_SIZE, WARPS
from pallas_kernels.mosaic import expert_sort
from pallas_kernels.mosaic.launch import launch, shared_array, zeroed_counters
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float, as_word
from pallas_kernels.mosaic.token_tiles import ExpertTiling
from pallas_kernels.operands import max_tiles
from pallas_kernels.router import Router
from pallas_kernels.routing import MIN_WEIGHT_SUM, Routing

_EXCLUDED = -(2**31)  # a sort key below that of every float
_MAX_GROUPS = 16


def supports_router(router: Router) -> bool:
    """Each of a token's choices needs a lane, and each group of experts a bit of a word."""
    return router.top_k <= WARP_SIZE and router.num_groups <= _MAX_GROUPS


def route(
    threads: Threads,
    routing: Routing,
    live: jax.Array,
    num_local_experts: int,
    tile_tokens: int = 0,
) -> tuple[jax.Array, jax.Array, ExpertTiling | None]:
    """Returns the routes and weights of `routing.route`, and with `tile_tokens` their tiling."""
    num_tokens, top_k = len(routing.scores), routing.router.top_k
    num_pairs = num_tokens * top_k
    num_blocks = ceil_div(num_tokens, WARPS)
    out_types = [
        jax.ShapeDtypeStruct((num_tokens, top_k), jnp.int32),
        jax.ShapeDtypeStruct((num_tokens, top_k), jnp.float32),
    ]
    scratch_types = []
    if tile_tokens:
        num_tiles = max_tiles(num_local_experts, tile_tokens, num_pairs)
        table_shapes = [(num_tiles,), (num_tiles,), (num_tiles, tile_tokens)]
        out_types += [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in table_shapes]
        scratch_types.append(shared_array(expert_sort.shared_words(num_local_experts)))

    def body(refs: Any, routes: Ref, weights: Ref, *sort_refs: Ref) -> None:
        routing, live, counters = refs
        first_token = lax.axis_index("tokens") * WARPS
        live_tokens = jnp.minimum(live[0], num_tokens)

        @pl.when(first_token < live_tokens)
        def _() -> None:
            token = first_token + threads.warp()
            choice = threads.lane()
            expert, weight = _select_experts(threads, routing, jnp.minimum(token, live_tokens - 1))
            if routing.first_expert is not None:
                expert -= routing.first_expert[0]
                is_local = (expert >= 0) & (expert < num_local_experts)
                expert = jnp.where(is_local, expert, num_local_experts)
            is_valid = (token < live_tokens) & (choice < top_k)
            threads.store(routes, token * top_k + choice, [expert], where=is_valid)
            threads.store(weights, token * top_k + choice, [as_word(weight)], where=is_valid)

        if tile_tokens:
            *tables, shared = sort_refs

            @pl.when(threads.is_last_block(counters, 0, num_blocks))
            def _() -> None:
                expert_sort.sort_by_expert(
                    threads,
                    routes,
                    ExpertTiling(num_pairs, *tables),
                    shared,
                    live_pairs=live_tokens * top_k,
                    num_local_experts=num_local_experts,
                )

    routes, weights, *tables = launch(
        threads,
        body,
        "route",
        (routing, live, zeroed_counters(1) if tile_tokens else None),
        out_type=out_types,
        scratch_types=scratch_types,
        grid={"tokens": num_blocks},
    )
    return routes, weights, ExpertTiling(num_pairs, *tables) if tile_tokens else None


def _select_experts(threads: Threads, routing: Routing, token: Word) -> tuple[Word, jax.Array]:
    """Leaves lane i with the token's i-th expert and that expert's weight."""
    router, num_experts = routing.router, routing.scores.shape[1]
    lane = threads.lane()
    expert_ids = [lane + first for first in range(0, num_experts, WARP_SIZE)]

    def load_per_expert(ref: Ref, start: Any) -> list[jax.Array]:
        return [
            threads.load_float(ref, start + jnp.minimum(expert, num_experts - 1))
            for expert in expert_ids
        ]

    scores = load_per_expert(routing.scores, token * num_experts)
    exists = [expert < num_experts for expert in expert_ids]
    if router.sigmoid:
        probabilities = [1 / (1 + jnp.exp(-score)) for score in scores]
    else:
        probabilities = _softmax(threads, scores, exists)
    ranked_by = scores if routing.chooses_by_score else probabilities
    if routing.bias is not None:
        biases = load_per_expert(routing.bias, 0)
        ranked_by = [value + bias for value, bias in zip(ranked_by, biases, strict=True)]
    keys = _mask(exists, map(_to_sort_key, ranked_by))
    if router.num_groups > 1:
        group_ids = [lax.div(expert, num_experts // router.num_groups) for expert in expert_ids]
        keys = _keep_best_groups(
            threads, router, keys, expert_ids=expert_ids, group_ids=group_ids, lane=lane
        )

    expert = threads.per_thread(0)
    weight = threads.per_thread(0, jnp.float32)
    weight_sum = threads.per_thread(0, jnp.float32)
    for choice in range(router.top_k):
        _key, best_expert = _pop_max(threads, keys, expert_ids)
        # A maximum over only that expert broadcasts its probability to all lanes.
        is_best = [candidate == best_expert for candidate in expert_ids]
        best_key = _warp_max(threads, _mask(is_best, map(_to_sort_key, probabilities)))
        probability = _from_sort_key(best_key)
        expert = jnp.where(lane == choice, best_expert, expert)
        weight = jnp.where(lane == choice, probability, weight)
        weight_sum += probability
    if router.normalized:
        weight /= jnp.maximum(weight_sum, MIN_WEIGHT_SUM)
    return expert, weight * router.scale


def _softmax(threads: Threads, scores: list[jax.Array], exists: list[jax.Array]) -> list[jax.Array]:
    max_score = _from_sort_key(_warp_max(threads, map(_to_sort_key, scores)))
    exponentials = _mask(exists, [jnp.exp(score - max_score) for score in scores], fill=0)
    total = threads.reduce_lanes(sum(exponentials), jnp.add, WARP_SIZE)
    return [exponential / total for exponential in exponentials]


def _keep_best_groups(
    threads: Threads,
    router: Router,
    keys: list[Word],
    *,
    expert_ids: list[Word],
    group_ids: list[Word],
    lane: Word,
) -> list[Word]:
    """Excludes the experts outside the best groups. A group scores the sum of its two best."""
    group_key = threads.per_thread(_EXCLUDED)  # lane i gets the key of group i
    for group in range(router.num_groups):
        members = _mask([group_id == group for group_id in group_ids], keys)
        group_score: Any = 0
        for _ in range(2):
            best_key, _expert = _pop_max(threads, members, expert_ids)
            group_score += _from_sort_key(best_key)
        group_key = jnp.where(lane == group, _to_sort_key(group_score), group_key)
    remaining_groups = [group_key]
    group_bits: Any = 0
    for _ in range(router.top_k_groups):
        _key, best_group = _pop_max(threads, remaining_groups, [lane])
        group_bits += 1 << best_group
    return _mask([(group_bits >> group_id & 1) != 0 for group_id in group_ids], keys)


def _pop_max(threads: Threads, keys: list[Word], ids: list[Word]) -> tuple[Word, Word]:
    """Returns the warp's largest key and the lowest id that has it, and excludes it from `keys`."""
    best_key = _warp_max(threads, keys)
    negated_ids = [
        jnp.where(key == best_key, -id_, _EXCLUDED) for key, id_ in zip(keys, ids, strict=True)
    ]
    best_id = -_warp_max(threads, negated_ids)
    keys[:] = [
        jnp.where(id_ == best_id, _EXCLUDED, key) for key, id_ in zip(keys, ids, strict=True)
    ]
    return best_key, best_id


def _warp_max(threads: Threads, keys: Iterable[Word]) -> Word:
    return threads.warp_max(reduce(jnp.maximum, keys))


def _mask(keep: Iterable[Any], values: Iterable[Any], fill: Any = _EXCLUDED) -> list[Any]:
    return [jnp.where(flag, value, fill) for flag, value in zip(keep, values, strict=True)]


def _to_sort_key(value: jax.Array) -> Word:
    """An integer that sorts as the float does, with NaN on top. `warp_max` takes only integers."""
    return _flip_if_negative(as_word(value))


def _from_sort_key(key: Word) -> jax.Array:
    return as_float(_flip_if_negative(key))


def _flip_if_negative(word: Word) -> Word:
    return word ^ (word >> 31 & 0x7FFFFFFF)
