"""The head of an embedding model or a reranker."""

import jax
import jax.numpy as jnp

from llmdeploy.arch.blocks.pooling import CLASSIFIER_HIDDEN, PoolingHead
from llmdeploy.layers.batch import ForwardBatch
from llmdeploy.layers.scope import Scope


def forward(block: PoolingHead, scope: Scope, x: jax.Array, residual: None) -> jax.Array:
    """`scope.metadata` is the batch. Returns [sequences, output_size]."""
    if block.norm:
        x = scope.rms_norm(block.norm)(x)
    y = _pool(block, x, scope.metadata)
    for name, outputs in block.projections:
        if outputs == 1:
            y = (y * scope.weights[f"{name}.weight"]).sum(1, keepdims=True)
            y += scope.weights.get(f"{name}.bias", 0)
        else:
            y = scope.project(y, name)
            if name == CLASSIFIER_HIDDEN:
                y = jnp.tanh(y)
    if block.is_reranker and y.shape[1] > 1:
        return jax.nn.softmax(y)[:, :1]  # the probability of "yes"
    return y


def _pool(block: PoolingHead, x: jax.Array, batch: ForwardBatch) -> jax.Array:
    if block.pooling == "cls":
        return x.at[batch.sequence_starts].get(mode="clip")
    if block.pooling == "last":
        return x[batch.sequence_ends - 1]
    # A matmul with a mask would spread one text's NaN, or the padding's, to all texts.
    num_sequences = len(batch.num_tokens)
    is_live = jnp.arange(len(x)) < batch.live
    segments = jnp.where(is_live, batch.sequence_of_token, num_sequences)
    sums = jax.ops.segment_sum(x, segments, num_sequences, indices_are_sorted=True)
    return sums / jnp.maximum(batch.num_tokens, 1)[:, None]
