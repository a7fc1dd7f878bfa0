"""The input of a multi-token prediction (MTP) layer.

The layer reads a token's embedding and the final hidden state of the token before it, and predicts
the token after. Every ordinary step runs it, to keep its KV cache current. An MTP step runs it
alone.
"""

import jax
import jax.numpy as jnp

from llmdeploy.arch.blocks.mtp import MtpInput
from llmdeploy.layers.batch import ForwardBatch
from llmdeploy.layers.scope import BlockState, Scope
from pallas_kernels.operands import last_rows, store_by_slot


def forward(block: MtpInput, scope: Scope, x: jax.Array, residual: jax.Array | None) -> jax.Array:
    """x holds the embeddings beside the previous hidden states. `residual` is ignored."""
    embedded, previous_hidden = jnp.split(x, 2, axis=1)
    embedded = scope.rms_norm("nextn.enorm")(embedded)
    previous_hidden = scope.rms_norm("nextn.hnorm")(previous_hidden)
    return scope.project(jnp.concatenate([embedded, previous_hidden], 1), "nextn.eh_proj")


def hidden_before_each_sequence(state: BlockState, batch: ForwardBatch) -> jax.Array:
    """The hidden state before each sequence's first token in this step.

    The state's last row is that of the last draft token, which `num_rejected = -1` selects.
    """
    last_verified = state["hidden"].shape[1] - 2
    hidden = state["hidden"][batch.slot, last_verified - batch.num_rejected]
    return jnp.where(batch.start_position[:, None] > 0, hidden, 0)


def hidden_before_each_token(
    hidden: jax.Array, state: BlockState, batch: ForwardBatch
) -> jax.Array:
    sequence = batch.sequence_of_token
    is_first = jnp.arange(len(hidden)) == batch.sequence_starts[sequence]
    from_last_step = hidden_before_each_sequence(state, batch)[sequence]
    return jnp.where(is_first[:, None], from_last_step, jnp.roll(hidden, 1, 0))


def with_step_hidden(state: BlockState, hidden: jax.Array, batch: ForwardBatch) -> BlockState:
    """The state after an ordinary step, whose final hidden states are `hidden`."""
    sequences = batch.sequence_metadata.sequences
    latest = last_rows(hidden, sequences, state["hidden"].shape[1] - 1)
    return {"hidden": store_by_slot(state["hidden"], sequences, latest)}


def with_draft_hidden(state: BlockState, hidden: jax.Array, batch: ForwardBatch) -> BlockState:
    """The state after an MTP step, which has one token for each sequence."""
    slots = jnp.where(batch.num_tokens > 0, batch.slot, len(state["hidden"]))
    return {"hidden": state["hidden"].at[slots, -1].set(hidden, mode="drop")}
