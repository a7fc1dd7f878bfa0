"""What recurrent blocks share: their convolution, and how they undo rejected draft tokens.

A recurrent state cannot be rolled back, so draft tokens leave it as it was. Their inputs are kept
as pending, and the next step first applies those of the accepted ones.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import lax

from llmdeploy.arch.block import Block
from llmdeploy.layers.batch import ForwardBatch, SequenceMetadata
from llmdeploy.layers.scope import BlockState, Scope
from llmdeploy.ops.interface import Ops, XlaOps
from pallas_kernels.conv_form import ConvForm
from pallas_kernels.operands import SequenceTable, last_rows, store_by_slot

# An operation such as `delta_rule`: (*inputs, states, sequences=...) to its output and new states.
Recurrence = Callable[..., tuple[jax.Array, jax.Array]]


def metadata(block: Block, batch: ForwardBatch, ops: Ops) -> SequenceMetadata:
    return batch.sequence_metadata


def convolve(scope: Scope, x: jax.Array, name: str, form: ConvForm) -> jax.Array:
    """Convolves with `name.weight` and any `name.bias`, and updates the state "conv"."""
    weight, bias = f"{name}.weight", f"{name}.bias"
    # A kernel needs its weights and the state at one site. Plain XLA can be cut between them.
    is_apart = any(tensor in (weight, bias) for tensor, _ in scope.layer_ops.elsewhere)
    y, scope.state["conv"] = (XlaOps() if is_apart else scope.ops).convolve(
        x,
        scope.weights[weight],
        scope.state["conv"],
        form,
        scope.metadata.sequences,
        scope.weights.get(bias),
    )
    return y


def advance(
    scope: Scope, recurrence: Recurrence, inputs: Sequence[jax.Array], **output_options: jax.Array
) -> jax.Array:
    """Runs the step's tokens through a recurrence, and updates the state "recurrent".

    `inputs` have a row for each token, and are all that the state depends on. `output_options` are
    further arguments, which change only the output.
    """
    state = scope.state
    sequences = scope.metadata.sequences
    if "pending" in state:
        drafts, accepted = _accepted_drafts(scope, [x.shape[1:] for x in inputs])
        _, state["recurrent"] = recurrence(*drafts, state["recurrent"], sequences=accepted)
        max_drafts = state["pending"].shape[1]
        rows = [last_rows(x.reshape(len(x), -1), sequences, max_drafts) for x in inputs]
        state["pending"] = store_by_slot(state["pending"], sequences, jnp.concatenate(rows, 2))
    y, state["recurrent"] = recurrence(
        *inputs, state["recurrent"], sequences=sequences, **output_options
    )
    return y


def _accepted_drafts(
    scope: Scope, shapes: Sequence[tuple[int, ...]]
) -> tuple[list[jax.Array], SequenceTable]:
    """The pending inputs of the previous step, and a table of those that were accepted."""
    metadata: SequenceMetadata = scope.metadata
    _, max_drafts, row_size = scope.state["pending"].shape
    slot = metadata.sequences.table[:, 3]
    rows = scope.state["pending"][slot].reshape(-1, row_size)
    parts = jnp.split(rows, list(accumulate(map(math.prod, shapes[:-1]))), 1)
    inputs = [part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]
    # A sequence's draft fills the end of its entry: the accepted tokens, then the rejected ones.
    entry_end = (jnp.arange(len(slot)) + 1) * max_drafts
    first_accepted = entry_end - metadata.sequences.num_rejected - metadata.num_accepted
    past_the_start = jnp.ones_like(slot)  # position 0 would clear the state
    table = jnp.stack([first_accepted, metadata.num_accepted, past_the_start, slot], 1)
    return inputs, replace(metadata.sequences, table=table, num_kept=None)


def after_state_is_written(scope: Scope, x: jax.Array) -> jax.Array:
    """Returns x unchanged, but makes it depend on any state that plain XLA writes.

    XLA for the CPU ignores barriers. It would write every layer's state at the end of the step,
    and keep the layers' activations alive until then.
    """
    if not isinstance(scope.ops, XlaOps) and "pending" not in scope.state:
        return x  # a fused kernel writes its state along with its output
    return lax.platform_dependent(x, cpu=partial(_depend_on, scope.state), default=lambda x: x)


def _depend_on(state: BlockState, x: jax.Array) -> jax.Array:
    first_values = sum(array[(0,) * array.ndim] for array in state.values())
    return jnp.minimum(x, jnp.where(first_values > 0, jnp.inf, jnp.finfo(x.dtype).max))
