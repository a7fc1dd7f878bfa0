"""The gated delta net: a causal convolution, then a state that each token decays and corrects.

A state cannot be rolled back, so drafted tokens leave it as it was. What they would do to it is
kept, and the next step first does that for those that stood.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from llmdeploy.arch.config import DeltaNet
from llmdeploy.layers.scope import Scope
from pallas_kernels.operands import SequenceTable


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recurrence:
    history: jax.Array  # float32 [slots, taps - 1 + drafts, channels]: the last inputs
    matrices: jax.Array  # float32 [slots, value heads, size, size], in the kernels' own order
    pending: jax.Array | None = None  # float32 [slots, drafts, ...]: the last tokens' updates


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sequences:
    runs: SequenceTable
    accepted: jax.Array  # int32 [sequences]: of the draft that each one's last step held
    rejected: jax.Array

    @property
    def live(self) -> jax.Array:
        return self.runs.live


def delta_net(
    s: Scope, net: DeltaNet, x: jax.Array, state: Recurrence, at: Sequences
) -> tuple[jax.Array, Recurrence]:
    delta, w, runs = net.delta, s.vector, at.runs
    projected = s.project(x, "attn_qkv", norm="attn_norm")
    recent, history = _shift_history(projected, net.taps - 1, state.history, at)
    convolve = s.ops_for("ssm_conv1d").convolve
    qkv = convolve(projected, w("ssm_conv1d.weight"), recent, delta, runs, s.epsilon)
    rest = s.project(x, "attn_gate", "ssm_alpha", "ssm_beta", norm="attn_norm")
    gate, alpha, beta = jnp.split(
        rest, [delta.num_v_heads * n for n in (delta.head_dim, delta.head_dim + 1)], 1
    )
    log_decay, beta = w("ssm_a") * jax.nn.softplus(alpha + w("ssm_dt.bias")), jax.nn.sigmoid(beta)
    matrices, pending = state.matrices, state.pending
    if pending is not None:
        matrices = _commit(s, net, pending, matrices, at)
        updates = (
            last_rows(y.reshape(len(x), -1), runs, pending.shape[1]) for y in (qkv, log_decay, beta)
        )
        pending = store_by_slot(pending, runs, jnp.concatenate(list(updates), 2))
    out, matrices = s.ops.delta_rule(qkv, log_decay, beta, matrices, delta, runs)
    gated = s.norm("ssm_norm")(out).reshape(gate.shape) * jax.nn.silu(gate)
    state = Recurrence(history, matrices, pending)
    return lax.platform_dependent(gated, cpu=partial(_after, state), default=lambda y: y), state


def _after(state: Recurrence, x: jax.Array) -> jax.Array:
    """x, once the state is written.

    XLA for the CPU ignores barriers. It would write every layer's at the end of the step, and keep
    their activations until then.
    """
    written = sum(array[(0,) * array.ndim] for array in jax.tree.leaves(state))
    return jnp.minimum(x, jnp.where(written > 0, jnp.inf, jnp.finfo(x.dtype).max))


def last_rows(x: jax.Array, runs: SequenceTable, count: int) -> jax.Array:
    """[sequences, count, ...]. Rows from before a sequence's first token hold anything."""
    ends = runs.table[:, 0] + runs.table[:, 1]
    return x.at[jnp.maximum(ends[:, None] + jnp.arange(-count, 0), 0)].get(mode="clip")


def store_by_slot(array: jax.Array, runs: SequenceTable, rows: jax.Array) -> jax.Array:
    _, count, _, slot = runs.table.T
    return array.at[jnp.where(count > 0, slot, len(array)), : rows.shape[1]].set(rows, mode="drop")


def _commit(
    s: Scope, net: DeltaNet, pending: jax.Array, matrices: jax.Array, at: Sequences
) -> jax.Array:
    delta, drafts, slot = net.delta, pending.shape[1], at.runs.table[:, 3]
    rows = pending[slot].reshape(-1, pending.shape[2])
    qkv, log_decay, beta = jnp.split(rows, [delta.conv_dim, delta.conv_dim + delta.num_v_heads], 1)
    first = (jnp.arange(len(slot)) + 1) * drafts - at.rejected - at.accepted
    table = jnp.stack([first, at.accepted, jnp.ones_like(slot), slot], 1)
    stood = replace(at.runs, table=table, kept=None)
    return s.ops.delta_rule(
        qkv.reshape(len(rows), -1, delta.head_dim), log_decay, beta, matrices, delta, stood
    )[1]


def _shift_history(
    x: jax.Array, lags: int, history: jax.Array, at: Sequences
) -> tuple[jax.Array, jax.Array]:
    """The inputs before each sequence's first token, zero at its start, and the next history."""
    runs, held = at.runs, history.shape[1]
    _, count, position, slot = runs.table.T
    recent = history[slot[:, None], held - lags - at.rejected[:, None] + jnp.arange(lags)]
    recent = jnp.where((position > 0)[:, None, None], recent, 0)
    offsets = count[:, None] + jnp.arange(-held, 0)
    before = jnp.take_along_axis(
        recent, jnp.clip(offsets + lags, 0, lags - 1)[..., None], 1, mode="clip"
    )
    latest = jnp.where(offsets[..., None] >= 0, last_rows(x, runs, held), before)
    return recent, store_by_slot(history, runs, latest)
