"""Runs a block, or a layer of blocks, of a language model or a vision encoder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from llmdeploy.arch.block import Block, Layer
from llmdeploy.layers.batch import ForwardBatch
from llmdeploy.layers.registry import IMPLEMENTATIONS
from llmdeploy.layers.scope import BlockState, Scope
from llmdeploy.ops.interface import Ops

LayerState = tuple[BlockState, ...]  # one for each block; empty for a block that keeps nothing


def block_metadata(block: Block, batch: ForwardBatch, ops: Ops) -> Any:
    make_metadata = IMPLEMENTATIONS[type(block)].metadata
    return make_metadata(block, batch, ops) if make_metadata else None


def run_block(
    block: Block, scope: Scope, x: jax.Array, residual: jax.Array | None = None
) -> jax.Array:
    with jax.named_scope(block.role.name.lower()):
        return IMPLEMENTATIONS[type(block)].forward(block, scope, x, residual)


def run_layer(
    layer: Layer, scope: Scope, x: jax.Array, state: LayerState, metadata: Sequence[Any]
) -> tuple[jax.Array, LayerState, dict[str, jax.Array]]:
    """`metadata` has an entry for each block.

    Returns the layer's result, its new state, and what its blocks have stored in `scope.shared`.
    """
    new_state = []
    shared = dict(scope.shared)
    for i, block in enumerate(layer.blocks):
        block_scope = replace(scope, state=dict(state[i]), metadata=metadata[i], shared=shared)
        if layer.post_norms:
            x += scope.rms_norm(layer.post_norms[i])(run_block(block, block_scope, x))
        elif layer.residual_scale != 1:
            x += layer.residual_scale * run_block(block, block_scope, x)
        else:
            x = run_block(block, block_scope, x, residual=x)
        if layer.stream_norms:
            x = scope.layer_norm(layer.stream_norms[i], x)
        new_state.append(block_scope.state)
    if layer.has_output_scale and scope.has("layer_output_scale"):
        x *= scope.weights["layer_output_scale.weight"]
    if layer.kv_source is not None:  # the cache is another layer's
        new_state[0] = {}
    stored = {name: array for name, array in shared.items() if array is not scope.shared.get(name)}
    return x, tuple(new_state), stored
