"""The gated delta net: a causal convolution, then a state that each token decays and corrects."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from llmdeploy.models.description import DeltaNet
from llmdeploy.models.scope import Scope
from pallas_kernels.operands import Runs


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recurrence:
    history: jax.Array  # float32 [slots, taps - 1, channels]: the convolution's last inputs
    matrices: jax.Array  # float32 [slots, value heads, size, size], in the kernels' own order


def delta_net(
    s: Scope, net: DeltaNet, x: jax.Array, state: Recurrence, runs: Runs
) -> tuple[jax.Array, Recurrence]:
    delta, w = net.delta, s.vector
    projected = s.project(x, "attn_qkv", norm="attn_norm")
    mixed, history = _convolve(projected, w("ssm_conv1d.weight"), state.history, runs)
    qkv = jax.nn.silu(mixed).reshape(len(x), -1, delta.size)
    # Keys get unit length, queries that over the root of their size, and values stay.
    head, squares = jnp.arange(qkv.shape[1])[:, None], (qkv * qkv).sum(-1, keepdims=True)
    scales = jnp.where(head < delta.keys, delta.size**-0.5, 1) * lax.rsqrt(squares + s.epsilon)
    qkv *= jnp.where(head < 2 * delta.keys, scales, 1)

    rest = s.project(x, "attn_gate", "ssm_alpha", "ssm_beta", norm="attn_norm")
    gate, alpha, beta = jnp.split(rest, [delta.values * n for n in (delta.size, delta.size + 1)], 1)
    log_decay, beta = w("ssm_a") * jax.nn.softplus(alpha + w("ssm_dt.bias")), jax.nn.sigmoid(beta)
    out, matrices = s.ops.delta_rule(qkv, log_decay, beta, state.matrices, delta, runs)
    gated = s.norm("ssm_norm")(out).reshape(gate.shape) * jax.nn.silu(gate)
    return gated, Recurrence(history, matrices)


def _convolve(
    x: jax.Array, taps: jax.Array, history: jax.Array, runs: Runs
) -> tuple[jax.Array, jax.Array]:
    """A sequence's first tokens reach back into its history, which is empty at its start."""
    (first, count, position, slot), kept = runs.table.T, history.shape[1]
    own = jnp.where((position > 0)[:, None, None], history[slot], 0)
    rows = jnp.concatenate([x, own.reshape(-1, x.shape[1])])

    def inputs(sequence: jax.Array, offset: jax.Array) -> jax.Array:
        earlier = len(x) + (sequence + 1) * kept + offset
        return rows.at[jnp.where(offset >= 0, first[sequence] + offset, earlier)].get(mode="clip")

    offset, mixed = jnp.arange(len(x)) - first[runs.owner], x * taps[:, kept]
    for lag in range(1, kept + 1):
        mixed += inputs(runs.owner, offset - lag) * taps[:, kept - lag]
    latest = inputs(jnp.arange(len(slot))[:, None], count[:, None] + jnp.arange(-kept, 0))
    return mixed, history.at[jnp.where(count > 0, slot, len(history))].set(latest, mode="drop")
