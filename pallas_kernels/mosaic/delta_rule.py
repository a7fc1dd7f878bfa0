"""The gated delta rule. Four threads share a column of a state, and keep it in registers for all
of the sequence's tokens in the step. States are stored in the order in which threads load them.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu_sizes import THREADS
from pallas_kernels.heads import DeltaHeads
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.mosaic.threads import Ref, Threads, as_float, as_word
from pallas_kernels.operands import SequenceTable

_COLUMNS = THREADS // 4  # of a block


def delta_rule(
    t: Threads,
    qkv: jax.Array,
    log_decay: jax.Array,
    beta: jax.Array,
    states: jax.Array,
    heads: DeltaHeads,
    runs: SequenceTable,
) -> tuple[jax.Array, jax.Array]:
    size, strips = heads.head_dim, heads.num_v_heads * heads.head_dim // _COLUMNS

    def body(refs: Any, y: Ref) -> None:
        qkv, log_decay, beta, states, table, kept = refs
        sequence = lax.axis_index("sequence")
        first, count, position, slot = (table[sequence, i] for i in range(4))
        strip, quarter = lax.axis_index("strip"), t.index() & 3
        head, column = lax.div(strip * _COLUMNS, size), strip * _COLUMNS + (t.index() >> 2)
        places = [
            (slot * strips + strip) * size * _COLUMNS + 4 * t.index() + at
            for at in range(0, size * _COLUMNS, 4 * THREADS)
        ]

        def features(token: jax.Array, number: jax.Array) -> list[jax.Array]:
            place = token * heads.conv_dim + number * size + 4 * quarter
            return [
                as_float(word)
                for at in range(0, size, 16)
                for word in t.load(qkv, place, 4, offset=at)
            ]

        def dot(a: list[jax.Array], b: list[jax.Array]) -> jax.Array:
            products = [x * y for x, y in zip(a, b, strict=True)]
            w, x, y, z = (sum(products[i + 4 :: 4], products[i]) for i in range(4))
            return t.over_lanes((w + x) + (y + z), jnp.add, 4)

        def advance(token: jax.Array, state: list[jax.Array]) -> list[jax.Array]:
            q, k = (
                features(token, lax.rem(head, heads.num_k_heads) + n)
                for n in (0, heads.num_k_heads)
            )
            (v,) = map(
                as_float,
                t.load(qkv, token * heads.conv_dim + 2 * heads.num_k_heads * size + column),
            )
            rate, strength = (
                as_float(t.load(ref, token * heads.num_v_heads + head)[0])
                for ref in (log_decay, beta)
            )
            decay = jnp.exp(rate)
            correction = strength * (v - decay * dot(k, state))
            state = [value * decay + key * correction for value, key in zip(state, k, strict=True)]
            t.store(
                y, token * strips * _COLUMNS + column, [as_word(dot(q, state))], where=quarter == 0
            )
            return state

        @pl.when(count > 0)
        def _() -> None:
            words = [word for place in places for word in t.load(states, place, 4)]
            state = [as_float(jnp.where(t.each(position) > 0, word, 0)) for word in words]
            end = first + (count if kept is None else kept[sequence])
            state = lax.fori_loop(first, end, advance, state)
            for i, place in enumerate(places):
                t.store(states, place, list(map(as_word, state[4 * i : 4 * i + 4])))
            if kept is not None:
                lax.fori_loop(end, first + count, advance, state)

    held = jax.new_ref(states)
    y = launch(
        t,
        body,
        "delta_rule",
        (qkv, log_decay, beta, held, runs.table, runs.kept),
        out_type=jax.ShapeDtypeStruct((len(qkv), heads.num_v_heads, size), jnp.float32),
        grid={"sequence": len(runs.table), "strip": strips},
    )
    return y, jax.freeze(held)
