"""The token embedding."""

import jax
import jax.numpy as jnp
from jax import lax

from llmdeploy.arch.blocks.embedding import POSITIONS, TOKEN_TYPES, BertEmbedding, Embedding
from llmdeploy.layers.batch import ForwardBatch
from llmdeploy.layers.scope import Scope
from pallas_kernels.matrix import Matrix


def forward(block: Embedding, scope: Scope, tokens: jax.Array, residual: None) -> jax.Array:
    return look_up(scope, "token_embd", tokens) * block.scale


def bert_forward(
    block: BertEmbedding, scope: Scope, tokens: jax.Array, residual: None
) -> jax.Array:
    batch: ForwardBatch = scope.metadata
    x = look_up(scope, "token_embd", tokens)
    if block.max_positions:
        x += scope.weights[POSITIONS].at[batch.positions].get(mode="clip")
    if block.num_token_types > 1:
        start = batch.second_text_start[batch.sequence_of_token]
        is_second = (start > 0) & (batch.positions >= start)
        x += scope.weights[TOKEN_TYPES][is_second.astype(jnp.int32)]
    elif TOKEN_TYPES in scope.weights:
        x += scope.weights[TOKEN_TYPES]
    return scope.layer_norm("token_embd_norm", x)


def look_up(scope: Scope, table: str, tokens: jax.Array) -> jax.Array:
    matrix = scope.weights[f"{table}.weight"]
    ops = scope.ops_for(table)
    if not matrix.pinned:
        return ops.take_rows(matrix, tokens)
    tile_rows = matrix.layout.tile_rows

    def from_host_memory(token: jax.Array) -> jax.Array:
        """Only the tile that holds the token's row crosses the link."""
        words = matrix.fetch(token // tile_rows, 1)
        tile = Matrix(words, matrix.layout, (tile_rows, matrix.columns))
        return ops.take_rows(tile, token[None] % tile_rows)[0]

    return lax.map(from_host_memory, tokens)
