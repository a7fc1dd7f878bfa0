"""A model's own drafting layer (multi-token prediction).

It reads a token's embedding beside the final hidden state of the token before, and predicts the
token after. Every step keeps its cache up to date; a drafting step runs it alone.
"""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from llmdeploy.layers.delta_net import Sequences
from llmdeploy.layers.scope import Scope
from pallas_kernels.operands import KVCache


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Drafting:
    cache: KVCache
    # float32 [slots, drafts + 2, width]: of the last step's last tokens, then of the last guess.
    hidden: jax.Array


def carried(state: Drafting, at: Sequences) -> jax.Array:
    """For each sequence, the state before its first token. Rejecting -1 picks the last guess."""
    _, _, position, slot = at.runs.table.T
    return jnp.where(
        position[:, None] > 0, state.hidden[slot, state.hidden.shape[1] - 2 - at.rejected], 0
    )


def shifted(hidden: jax.Array, state: Drafting, at: Sequences) -> jax.Array:
    """For each token, the state of the one before."""
    starts = jnp.arange(len(hidden)) == at.runs.table[at.runs.owner, 0]
    return jnp.where(starts[:, None], carried(state, at)[at.runs.owner], jnp.roll(hidden, 1, 0))


def joined(s: Scope, embedded: jax.Array, before: jax.Array) -> jax.Array:
    both = s.norm("nextn.enorm")(embedded), s.norm("nextn.hnorm")(before)
    return s.project(jnp.concatenate(both, 1), "nextn.eh_proj")
