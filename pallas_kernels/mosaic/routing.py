"""One kernel that chooses each token's experts and sorts the choices into tiles of one expert.

A warp takes a token, with the experts spread over its lanes. The block that ends last sorts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu_sizes import THREADS, WARPS
from pallas_kernels.mosaic.activations import copy_vectors
from pallas_kernels.mosaic.launch import launch, shared_array, zeroed_counters
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float, as_word
from pallas_kernels.mosaic.token_tiles import ByExpert
from pallas_kernels.operands import most_tiles
from pallas_kernels.routing import LEAST_TOTAL, Router, Routing

_EXCLUDED = -(2**31)  # as a key: below every float's


def supports(router: Router) -> bool:
    """Each choice takes a lane, and each group a bit of a word."""
    return router.top_k <= 32 and router.num_groups <= 16


def route(
    t: Threads, routing: Routing, live: jax.Array, held: int, tile_tokens: int = 0
) -> tuple[jax.Array, jax.Array, ByExpert | None]:
    """As `routing.route`, and with `tile_tokens` as `group_by_expert` too."""
    tokens, used = len(routing.scores), routing.router.top_k
    blocks = -(-tokens // WARPS)
    outputs = [jax.ShapeDtypeStruct((tokens, used), dtype) for dtype in (jnp.int32, jnp.float32)]
    if tile_tokens:
        tiles = most_tiles(held, tile_tokens, tokens * used)
        shapes = (tiles,), (tiles,), (tiles, tile_tokens)
        outputs += [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]

    def body(refs: Any, routes: Ref, weights: Ref, *sorting: Ref) -> None:
        routing, live, counters = refs
        first, count = lax.axis_index("tokens") * WARPS, jnp.minimum(live[0], tokens)

        @pl.when(first < count)
        def _() -> None:
            token, lane = first + (t.index() >> 5), t.index() & 31
            expert, weight = _choose(t, routing, jnp.minimum(token, count - 1))
            if routing.first_expert is not None:
                expert -= routing.first_expert[0]
                expert = jnp.where((expert >= 0) & (expert < held), expert, held)
            valid = (token < count) & (lane < used)
            t.store(routes, token * used + lane, [expert], where=valid)
            t.store(weights, token * used + lane, [as_word(weight)], where=valid)

        if tile_tokens:
            *tables, shared = sorting
            order = ByExpert(tokens * used, *tables)
            last = t.arrives_last(counters, 0, blocks)
            pl.when(last)(lambda: _sort(t, routes, count * used, held, order, shared))

    routes, weights, *tables = launch(
        t,
        body,
        "route",
        (routing, live, zeroed_counters(1 if tile_tokens else 0)),
        out_type=outputs,
        scratch_types=[shared_array(held + 2)] if tile_tokens else [],
        grid={"tokens": blocks},
    )
    return routes, weights, ByExpert(tokens * used, *tables) if tables else None


def _key(value: jax.Array) -> Word:
    """An integer that sorts as the float does, with NaN on top. `_value` undoes it."""
    return _flip(as_word(value))


def _value(key: Word) -> jax.Array:
    return as_float(_flip(key))


def _flip(word: Word) -> Word:
    return word ^ (word >> 31 & 0x7FFFFFFF)


def _take_best(t: Threads, keys: list[Word], numbers: list[Word]) -> tuple[Word, Word]:
    """The warp's largest key, and the lowest number that has it. That one is then excluded."""
    best = t.warp_max(reduce(jnp.maximum, keys))
    holders = [jnp.where(key == best, -n, _EXCLUDED) for key, n in zip(keys, numbers, strict=True)]
    chosen = -t.warp_max(reduce(jnp.maximum, holders))
    keys[:] = [jnp.where(n == chosen, _EXCLUDED, key) for key, n in zip(keys, numbers, strict=True)]
    return best, chosen


