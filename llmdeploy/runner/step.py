"""The one step function: tokens of several sequences in, the logits of some of them out.

Prefill, decode and the verification of draft tokens are all this function, on different batches.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from llmdeploy.arch.block import Block
from llmdeploy.arch.blocks.mtp import MTP_HEAD_NORM
from llmdeploy.arch.tensors import Role
from llmdeploy.layers import mtp
from llmdeploy.layers.batch import ForwardBatch
from llmdeploy.layers.layer import LayerState, block_metadata, run_block, run_layer
from llmdeploy.layers.scope import LayerOps, Scope, Weights, without_prefix
from llmdeploy.ops.interface import Ops
from llmdeploy.plans.capacity import StepShape
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.runner.array_specs import State, all_weights
from llmdeploy.runner.batch import CHUNK_FIELDS, packed_size, unpack

# Under jit, equal layers are traced once. But staging cannot cut through a jitted function, so a
# layer with weights at several sites runs without it.
_run_layer_jitted = jax.jit(run_layer, static_argnums=0)


def step(
    plan: ModelPlan,
    ops_at: Callable[[str], Ops],
    shape: StepShape,
    weights: Weights,
    state: State,
    packed_batch: jax.Array,
    last_sampled: jax.Array,
) -> tuple[jax.Array, State]:
    """`last_sampled` holds the previous step's tokens, which the host need not have seen yet."""
    model = _Forward(plan, ops_at, shape, weights, packed_batch)
    state = list(state)
    embedded = model.embed(last_sampled)
    if shape.mtp:
        logits, state[-1] = model.draft_with_mtp_layer(embedded, state[-1])
        return logits, state
    x = embedded
    num_main_layers = len(state) - 1 if plan.model.has_mtp_layer else len(state)
    for i in range(num_main_layers):
        x, state[i] = model.layer(i, x, state[i])
    if plan.model.has_mtp_layer:
        state[-1] = model.update_mtp_layer(embedded, x, state[-1])
    return model.logits(x, plan.model.head.norm), state


