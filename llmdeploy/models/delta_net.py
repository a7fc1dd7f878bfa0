"""The gated delta net: a causal convolution, then a state that each token decays and corrects.

A state cannot be rolled back, so drafted tokens leave it as it was. What they would do to it is
kept, and the next step first does that for those that stood.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax

from llmdeploy.models.description import DeltaNet
from llmdeploy.models.scope import Scope
from pallas_kernels.operands import Runs


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recurrence:
    history: jax.Array  # float32 [slots, taps - 1 + drafts, channels]: the last inputs
    matrices: jax.Array  # float32 [slots, value heads, size, size], in the kernels' own order
    pending: jax.Array | None = None  # float32 [slots, drafts, ...]: the last tokens' updates


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sequences:
    runs: Runs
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
    mixed, history = _convolve(projected, w("ssm_conv1d.weight"), state.history, at)
    qkv = jax.nn.silu(mixed).reshape(len(x), -1, delta.size)
    # Keys get unit length, queries that over the root of their size, and values stay.
    head, squares = jnp.arange(qkv.shape[1])[:, None], (qkv * qkv).sum(-1, keepdims=True)
    scales = jnp.where(head < delta.keys, delta.size**-0.5, 1) * lax.rsqrt(squares + s.epsilon)
    qkv *= jnp.where(head < 2 * delta.keys, scales, 1)
    rest = s.project(x, "attn_gate", "ssm_alpha", "ssm_beta", norm="attn_norm")
    gate, alpha, beta = jnp.split(rest, [delta.values * n for n in (delta.size, delta.size + 1)], 1)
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
    return gated, Recurrence(history, matrices, pending)


def last_rows(x: jax.Array, runs: Runs, count: int) -> jax.Array:
    """[sequences, count, ...]. Rows from before a sequence's first token hold anything."""
    ends = runs.table[:, 0] + runs.table[:, 1]
    return x.at[jnp.maximum(ends[:, None] + jnp.arange(-count, 0), 0)].get(mode="clip")


def store_by_slot(array: jax.Array, runs: Runs, rows: jax.Array) -> jax.Array:
    _, count, _, slot = runs.table.T
    return array.at[jnp.where(count > 0, slot, len(array)), : rows.shape[1]].set(rows, mode="drop")


def _commit(
    s: Scope, net: DeltaNet, pending: jax.Array, matrices: jax.Array, at: Sequences
) -> jax.Array:
    delta, drafts, slot = net.delta, pending.shape[1], at.runs.table[:, 3]
    rows = pending[slot].reshape(-1, pending.shape[2])
    qkv, log_decay, beta = jnp.split(rows, [delta.channels, delta.channels + delta.values], 1)
    first = (jnp.arange(len(slot)) + 1) * drafts - at.rejected - at.accepted
    table = jnp.stack([first, at.accepted, jnp.ones_like(slot), slot], 1)
    stood = replace(at.runs, table=table, kept=None)
    return s.ops.delta_rule(
        qkv.reshape(len(rows), -1, delta.size), log_decay, beta, matrices, delta, stood
    )[1]


def _convolve(
    x: jax.Array, taps: jax.Array, history: jax.Array, at: Sequences
) -> tuple[jax.Array, jax.Array]:
    """A sequence's first tokens reach back into its history, which is empty at its start."""
    runs, lags, held = at.runs, taps.shape[1] - 1, history.shape[1]
    first, count, position, slot = runs.table.T
    recent = history[slot[:, None], held - lags - at.rejected[:, None] + jnp.arange(lags)]
    recent = jnp.where((position > 0)[:, None, None], recent, 0)
    offset, padded = (
        jnp.arange(len(x)) - first[runs.owner],
        jnp.pad(recent, ((0, 0), (0, lags + 1), (0, 0))),
    )
    reached = sum(padded[:, tap : tap + lags + 1] * taps[:, tap] for tap in range(lags))
    mixed = x * taps[:, lags] + jnp.asarray(reached)[runs.owner, jnp.minimum(offset, lags)]
    for lag in range(1, lags + 1):
        earlier = jnp.pad(x, ((lag, 0), (0, 0)))[: len(x)]
        mixed += jnp.where(offset[:, None] >= lag, earlier, 0) * taps[:, lags - lag]
    offsets = count[:, None] + jnp.arange(-held, 0)
    before = jnp.take_along_axis(
        recent, jnp.clip(offsets + lags, 0, lags - 1)[..., None], 1, mode="clip"
    )
    latest = jnp.where(offsets[..., None] >= 0, last_rows(x, runs, held), before)
    return mixed, store_by_slot(history, runs, latest)
