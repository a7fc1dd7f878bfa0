"""The token embedding."""

import jax
from jax import lax

from llmdeploy.arch.blocks.embedding import Embedding
from llmdeploy.layers.scope import Scope
from pallas_kernels.matrix import Matrix


def forward(block: Embedding, scope: Scope, tokens: jax.Array, residual: None) -> jax.Array:
    matrix = scope.weights[block.anchor]
    if not matrix.pinned:
        return scope.ops.take_rows(matrix, tokens) * block.scale
    tile_rows = matrix.layout.tile_rows

    def from_host_memory(token: jax.Array) -> jax.Array:
        """Only the tile that holds the token's row crosses the link."""
        words = matrix.fetch(token // tile_rows, 1)
        tile = Matrix(words, matrix.layout, (tile_rows, matrix.columns))
        return scope.ops.take_rows(tile, token[None] % tile_rows)[0]

    return lax.map(from_host_memory, tokens) * block.scale