class _Forward:
    """The model's parts, bound to their weights and to one batch."""

    def __init__(
        self,
        plan: ModelPlan,
        ops_at: Callable[[str], Ops],
        shape: StepShape,
        weights: Weights,
        packed_batch: jax.Array,
    ) -> None:
        self._plan = plan
        self._model = plan.model
        self._ops_at = ops_at
        self._weights = _readable_by_kernels(plan, weights)
        self._sites = {w.name: plan.tensors[spec.name].site for spec, w in all_weights(plan)}
        self._inputs = unpack(packed_batch, shape)
        self._batch = ForwardBatch(
            padded_tokens=shape.tokens,
            page_tables=self._inputs.page_tables,
            ring_pages=plan.capacity.ring_pages,
            may_hold_drafts=plan.capacity.draft_tokens > 0,
            may_hold_images=shape.image_embed_dim > 0,
            bidirectional_images=plan.capacity.bidirectional_image_tokens > 0,
            context=plan.capacity.context,
            weights=self._weights,
            **dict(zip(CHUNK_FIELDS, self._inputs.chunk_fields.T, strict=True)),
        )
        self._metadata: dict[tuple[Block, str], Any] = {}
        self._shared: dict[str, jax.Array] = {}

    def embed(self, last_sampled: jax.Array) -> jax.Array:
        tokens = self._inputs.tokens
        # The id -1 - i stands for the token that the previous step sampled in row i.
        tokens = jnp.where(tokens < 0, jnp.maximum(last_sampled[-1 - tokens], 0), tokens)
        scope = self._scope(self._plan.embedding_site)
        embedded = run_block(self._model.embedding, scope, tokens)
        batch = self._batch
        if not batch.may_hold_images:
            return embedded
        from_images = jax.lax.bitcast_convert_type(self._inputs.image_embeddings, jnp.float32)
        is_image = batch.image_columns[batch.sequence_of_token, None] > 0
        return jnp.where(is_image, from_images, embedded)

    def layer(self, i: int, x: jax.Array, state: LayerState) -> tuple[jax.Array, LayerState]:
        layer = self._model.layers[i]
        site = self._plan.layer_sites[i]
        prefix = self._model.layer_prefix(i)
        elsewhere = tuple(
            (name, self._ops_at(weight_site))
            for name, weight_site in without_prefix(self._sites, prefix).items()
            if weight_site != site
        )
        scope = replace(
            self._scope(site),
            layer_ops=LayerOps(self._ops_at(site), elsewhere),
            weights=without_prefix(self._weights, prefix),
            shared={name: self._shared[name] for name in layer.shared_inputs},
        )
        for block in layer.blocks:
            if (block, site) not in self._metadata:
                self._metadata[block, site] = block_metadata(block, self._batch, scope.ops)
        metadata = [self._metadata[block, site] for block in layer.blocks]
        run: Any = run_layer if elsewhere else _run_layer_jitted
        x, state, stored = run(layer, scope, x, state, metadata)
        self._shared |= stored
        return x, state

    def logits(self, x: jax.Array, norm: str) -> jax.Array:
        """Only of the tokens for which the batch asks."""
        num_rows = self._batch.logit_rows.sum(keepdims=True)
        scope = replace(self._scope(self._plan.head_site), live=num_rows)
        return run_block(replace(self._model.head, norm=norm), scope, x[self._inputs.logit_indices])

    def update_mtp_layer(self, embedded: jax.Array, x: jax.Array, state: LayerState) -> LayerState:
        """Runs the MTP layer only for its state. x is the result of the last main layer."""
        hidden = self._normed(x, self._model.head.norm)
        previous_hidden = mtp.hidden_before_each_token(hidden, state[0], self._batch)
        _, state = self._mtp_layer(embedded, previous_hidden, state)
        return mtp.with_step_hidden(state[0], hidden, self._batch), *state[1:]

    def draft_with_mtp_layer(
        self, embedded: jax.Array, state: LayerState
    ) -> tuple[jax.Array, LayerState]:
        """Runs the MTP layer alone, on one token of each sequence, for the logits of the next."""
        norm = self._model.layer_prefix(len(self._model.layers) - 1) + MTP_HEAD_NORM
        if f"{norm}.weight" not in self._weights:
            norm = self._model.head.norm
        previous_hidden = mtp.hidden_before_each_sequence(state[0], self._batch)
        x, state = self._mtp_layer(embedded, previous_hidden, state)
        input_state = mtp.with_draft_hidden(state[0], self._normed(x, norm), self._batch)
        return self.logits(x, norm), (input_state, *state[1:])

    def _mtp_layer(
        self, embedded: jax.Array, previous_hidden: jax.Array, state: LayerState
    ) -> tuple[jax.Array, LayerState]:
        x = jnp.concatenate([embedded, previous_hidden], 1)
        return self.layer(len(self._model.layers) - 1, x, state)

    def _normed(self, x: jax.Array, norm: str) -> jax.Array:
        return self._scope(self._plan.head_site).rms_norm(norm)(x)

    def _scope(self, site: str) -> Scope:
        """With all of the model's weights, by their whole names."""
        return Scope(
            layer_ops=LayerOps(self._ops_at(site)),
            norm_eps=self._model.norm_eps,
            cache_type=self._plan.kv_cache_type,
            weights=self._weights,
            live=self._batch.live,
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


def input_specs(plan: ModelPlan, shape: StepShape) -> list[jax.ShapeDtypeStruct]:
    """The shapes of a step's `packed_batch` and `last_sampled`."""
    capacity = plan.capacity
    sizes = (packed_size(shape, capacity.pages_per_sequence), capacity.steps[-1].logit_rows)
    return [jax.ShapeDtypeStruct((size,), jnp.int32) for size in sizes]
