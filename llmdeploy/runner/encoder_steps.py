"""The functions that a vision encoder is compiled into, each for one chunk of patches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from llmdeploy.arch.blocks.patch_embedding import TABLE_ROWS_PER_PATCH
from llmdeploy.arch.blocks.patch_merger import deepstack_prefix
from llmdeploy.layers import patch_merger, vision_attention
from llmdeploy.layers.layer import LayerState, run_block, run_layer
from llmdeploy.layers.scope import LayerOps, Scope, Weights, without_prefix
from llmdeploy.layers.vision_attention import PatchChunk
from llmdeploy.ops.interface import Ops
from llmdeploy.plans.model_plan import ProjectorPlan
from llmdeploy.runner.array_specs import state_specs, weight_specs

# A function's name, and the structure of its weights: layers may differ in their weights' types.
StepKey = tuple[str, Any]


@dataclass(frozen=True)
class EncoderSteps:
    plan: ProjectorPlan
    ops: Ops

    def embed(self, weights: Weights, chunk: PatchChunk, pixels: Any, position_lookup: Any) -> Any:
        scope = replace(self._scope(weights, chunk), metadata=position_lookup)
        return run_block(self.plan.model.embedding, scope, pixels)

    def write_cache(
        self, weights: Weights, chunk: PatchChunk, x: jax.Array, state: LayerState
    ) -> tuple[jax.Array, LayerState]:
        attention: Any = self.plan.model.layers[0].blocks[0]
        scope = replace(self._scope(weights, chunk), state=dict(state[0]), metadata=chunk)
        qkv = vision_attention.write_cache(attention, scope, x)
        return qkv, (scope.state, *state[1:])

    def layer(
        self, weights: Weights, chunk: PatchChunk, x: jax.Array, state: LayerState
    ) -> tuple[jax.Array, LayerState]:
        layer = self.plan.model.layers[0]
        metadata = [chunk] * len(layer.blocks)
        x, state, _ = run_layer(layer, self._scope(weights, chunk), x, state, metadata)
        return x, state

    def merge(self, weights: Weights, chunk: PatchChunk, x: jax.Array) -> jax.Array:
        head = self.plan.model.head
        scope = self._scope(weights, chunk)
        return run_block(head, replace(scope, live=scope.live // head.patches_per_token), x)

    def merge_deepstack(self, weights: Weights, chunk: PatchChunk, x: jax.Array) -> jax.Array:
        patches_per_token = self.plan.model.head.patches_per_token
        scope = self._scope(weights, chunk)
        scope = replace(scope, live=scope.live // patches_per_token)
        return patch_merger.deepstack_forward(scope, x, patches_per_token)

    def _scope(self, weights: Weights, chunk: PatchChunk) -> Scope:
        return Scope(
            layer_ops=LayerOps(self.ops),
            norm_eps=self.plan.model.norm_eps,
            cache_type=self.plan.kv_cache_type,
            weights=weights,
            live=chunk.span[1:2],
        )


def split_by_layer(plan: ProjectorPlan, weights: Weights) -> tuple[Weights, list[Weights]]:
    """The weights outside the layers, and those of each layer."""
    model = plan.model
    outside = {name: x for name, x in weights.items() if not name.startswith(model.layer_name)}
    return outside, [
        without_prefix(weights, model.layer_prefix(i)) for i in range(len(model.layers))
    ]


def deepstack_weights(plan: ProjectorPlan, weights: Weights) -> dict[int, Weights]:
    """The weights of each DeepStack merger, by the layer whose result it takes."""
    layers = plan.model.head.deepstack_layers
    return {layer: without_prefix(weights, deepstack_prefix(layer)) for layer in layers}


def trace_encoder_steps(
    plan: ProjectorPlan, ops: Ops, place: Any = None
) -> Iterator[tuple[StepKey, Any]]:
    """Needs only shapes. `place` is the sharding of the encoder's device."""
    model = plan.model
    patches = plan.chunk_patches

    def placed(spec: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=place)

    weights, (state,) = jax.tree.map(placed, (weight_specs(plan), state_specs(plan)))
    outside, layers = split_by_layer(plan, weights)
    qkv_size = model.layers[0].blocks[0].work(model.hidden_size).activation_size
    chunk = PatchChunk(span=np.zeros(3, np.int32), grid_positions=np.zeros((patches, 2), np.int32))
    chunk_with_qkv = chunk._replace(qkv=np.zeros((patches, qkv_size), np.float32))
    pixels = np.zeros((patches, 3, model.embedding.patch_size**2), np.uint8)
    table_rows = np.zeros((patches, TABLE_ROWS_PER_PATCH), np.int32)
    x = np.zeros((patches, model.hidden_size), np.float32)

    steps = EncoderSteps(plan, ops)
    for name, users, arguments in (
        ("embed", [outside], (chunk, pixels, (table_rows, table_rows.astype(np.float32)))),
        ("write_cache", layers, (chunk, x, state)),
        ("layer", layers, (chunk_with_qkv, x, state)),
        ("merge", [outside], (chunk, x)),
        ("merge_deepstack", list(deepstack_weights(plan, weights).values()), (chunk, x)),
    ):
        jitted = jax.jit(
            getattr(steps, name),
            donate_argnames="state" if users is layers else (),
            compiler_options=ops.compiler_options,
        )
        for structure, user in {jax.tree.structure(user): user for user in users}.items():
            yield (name, structure), jitted.trace(user, *arguments)
