"""Lists the operations that a plan's steps and its projector call on GPUs, by tracing them."""

from functools import cache, partial

import jax

from llmdeploy.layers.tensor_parallel import TP_AXIS
from llmdeploy.ops.interface import Ops
from llmdeploy.plans.capacity import StepShape
from llmdeploy.plans.model_plan import ModelPlan, ProjectorPlan
from llmdeploy.plans.sites import CPU
from llmdeploy.runner.array_specs import state_specs, weight_specs
from llmdeploy.runner.encoder_steps import trace_encoder_steps
from llmdeploy.runner.kernel_check.op_call import OpCall
from llmdeploy.runner.kernel_check.recorder import CallRecorder
from llmdeploy.runner.step import input_specs, step


def step_calls(plan: ModelPlan, shape: StepShape) -> list[OpCall]:
    """Returns the calls in the order in which they run. In tensor parallel, they are one GPU's."""
    recorder = CallRecorder()

    @cache
    def ops_at(site: str) -> Ops:
        return recorder.stand_in_ops(plan.kernels_at(site), record=site != CPU)

    trace = jax.make_jaxpr(
        partial(step, plan, ops_at, shape), axis_env=[(TP_AXIS, plan.model.tp_size)]
    )
    traced = trace(weight_specs(plan), state_specs(plan), *input_specs(plan, shape))
    return recorder.calls_in(traced.jaxpr)


def projector_calls(projector: ProjectorPlan) -> list[OpCall]:
    """Returns the calls that encode one chunk of patches, with each kind of layer once."""
    if projector.site == CPU:
        return []
    recorder = CallRecorder()
    ops = recorder.stand_in_ops(projector.kernels)
    list(trace_encoder_steps(projector, ops))
    return recorder.calls
