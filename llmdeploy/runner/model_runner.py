"""A language model on its devices: its weights, its KV cache and its compiled steps."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from llmdeploy.plans.capacity import StepShape
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.runner.array_specs import placed_state_specs, placed_weight_specs
from llmdeploy.runner.batch import SequenceChunk, pack
from llmdeploy.runner.cache_copier import CacheCopier
from llmdeploy.runner.cache_copy import CacheCopy
from llmdeploy.runner.cluster import CACHE_COPY_COMMAND, Peers
from llmdeploy.runner.loader import allocate_state
from llmdeploy.runner.lowering import load_lowered_step
from llmdeploy.runner.sites import Sites
from llmdeploy.runner.staged_function import Schedule, StagedFunction
from llmdeploy.runner.step import input_specs, step


def trace_step(sites: Sites[ModelPlan], shape: StepShape) -> Schedule:
    """Needs only shapes, so the devices may be ones that this machine lacks."""
    plan = sites.plan
    return sites.trace(
        partial(step, plan, sites.ops, shape),
        placed_weight_specs(sites),
        placed_state_specs(sites),
        *input_specs(plan, shape),
        start=plan.embedding_site,
    )


def stage_step(sites: Sites[ModelPlan], shape: StepShape) -> StagedFunction:
    return sites.prepare(trace_step(sites, shape))


class ModelRunner:
    def __init__(self, sites: Sites[ModelPlan], pool: Executor, peers: Peers) -> None:
        """Starts compiling in `pool`. It can run once its `jobs` are done and it has weights."""
        self.sites = sites
        self.plan = plan = sites.plan
        self.peers = peers
        self.weights: list[Any] = []
        # Other hosts are told which step to run by its index here.
        self.shapes = [*plan.step_shapes, plan.all_logits_shape]
        self._no_tokens_sampled = np.zeros(plan.capacity.steps[-1].logit_rows, np.int32)
        self._lowering: dict[StepShape, Future[StagedFunction]] = {}
        for shape in reversed(plan.step_shapes):  # the largest takes longest
            if plan.lowers_in_workers:
                self._lowering[shape] = pool.submit(self._lower_in_worker, shape, pool)
            else:
                self._lowering[shape] = Future()
                self._lowering[shape].set_result(_start_compiling(stage_step(sites, shape), pool))
        self.copier = CacheCopier(sites, pool)

    def _lower_in_worker(self, shape: StepShape, pool: Executor) -> StagedFunction:
        return _start_compiling(
            self.sites.prepare(load_lowered_step(self.sites, shape, pool)), pool
        )

    def set_weights(self, weights: dict[str, Any]) -> None:
        """A weight that another host holds is None, and keeps its place in the list."""
        self.weights = jax.tree.leaves(weights, is_leaf=lambda leaf: leaf is None)

    @cached_property
    def state(self) -> list[Any]:
        """The arrays of all layers' state, flat. Each step replaces them in this list."""
        return jax.tree.leaves(allocate_state(self.sites), is_leaf=lambda leaf: leaf is None)

    @cached_property
    def steps(self) -> dict[StepShape, StagedFunction]:
        """From the smallest up. It waits until all are lowered."""
        return {shape: self._lowering[shape].result() for shape in self.plan.step_shapes}

    @property
    def jobs(self) -> list[Future[jax.stages.Compiled]]:
        """The compilations that start-up must wait for."""
        functions = (*self.steps.values(), *self.copier.functions)
        return [job for staged in functions for job in staged.compiled.values()]

    def shape_for(self, chunks: Sequence[SequenceChunk], mtp: bool = False) -> StepShape:
        """The smallest compiled step that holds the batch."""
        tokens = sum(chunk.num_tokens for chunk in chunks)
        logit_rows = sum(chunk.logit_rows for chunk in chunks)
        has_images = any(chunk.image_columns for chunk in chunks)
        return next(
            shape
            for shape in self.steps
            if shape.mtp == mtp
            and shape.tokens >= tokens
            and shape.sequences >= len(chunks)
            and shape.logit_rows >= logit_rows
            and (shape.image_embed_dim or not has_images)
        )

    def forward(
        self, shape: StepShape, chunks: Sequence[SequenceChunk], last_sampled: Any = None
    ) -> jax.Array:
        """Starts a step. The result holds the logits of the chunks' rows, in order."""
        packed_batch = pack(chunks, shape, self.plan.capacity.pages_per_sequence)
        return self.run(shape, packed_batch, last_sampled)

    def run(self, shape: StepShape, packed_batch: np.ndarray, last_sampled: Any = None) -> Any:
        staged = self.steps.get(shape) or self._all_logits_step
        if last_sampled is None:
            last_sampled = self._no_tokens_sampled
        self.peers.broadcast(self.shapes.index(shape), packed_batch)
        with self.peers.reporting_lost_peer():
            (logits,) = staged(self.weights, self.state, packed_batch, last_sampled)
        # Under tensor parallelism every device has all the logits, and the first one samples.
        return logits.addressable_data(0) if self.plan.model.tp_size > 1 else logits

    def copy(self, copy: CacheCopy) -> None:
        self.peers.broadcast(CACHE_COPY_COMMAND, copy.pack())
        self.copier.run(self.state, copy)

    def scratch(self) -> Counter[Sharding]:
        """XLA's own count of the most that any step needs, in each place."""
        peak: Counter[Sharding] = Counter()
        for staged in (*self.steps.values(), *self.copier.functions):
            peak |= staged.scratch_bytes()
        return peak

    @cached_property
    def _all_logits_step(self) -> StagedFunction:
        with ThreadPoolExecutor(1) as pool:
            return _start_compiling(stage_step(self.sites, self.plan.all_logits_shape), pool)


def _start_compiling(staged: StagedFunction, pool: Executor) -> StagedFunction:
    staged.compile(pool)
    return staged
