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
) -> tuple[jax.Array, LayerState]:
    """`metadata` has an entry for each block. Returns the layer's result and its new state."""
    new_state = []
    for i, block in enumerate(layer.blocks):
        block_scope = replace(scope, state=dict(state[i]), metadata=metadata[i])
        if layer.post_norms:
            x += scope.rms_norm(layer.post_norms[i])(run_block(block, block_scope, x))
        else:
            x = run_block(block, block_scope, x, residual=x)
        new_state.append(block_scope.state)
    if scope.has("layer_output_scale"):
        x *= scope.weights["layer_output_scale.weight"]
    return x, tuple(new_state)
