"""The `selective_scan` kernel: the recurrence of Mamba-2, with its skip connection and its gate.

Each head of each sequence has a state S, float32 [state_size, head_dim]. For each token:

    S = exp(dt * a) * S + outer(B, dt * x)
    y = (C @ S + d * x) * SiLU(z)

The heads of a group share B and C, so a strip may span several of them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.heads import MambaHeads
from pallas_kernels.mosaic.recurrence import (
    STRIP_COLUMNS,
    Quarter,
    load_quarter,
    quad_dot,
    run_recurrence,
)
from pallas_kernels.mosaic.threads import Threads, Word
from pallas_kernels.operands import SequenceTable


class _TokenInputs(NamedTuple):
    b: Quarter
    c: Quarter
    x: jax.Array
    dt: jax.Array
    a: jax.Array
    d: jax.Array
    z: jax.Array | None


def selective_scan(
    threads: Threads,
    x: jax.Array,
    states: jax.Array,
    *,
    dt: jax.Array,
    a: jax.Array,
    d: jax.Array,
    z: jax.Array | None,
    heads: MambaHeads,
    sequences: SequenceTable,
) -> tuple[jax.Array, jax.Array]:
    """Returns what `Ops.selective_scan` does."""
    assert heads.group_size % STRIP_COLUMNS == 0  # a strip must lie within one group
    z_columns = 0 if z is None else z.shape[1]

    def load_token(refs: Any, token: jax.Array, strip_start: jax.Array, column: Word) -> Any:
        x, dt, a, d, z = refs
        head = lax.div(column, threads.per_thread(heads.head_dim))
        row = token * heads.conv_dim
        group_start = row + lax.div(strip_start, heads.group_size) * heads.state_size
        return _TokenInputs(
            b=load_quarter(threads, x, group_start + heads.b_column, heads.state_size),
            c=load_quarter(threads, x, group_start + heads.c_column, heads.state_size),
            x=threads.load_float(x, row + column),
            dt=threads.load_float(dt, token * heads.num_heads + head),
            a=threads.load_float(a, head),
            d=threads.load_float(d, head),
            z=None if z is None else threads.load_float(z, token * z_columns + column),
        )

    def run_token(state: Quarter, inputs: _TokenInputs) -> tuple[Quarter, jax.Array]:
        decay = jnp.exp(inputs.dt * inputs.a)
        update = inputs.dt * inputs.x
        state = [old * decay + b * update for old, b in zip(state, inputs.b, strict=True)]
        y = quad_dot(threads, inputs.c, state) + inputs.d * inputs.x
        if inputs.z is not None:
            y *= inputs.z / (1 + jnp.exp(-inputs.z))
        return state, y

    return run_recurrence(
        threads,
        "selective_scan",
        (x, dt, a, d, z),
        states,
        sequences,
        y_shape=(len(x), heads.inner_size),
        load_token=load_token,
        run_token=run_token,
    )
