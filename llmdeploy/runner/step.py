"""The one step function: tokens of several sequences in, the logits of some of them out.

Prefill, decode and the verification of draft tokens are all this function, on different batches.
A model that pools gives a vector for each sequence instead.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from llmdeploy.arch.blocks.lm_head import OUTPUT_NORM
from llmdeploy.arch.blocks.mtp import MTP_HEAD_NORM
from llmdeploy.layers import mtp
from llmdeploy.layers.layer import LayerState
from llmdeploy.layers.scope import Weights
from llmdeploy.ops.interface import Ops
from llmdeploy.plans.capacity import StepShape
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.runner.array_specs import State
from llmdeploy.runner.batch import packed_size
from llmdeploy.runner.forward import Forward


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
    forward = Forward(plan, ops_at, shape, weights, packed_batch)
    model = plan.model
    embedded = forward.embed(last_sampled)
    owners = plan.state_owners
    states = dict(zip(dict.fromkeys(owners), state, strict=True))
    last = len(model.layers) - 1
    if shape.mtp:
        logits, states[last] = _draft_with_mtp_layer(forward, embedded, states[last])
        return logits, list(states.values())

    x = embedded
    for i, layer in enumerate(model.layers[:last] if model.has_mtp_layer else model.layers):
        if i == model.num_writing_layers:
            x = forward.keep_only_logit_rows(x)
        layer_state = states[owners[i]]
        if layer.kv_source is not None:
            layer_state = (states[layer.kv_source][0], *layer_state[1:])
        if i == model.num_writing_layers - 1 and _can_skip_feed_forward(plan, shape, i):
            mixer, feed_forward = layer.split_before_feed_forward()
            x, mixer_state = forward.layer(i, x, layer_state[:1], mixer)
            x, _ = forward.layer(i, forward.keep_only_logit_rows(x), layer_state[1:], feed_forward)
            states[i] = (*mixer_state, *layer_state[1:])
        else:
            x, states[owners[i]] = forward.layer(i, x, layer_state)
    if model.has_mtp_layer:
        states[last] = _update_mtp_layer(forward, embedded, x, states[last])
    return forward.head(x), list(states.values())


def _can_skip_feed_forward(plan: ModelPlan, shape: StepShape, i: int) -> bool:
    """Whether layer i, the last with a state, runs its other blocks only for the logits' rows.

    That saves a few percent of a prefill. On a GPU it would add kernels to compile to every step.
    """
    model = plan.model
    if plan.kernels.on_gpu or model.pooling_head or i < model.num_deepstack_layers:
        return False
    _, rest = model.layers[i].split_before_feed_forward()
    return shape.logit_rows < shape.tokens and bool(rest.blocks) and not rest.has_state


def _update_mtp_layer(
    forward: Forward, embedded: jax.Array, x: jax.Array, state: LayerState
) -> LayerState:
    """Runs the MTP layer only for its state. x is the result of the last main layer."""
    hidden = forward.normed(x, OUTPUT_NORM)
    previous_hidden = mtp.hidden_before_each_token(hidden, state[0], forward.batch)
    _, state = _mtp_layer(forward, embedded, previous_hidden, state)
    return mtp.with_step_hidden(state[0], hidden, forward.batch), *state[1:]


def _draft_with_mtp_layer(
    forward: Forward, embedded: jax.Array, state: LayerState
) -> tuple[jax.Array, LayerState]:
    """Runs the MTP layer alone, on one token of each sequence, for the logits of the next."""
    norm = forward.model.layer_prefix(len(forward.model.layers) - 1) + MTP_HEAD_NORM
    if f"{norm}.weight" not in forward.weights:
        norm = OUTPUT_NORM
    previous_hidden = mtp.hidden_before_each_sequence(state[0], forward.batch)
    x, state = _mtp_layer(forward, embedded, previous_hidden, state)
    input_state = mtp.with_draft_hidden(state[0], forward.normed(x, norm), forward.batch)
    return forward.head(x, norm), (input_state, *state[1:])


def _mtp_layer(
    forward: Forward, embedded: jax.Array, previous_hidden: jax.Array, state: LayerState
) -> tuple[jax.Array, LayerState]:
    x = jnp.concatenate([embedded, previous_hidden], 1)
    return forward.layer(len(forward.model.layers) - 1, x, state)


def input_specs(plan: ModelPlan, shape: StepShape) -> list[jax.ShapeDtypeStruct]:
    """The shapes of a step's `packed_batch` and `last_sampled`."""
    capacity = plan.capacity
    sizes = (packed_size(shape, capacity.pages_per_sequence), capacity.steps[-1].logit_rows)
    return [jax.ShapeDtypeStruct((size,), jnp.int32) for size in sizes]
