"""A model's parts, bound to their weights and to one batch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from llmdeploy.arch.block import Block, Layer
from llmdeploy.arch.blocks.per_layer_input import LAYER_INPUT
from llmdeploy.arch.tensors import Role
from llmdeploy.layers.batch import ForwardBatch
from llmdeploy.layers.layer import LayerState, block_metadata, run_block, run_layer
from llmdeploy.layers.scope import LayerOps, Scope, Weights, without_prefix
from llmdeploy.ops.interface import Ops
from llmdeploy.plans.capacity import StepShape
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.runner.array_specs import all_weights
from llmdeploy.runner.batch import CHUNK_FIELDS, unpack

# Under jit, equal layers are traced once. But staging cannot cut through a jitted function, so a
# layer with weights at several sites runs without it.
_run_layer_jitted = jax.jit(run_layer, static_argnums=0)


class Forward:
    def __init__(
        self,
        plan: ModelPlan,
        ops_at: Callable[[str], Ops],
        shape: StepShape,
        weights: Weights,
        packed_batch: jax.Array,
    ) -> None:
        self.model = plan.model
        self._plan = plan
        self._ops_at = ops_at
        self.weights = _readable_by_kernels(plan, weights)
        self._sites = {w.name: plan.tensors[spec.name].site for spec, w in all_weights(plan)}
        self._inputs = unpack(packed_batch, shape)
        self.batch = ForwardBatch(
            padded_tokens=shape.tokens,
            page_tables=self._inputs.page_tables,
            ring_pages=plan.capacity.ring_pages,
            may_hold_drafts=plan.capacity.draft_tokens > 0,
            may_hold_images=shape.image_embed_dim > 0,
            bidirectional_images=plan.capacity.bidirectional_image_tokens > 0,
            context=plan.capacity.context,
            weights=self.weights,
            **dict(zip(CHUNK_FIELDS, self._inputs.chunk_fields.T, strict=True)),
        )
        self._logit_indices: jax.Array | None = self._inputs.logit_indices  # None for all rows
        self._metadata: dict[tuple[Block, str], Any] = {}
        self._shared: dict[str, jax.Array] = {}
        self._layer_inputs: jax.Array | None = None  # [tokens, layers, size]

    def embed(self, last_sampled: jax.Array) -> jax.Array:
        tokens = self._inputs.tokens
        # The id -1 - i stands for the token that the previous step sampled in row i.
        tokens = jnp.where(tokens < 0, jnp.maximum(last_sampled[-1 - tokens], 0), tokens)
        scope = self._scope(self._plan.embedding_site)
        x = run_block(self.model.embedding, replace(scope, metadata=self.batch), tokens)
        if self.batch.may_hold_images:
            is_image = self.batch.image_columns[self.batch.sequence_of_token, None] > 0
            x = jnp.where(is_image, self._image_features(0), x)
        if self.model.layer_inputs:
            scope = replace(scope, metadata=tokens)
            self._layer_inputs = run_block(self.model.layer_inputs, scope, x)
        return x

    def layer(
        self, i: int, x: jax.Array, state: LayerState, part: Layer | None = None
    ) -> tuple[jax.Array, LayerState]:
        """Runs layer i, or only `part` of it."""
        layer = part or self.model.layers[i]
        site = self._plan.layer_sites[i]
        if self._layer_inputs is not None:
            self._shared[LAYER_INPUT] = self._layer_inputs[:, i]
        shared = {name: self._shared[name] for name in layer.shared_inputs}
        scope = replace(self._scope(site, self.model.layer_prefix(i)), shared=shared)
        for block in layer.blocks:
            if (block, site) not in self._metadata:
                self._metadata[block, site] = block_metadata(block, self.batch, scope.ops)
        metadata = [self._metadata[block, site] for block in layer.blocks]
        run: Any = run_layer if scope.layer_ops.elsewhere else _run_layer_jitted
        x, state, stored = run(layer, scope, x, state, metadata)
        self._shared |= stored
        if self.batch.may_hold_images and i < self.model.num_deepstack_layers:
            x += self._image_features(1 + i)  # zeros, for the tokens of a text
        return x, state

    def keep_only_logit_rows(self, x: jax.Array) -> jax.Array:
        """From here on, the step computes only the tokens whose logits are wanted."""
        rows = self._logit_indices
        if rows is None or len(rows) == len(x):
            return x
        self.batch = self.batch.only_logit_rows(len(rows))
        self._logit_indices = None
        self._metadata = {}
        if self._layer_inputs is not None:
            self._layer_inputs = self._layer_inputs[rows]
        return x[rows]

    def head(self, x: jax.Array, norm: str | None = None) -> jax.Array:
        """A row for each token that the batch asks for, or for each text if the model pools.

        `norm` replaces the head's own.
        """
        head = replace(self.model.head, norm=norm) if norm else self.model.head
        if self._logit_indices is not None and not self.model.pooling_head:
            x = x[self._logit_indices]
        num_rows = self.batch.logit_rows.sum(keepdims=True)
        scope = replace(self._scope(self._plan.head_site), live=num_rows, metadata=self.batch)
        return run_block(head, scope, x)

    def normed(self, x: jax.Array, norm: str) -> jax.Array:
        return self._scope(self._plan.head_site).rms_norm(norm)(x)

    def _image_features(self, index: int) -> jax.Array:
        size = self.model.hidden_size
        bits = self._inputs.image_embeddings[:, index * size : (index + 1) * size]
        return jax.lax.bitcast_convert_type(bits, jnp.float32)

    def _scope(self, site: str, prefix: str = "") -> Scope:
        """With the weights whose names begin with `prefix`, by the rest of their names."""
        elsewhere = tuple(
            (name, self._ops_at(weight_site))
            for name, weight_site in without_prefix(self._sites, prefix).items()
            if weight_site != site
        )
        return Scope(
            layer_ops=LayerOps(self._ops_at(site), elsewhere),
            norm_eps=self.model.norm_eps,
            cache_type=self._plan.kv_cache_type,
            weights=without_prefix(self.weights, prefix),
            live=self.batch.live,
        )


def _readable_by_kernels(plan: ModelPlan, weights: Weights) -> Weights:
    """Copies vectors from pinned host memory to their GPU, since XLA cannot read them in place.

    Our kernels can, so matrices stay where they are, and with Pallas the experts' biases do too.
    """
    readable = dict(weights)
    for spec, weight in all_weights(plan):
        in_place = spec.is_matrix or (spec.role == Role.EXPERTS and plan.kernels.family == "pallas")
        if plan.tensors[spec.name].pinned and not in_place:
            readable[weight.name] = jax.device_put(weights[weight.name], jax.memory.Space.Device)
    return readable
