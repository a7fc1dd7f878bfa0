"""A Plan's weights, cache and compiled steps, on its device."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from llmdeploy.engine import batch
from llmdeploy.engine.step import state_specs, step, weight_specs
from llmdeploy.ops.interface import Ops, select
from llmdeploy.planner.plan import Plan, StepShape
from llmdeploy.progress import stage

_LOGIT_ROWS = 64


def trace_step(
    plan: Plan, ops: Ops, shape: StepShape, device: jax.Device, *, every_logit: bool = False
) -> jax.stages.Traced:
    """Needs only shapes, so `device` may be one that this machine lacks."""
    size = batch.packed_size(shape, plan.capacity.pages_per_sequence)
    specs = weight_specs(plan), state_specs(plan), jax.ShapeDtypeStruct((size,), jnp.int32)
    place = jax.sharding.make_single_device_sharding(device)
    placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), specs)
    traced = partial(step, plan, ops, shape, every_logit)
    return jax.jit(traced, donate_argnums=1, compiler_options=ops.compiler_options).trace(*placed)


class Program:
    def __init__(self, plan: Plan, device: jax.Device, weights: dict[str, Any]) -> None:
        self.plan, self._device, self.weights = plan, device, weights
        self._ops = select(plan.kernels)
        self.steps = self._compile()
        with jax.default_device(device):
            self.state = jax.tree.map(self._ops.allocate, state_specs(plan))
        for shape, compiled in self.steps.items():  # a first run loads code and builds graphs
            self._run(compiled, shape, []).block_until_ready()

    def _compile(self) -> dict[StepShape, jax.stages.Compiled]:
        shapes = self.plan.capacity.steps
        # GPU steps are slow to compile. On the CPU, the memory of several at once matters more.
        workers = 1 if self._device.platform == "cpu" else self.plan.kernels.threads
        with stage("Compiling", len(shapes)) as advance, ThreadPoolExecutor(workers) as pool:
            jobs = {}
            for shape in shapes:
                lowered = trace_step(self.plan, self._ops, shape, self._device).lower()
                jobs[shape] = pool.submit(lowered.compile)
                jobs[shape].add_done_callback(lambda _: advance(1))
            return {shape: job.result() for shape, job in jobs.items()}

    @property
    def runs_ahead(self) -> bool:
        """Whether `launch` returns before the step is done."""
        return self._device.platform != "cpu"

    def launch(self, runs: Sequence[batch.Run]) -> jax.Array:
        """Starts a step. The result holds the next token of each run."""
        tokens = sum(len(run.tokens) for run in runs)
        shape = next(s for s in self.steps if s.tokens >= tokens and s.sequences >= len(runs))
        return self._run(self.steps[shape], shape, runs)

    def logits(self, run: batch.Run) -> np.ndarray:
        """Runs up to `logit_rows` tokens, and returns the logits after each."""
        return np.asarray(self._run(*self._logit_step, [run]))[: len(run.tokens)]

    @property
    def logit_rows(self) -> int:
        return min(_LOGIT_ROWS, self.plan.capacity.steps[-1].tokens)

    @cached_property
    def _logit_step(self) -> tuple[jax.stages.Compiled, StepShape]:
        shape = StepShape(tokens=self.logit_rows, sequences=1)
        traced = trace_step(self.plan, self._ops, shape, self._device, every_logit=True)
        return traced.lower().compile(), shape

    def _run(
        self, compiled: jax.stages.Compiled, shape: StepShape, runs: Sequence[batch.Run]
    ) -> jax.Array:
        packed = batch.pack(runs, shape, self.plan.capacity.pages_per_sequence)
        result, self.state = compiled(self.weights, self.state, packed)
        return result
