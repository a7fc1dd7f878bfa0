"""The gated delta net: a causal convolution, then a state that each token decays and corrects.

The recurrent state cannot be rolled back, so draft tokens leave it as it was. Their updates are
kept as pending, and the next step first applies those of the accepted ones.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from llmdeploy.arch.blocks.delta_net import GatedDeltaNet
from llmdeploy.layers.batch import ForwardBatch, SequenceMetadata
from llmdeploy.layers.scope import BlockState, Scope
from llmdeploy.layers.tensor_parallel import (
    row_parallel_project,
)
from llmdeploy.ops.interface import Ops, XlaOps
from pallas_kernels.operands import last_rows, store_by_slot


def metadata(block: GatedDeltaNet, batch: ForwardBatch, ops: Ops) -> SequenceMetadata:
    return batch.sequence_metadata


def forward(
    block: GatedDeltaNet, scope: Scope, x: jax.Array, residual: jax.Array | None
) -> jax.Array:
    heads = block.local_heads
    weights = scope.weights
    state = scope.state
    sequences = scope.metadata.sequences

    qkv = scope.project(x, "attn_qkv", norm="attn_norm")
    # A kernel needs the weight and the state at one site. Plain XLA can be cut between them.
    conv_ops = scope.ops if scope.ops_for("ssm_conv1d") is scope.ops else XlaOps()
    qkv, state["conv"] = conv_ops.convolve(
        qkv, weights["ssm_conv1d.weight"], state["conv"], heads, sequences, scope.norm_eps
    )

    gates = scope.project(x, "attn_gate", "ssm_alpha", "ssm_beta", norm="attn_norm")
    value_size = heads.num_v_heads * heads.head_dim
    gate, alpha, beta = jnp.split(gates, [value_size, value_size + heads.num_v_heads], 1)
    log_decay = weights["ssm_a"] * jax.nn.softplus(alpha + weights["ssm_dt.bias"])
    beta = jax.nn.sigmoid(beta)

    if "pending" in state:
        state["recurrent"] = _apply_accepted_drafts(block, scope)
        max_drafts = state["pending"].shape[1]
        updates = [
            last_rows(part.reshape(len(x), -1), sequences, max_drafts)
            for part in (qkv, log_decay, beta)
        ]
        state["pending"] = store_by_slot(state["pending"], sequences, jnp.concatenate(updates, 2))
    y, state["recurrent"] = scope.ops.delta_rule(
        qkv, log_decay, beta, state["recurrent"], heads, sequences
    )

    y = scope.rms_norm("ssm_norm")(y).reshape(gate.shape) * jax.nn.silu(gate)
    y = lax.platform_dependent(y, cpu=partial(_after_writing, state), default=lambda y: y)
    return row_parallel_project(scope, y, "ssm_out", residual, block.tp_size)


def _apply_accepted_drafts(block: GatedDeltaNet, scope: Scope) -> jax.Array:
    """The recurrent state after the draft tokens of the previous step that were accepted."""
    heads = block.local_heads
    metadata: SequenceMetadata = scope.metadata
    _, max_drafts, update_size = scope.state["pending"].shape
    slot = metadata.sequences.table[:, 3]
    updates = scope.state["pending"][slot].reshape(-1, update_size)
    qkv, log_decay, beta = jnp.split(
        updates, [heads.conv_dim, heads.conv_dim + heads.num_v_heads], 1
    )
    # A sequence's draft fills the end of its entry: the accepted tokens, then the rejected ones.
    entry_end = (jnp.arange(len(slot)) + 1) * max_drafts
    first_accepted = entry_end - metadata.sequences.num_rejected - metadata.num_accepted
    past_the_start = jnp.ones_like(slot)  # position 0 would clear the state
    table = jnp.stack([first_accepted, metadata.num_accepted, past_the_start, slot], 1)
    accepted = replace(metadata.sequences, table=table, num_kept=None)
    qkv = qkv.reshape(len(updates), -1, heads.head_dim)
    _, recurrent = scope.ops.delta_rule(
        qkv, log_decay, beta, scope.state["recurrent"], heads, accepted
    )
    return recurrent


def _after_writing(state: BlockState, x: jax.Array) -> jax.Array:
    """Returns x unchanged, but makes it depend on the new state.

    XLA for the CPU ignores barriers. It would write every layer's state at the end of the step,
    and keep the layers' activations alive until then.
    """
    first_values = sum(array[(0,) * array.ndim] for array in state.values())
    return jnp.minimum(x, jnp.where(first_values > 0, jnp.inf, jnp.finfo(x.dtype).max))
