"""A network's weights, cache and compiled steps, on its devices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from llmdeploy.arch.config import EMBEDDING
from llmdeploy.plans.plan import ModelPlan, StepShape
from llmdeploy.runner import batch
from llmdeploy.runner.batch import StateCopy
from llmdeploy.runner.cluster import COPY, Peers
from llmdeploy.runner.lowering import lowered_step
from llmdeploy.runner.sites import Sites
from llmdeploy.runner.stages import Schedule, Staged
from llmdeploy.runner.state_copy import copy_state
from llmdeploy.runner.step import State, held_parts, part_spec, state_specs, step

_LOGIT_ROWS = 64


def placed_weights(sites: Sites) -> dict[str, Any]:
    network = sites.plan
    return {
        name: sites.placed(
            part_spec(network, stored, part),
            network.tensors[stored].site,
            network.tensors[stored].pinned,
        )
        for name, (stored, part) in held_parts(network).items()
    }


def placed_state(sites: Sites) -> State:
    return list(map(sites.placed, state_specs(sites.plan), sites.plan.layer_sites))


def trace_step(sites: Sites, shape: StepShape) -> Schedule:
    """Needs only shapes, so the devices may be ones that this machine lacks."""
    network, capacity = sites.plan, sites.plan.capacity
    sizes = batch.packed_size(shape, capacity.pages_per_sequence), capacity.steps[-1].logit_rows
    inputs = [jax.ShapeDtypeStruct((size,), jnp.int32) for size in sizes]
    function, start = partial(step, network, sites.ops, shape), network.tensors[EMBEDDING].site
    return sites.trace(function, placed_weights(sites), placed_state(sites), *inputs, start=start)


def stage_step(sites: Sites, shape: StepShape) -> Staged:
    return sites.staged(trace_step(sites, shape))


def lowers_in_workers(network: ModelPlan) -> bool:
    """CPU steps are quick to lower, and there a worker's memory would come out of the model's."""
    return network.kernels.on_gpu


class ModelRunner:
    def __init__(self, sites: Sites, pool: Executor, peers: Peers) -> None:
        """Starts compiling in `pool`. It can run once its `jobs` are done and it has weights."""
        self.sites, self.plan, self.peers = sites, sites.plan, peers
        self.weights: list[Any] = []
        self._nothing_drawn = np.zeros(self.plan.capacity.steps[-1].logit_rows, np.int32)
        shapes = list(self.plan.capacity.steps)
        if self.plan.model.layers[-1].drafts_from:
            sizes = sorted({shape.sequences for shape in shapes})
            shapes += [StepShape(tokens=n, sequences=n, logit_rows=n, mtp=True) for n in sizes]
        self.shapes = [*shapes, self.logit_shape]
        self._staging: dict[StepShape, Future[Staged]] = {}
        for shape in reversed(shapes):  # the largest takes longest
            if lowers_in_workers(self.plan):
                self._staging[shape] = pool.submit(self._from_worker, shape, pool)
            else:
                self._staging[shape] = Future()
                self._staging[shape].set_result(_compiling(stage_step(sites, shape), pool))
        copy = jax.ShapeDtypeStruct((len(StateCopy()),), jnp.int32)
        arguments = (), placed_state(sites), copy
        copying = sites.trace(
            partial(copy_state, self.plan), *arguments, start=self.plan.layer_sites[0]
        )
        self._copy = _compiling(sites.staged(copying), pool)

    def _from_worker(self, shape: StepShape, pool: Executor) -> Staged:
        return _compiling(self.sites.staged(lowered_step(self.sites, shape, pool)), pool)

    def set_weights(self, weights: dict[str, Any]) -> None:
        self.weights = jax.tree.leaves(weights, lambda leaf: leaf is None)

    @cached_property
    def steps(self) -> dict[StepShape, Staged]:
        """From the smallest up. It waits until all are lowered."""
        return {shape: self._staging[shape].result() for shape in self.shapes[:-1]}

    @property
    def jobs(self) -> list[Future[jax.stages.Compiled]]:
        return [
            job for each in (*self.steps.values(), self._copy) for job in each.compiled.values()
        ]

    @cached_property
    def state(self) -> list[Any]:
        def allocate(site: str, own: Any, _: int, place: Any) -> jax.Array:
            with jax.default_device(*place.device_set):
                return jax.device_put(self.sites.ops(site).allocate(own), place)

        layers = zip(state_specs(self.plan), self.plan.layer_sites, strict=True)
        return [
            self.sites.assembled(self.sites.placed(own, site), partial(allocate, site, own))
            for specs, site in layers
            for own in jax.tree.leaves(specs)
        ]

    def shape_for(self, runs: Sequence[batch.SequenceChunk], drafting: bool = False) -> StepShape:
        tokens, rows = sum(run.num_tokens for run in runs), sum(run.logit_rows for run in runs)
        image_embed_dim = any(run.image_columns for run in runs)
        suited = (
            s
            for s in self.steps
            if s.mtp == drafting and (s.image_embed_dim or not image_embed_dim)
        )
        return next(
            s
            for s in suited
            if s.tokens >= tokens and s.sequences >= len(runs) and s.logit_rows >= rows
        )

    def forward(
        self, shape: StepShape, runs: Sequence[batch.SequenceChunk], drawn: jax.Array | None = None
    ) -> jax.Array:
        """Starts a step. The result holds the logits of the runs' rows."""
        return self.run(
            shape, batch.pack(runs, shape, self.plan.capacity.pages_per_sequence), drawn
        )

    def run(self, shape: StepShape, packed: np.ndarray, drawn: jax.Array | None = None) -> Any:
        staged = self.steps.get(shape) or self._logit_step
        self.peers.broadcast(self.shapes.index(shape), packed)
        with self.peers.needed():
            (logits,) = staged(
                self.weights, self.state, packed, self._nothing_drawn if drawn is None else drawn
            )
        return logits.addressable_data(0) if self.plan.model.tp_size > 1 else logits

    def copy(self, copy: StateCopy) -> None:
        self.peers.broadcast(COPY, fields := np.array(copy, np.int32))
        self._copy([], self.state, fields)

    def scratch(self) -> Counter[Sharding]:
        return reduce(or_, (staged.scratch() for staged in (*self.steps.values(), self._copy)))

    @property
    def logit_shape(self) -> StepShape:
        """A step with the logits of every token. It is compiled when first used."""
        rows = min(_LOGIT_ROWS, self.plan.capacity.steps[-1].tokens)
        return StepShape(tokens=rows, sequences=1, logit_rows=rows)

    @cached_property
    def _logit_step(self) -> Staged:
        with ThreadPoolExecutor(1) as pool:
            return _compiling(stage_step(self.sites, self.logit_shape), pool)


def _compiling(staged: Staged, pool: Executor) -> Staged:
    staged.compile(pool)
    return staged