def _choose(t: Threads, routing: Routing, token: Word) -> tuple[Word, jax.Array]:
    """Leaves lane i with the token's i-th expert and its weight."""
    router, experts, lane = routing.router, routing.scores.shape[1], t.index() & 31
    numbers = [lane + first for first in range(0, experts, 32)]

    def load(ref: Ref, start: Any) -> list[jax.Array]:
        return [as_float(t.load(ref, start + jnp.minimum(n, experts - 1))[0]) for n in numbers]

    def only(wanted: Iterable[Any], values: Iterable[Any], rest: Any = _EXCLUDED) -> list[Any]:
        return [jnp.where(keep, x, rest) for keep, x in zip(wanted, values, strict=True)]

    scores, real = load(routing.scores, token * experts), [n < experts for n in numbers]
    if router.sigmoid:
        odds = [1 / (1 + jnp.exp(-score)) for score in scores]
    else:
        top = _value(t.warp_max(reduce(jnp.maximum, map(_key, scores))))
        powers = only(real, [jnp.exp(score - top) for score in scores], 0)
        total = t.over_lanes(sum(powers), jnp.add, 32)
        odds = [power / total for power in powers]
    merits = scores if routing.chooses_by_score else odds
    if routing.bias is not None:
        merits = [merit + bias for merit, bias in zip(merits, load(routing.bias, 0), strict=True)]
    keys = only(real, map(_key, merits))
    if router.num_groups > 1:
        groups = [lax.div(n, experts // router.num_groups) for n in numbers]
        group_keys = t.each(_EXCLUDED)  # lane i holds group i's
        for group in range(router.num_groups):
            own = only([each == group for each in groups], keys)
            two_best: Any = sum(_value(_take_best(t, own, numbers)[0]) for _ in range(2))
            group_keys = jnp.where(lane == group, _key(two_best), group_keys)
        left = [group_keys]
        allowed_bits = sum(1 << _take_best(t, left, [lane])[1] for _ in range(router.top_k_groups))
        keys = only([allowed_bits >> each & 1 != 0 for each in groups], keys)

    expert, weight, total = t.each(0), t.each(0, jnp.float32), t.each(0, jnp.float32)
    for i in range(router.top_k):
        _, chosen = _take_best(t, keys, numbers)
        own = only([n == chosen for n in numbers], map(_key, odds))
        value = _value(t.warp_max(reduce(jnp.maximum, own)))
        expert = jnp.where(lane == i, chosen, expert)
        weight = jnp.where(lane == i, value, weight)
        total += value
    if router.normalized:
        weight /= jnp.maximum(total, LEAST_TOTAL)
    return expert, weight * router.scale


def _sort(t: Threads, routes: Ref, pairs: Any, held: int, order: ByExpert, shared: Ref) -> None:
    """A counting sort. The order within an expert varies from run to run, and changes no result.

    `shared` holds a word for each expert, one for the absent experts, and the count of tiles.
    """
    tiles, size = order.pairs.shape
    spare, tile_count = held, held + 1

    def fill_with_zeros(ref: Ref, count: int) -> None:
        copy_vectors(t, count, lambda _: [t.each(0)], lambda i, x, ok: t.store(ref, i, x, where=ok))

    def for_each_pair(visit: Callable[[Word, Word], None]) -> None:
        @pl.loop(0, lax.div(pairs + 4 * THREADS - 1, 4 * THREADS))
        def _(round: jax.Array) -> None:
            numbers = [(4 * round + i) * THREADS + t.index() for i in range(4)]
            experts = [t.load(routes, jnp.minimum(n, pairs - 1))[0] for n in numbers]
            for number, expert in zip(numbers, experts, strict=True):
                visit(number, jnp.where(number < pairs, expert, spare))

    def count_pair(number: Word, expert: Word) -> None:
        t.atomic_add(shared, expert, 1)

    def place_pair(number: Word, expert: Word) -> None:
        t.store(order.pairs, t.atomic_add(shared, expert, 1), [number], where=expert < held)

    def make_tiles(expert: Word, loaded: list[Word], real: Any) -> None:
        count = jnp.where(real, loaded[0], 0)
        first = t.atomic_add(shared, tile_count, lax.div(count + size - 1, size))
        t.store(shared, expert, [first * size], where=real)

        @pl.loop(0, lax.div(pairs + size - 1, size))
        def _(i: jax.Array) -> None:
            left = count - i * size
            t.store(order.experts, first + i, [expert], where=left > 0)
            t.store(order.counts, first + i, [jnp.minimum(left, size)], where=left > 0)

    fill_with_zeros(shared, held + 2)
    fill_with_zeros(order.counts, tiles)
    t.sync()
    for_each_pair(count_pair)
    t.sync()
    copy_vectors(t, held, lambda e: t.load(shared, jnp.where(e < held, e, spare)), make_tiles)
    t.sync()
    for_each_pair(place_pair)
