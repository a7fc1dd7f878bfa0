"""Lists the operations that a plan's steps and its projector call on GPUs, by tracing them."""

from __future__ import annotations

from functools import cache, partial
from typing import Any, cast

import jax
import jax.numpy as jnp

from llmdeploy.layers.scope import AXIS
from llmdeploy.ops.interface import Ops
from llmdeploy.plans.plan import CPU, ModelPlan, ProjectorPlan, StepShape
from llmdeploy.runner import batch
from llmdeploy.runner.image_encoder import projector_specs, traced_blocks
from llmdeploy.runner.kernel_check.op_call import OpCall
from llmdeploy.runner.kernel_check.recorder import CallRecorder
from llmdeploy.runner.step import state_specs, step, weight_specs
from pallas_kernels.operands import KVCache


def step_calls(plan: ModelPlan, shape: StepShape) -> list[OpCall]:
    """Returns the calls in the order in which they run. In tensor parallel, they are one GPU's."""
    recorder = CallRecorder()

    @cache
    def ops_at(site: str) -> Ops:
        return recorder.stand_in_ops(plan.kernels_at(site), record=site != CPU)

    capacity = plan.capacity
    packed_size = batch.packed_size(shape, capacity.pages_per_sequence)
    packed_batch = jax.ShapeDtypeStruct((packed_size,), jnp.int32)
    sampled_tokens = jax.ShapeDtypeStruct((capacity.steps[-1].logit_rows,), jnp.int32)
    trace = jax.make_jaxpr(
        partial(step, plan, ops_at, shape), axis_env=[(AXIS, plan.model.tp_size)]
    )
    traced = trace(weight_specs(plan), state_specs(plan), packed_batch, sampled_tokens)
    return recorder.calls_in(traced.jaxpr)


def projector_calls(projector: ProjectorPlan) -> list[OpCall]:
    """Returns the calls that encode one chunk of patches, with each kind of layer once."""
    if projector.site == CPU:
        return []
    recorder = CallRecorder()
    ops = recorder.stand_in_ops(projector.kernels)
    pages = cast(Any, jax.ShapeDtypeStruct(*projector.cache_shape))
    kv_cache = KVCache(projector.cache_type, pages)
    list(traced_blocks(projector, ops, projector_specs(projector), kv_cache))
    return recorder.calls
