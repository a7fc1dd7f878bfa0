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

from llmdeploy.engine import batch
from llmdeploy.engine.cluster import COPY, Peers
from llmdeploy.engine.copying import copy_state
from llmdeploy.engine.lowering import lowered_step
from llmdeploy.engine.pages import Copy
from llmdeploy.engine.schedule import Schedule, Staged
from llmdeploy.engine.sites import Sites
from llmdeploy.engine.step import State, held_parts, part_spec, state_specs, step
from llmdeploy.models.description import EMBEDDING
from llmdeploy.planner.plan import Network, StepShape

_LOGIT_ROWS = 64


def placed_weights(sites: Sites) -> dict[str, Any]:
    network = sites.network
    return {
        name: sites.placed(
            part_spec(network, stored, part),
            network.tensors[stored].site,
            network.tensors[stored].pinned,
        )
        for name, (stored, part) in held_parts(network).items()
    }


def placed_state(sites: Sites) -> State:
    return list(map(sites.placed, state_specs(sites.network), sites.network.layer_sites))


def trace_step(sites: Sites, shape: StepShape) -> Schedule:
    """Needs only shapes, so the devices may be ones that this machine lacks."""
    network, capacity = sites.network, sites.network.capacity
    sizes = batch.packed_size(shape, capacity.pages_per_sequence), capacity.steps[-1].rows
    inputs = [jax.ShapeDtypeStruct((size,), jnp.int32) for size in sizes]
    function, start = partial(step, network, sites.ops, shape), network.tensors[EMBEDDING].site
    return sites.trace(function, placed_weights(sites), placed_state(sites), *inputs, start=start)


def stage_step(sites: Sites, shape: StepShape) -> Staged:
    return sites.staged(trace_step(sites, shape))


def lowers_in_workers(network: Network) -> bool:
    """CPU steps are quick to lower, and there a worker's memory would come out of the model's."""
    return network.kernels.on_gpu


class Program:
    def __init__(self, sites: Sites, pool: Executor, peers: Peers) -> None:
        """Starts compiling in `pool`. It can run once its `jobs` are done and it has weights."""
        self.sites, self.network, self.peers = sites, sites.network, peers
        self.weights: list[Any] = []
        self._nothing_drawn = np.zeros(self.network.capacity.steps[-1].rows, np.int32)
        shapes = list(self.network.capacity.steps)
        if self.network.model.layers[-1].drafts_from:
            sizes = sorted({shape.sequences for shape in shapes})
            shapes += [StepShape(tokens=n, sequences=n, rows=n, drafting=True) for n in sizes]
        self.shapes = [*shapes, self.logit_shape]
        self._staging: dict[StepShape, Future[Staged]] = {}
        for shape in reversed(shapes):  # the largest takes longest
            if lowers_in_workers(self.network):
                self._staging[shape] = pool.submit(self._from_worker, shape, pool)
            else:
                self._staging[shape] = Future()
                self._staging[shape].set_result(_compiling(stage_step(sites, shape), pool))
        copy = jax.ShapeDtypeStruct((len(Copy()),), jnp.int32)
        arguments = (), placed_state(sites), copy
        copying = sites.trace(
            partial(copy_state, self.network), *arguments, start=self.network.layer_sites[0]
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

        layers = zip(state_specs(self.network), self.network.layer_sites, strict=True)
        return [
            self.sites.assembled(self.sites.placed(own, site), partial(allocate, site, own))
            for specs, site in layers
            for own in jax.tree.leaves(specs)
        ]

    @property
    def runs_ahead(self) -> bool:
        """Whether a step can be queued behind one whose tokens the host has not seen."""
        return (
            self.network.kernels.on_gpu and not self.network.split and len(self.network.sites) == 1
        )

    def shape_for(self, runs: Sequence[batch.Run], drafting: bool = False) -> StepShape:
        tokens, rows = sum(run.count for run in runs), sum(run.rows for run in runs)
        pictured = any(run.columns for run in runs)
        suited = (s for s in self.steps if s.drafting == drafting and (s.pictured or not pictured))
        return next(
            s for s in suited if s.tokens >= tokens and s.sequences >= len(runs) and s.rows >= rows
        )

    def forward(
        self, shape: StepShape, runs: Sequence[batch.Run], drawn: jax.Array | None = None
    ) -> jax.Array:
        """Starts a step. The result holds the logits of the runs' rows."""
        return self.run(
            shape, batch.pack(runs, shape, self.network.capacity.pages_per_sequence), drawn
        )

    def run(self, shape: StepShape, packed: np.ndarray, drawn: jax.Array | None = None) -> Any:
        staged = self.steps.get(shape) or self._logit_step
        self.peers.announce(self.shapes.index(shape), packed)
        with self.peers.needed():
            (logits,) = staged(
                self.weights, self.state, packed, self._nothing_drawn if drawn is None else drawn
            )
        return logits.addressable_data(0) if self.network.model.devices > 1 else logits

    def copy(self, copy: Copy) -> None:
        self.peers.announce(COPY, fields := np.array(copy, np.int32))
        self._copy([], self.state, fields)

    def scratch(self) -> Counter[Sharding]:
        return reduce(or_, (staged.scratch() for staged in (*self.steps.values(), self._copy)))

    @property
    def logit_shape(self) -> StepShape:
        """A step with the logits of every token. It is compiled when first used."""
        rows = min(_LOGIT_ROWS, self.network.capacity.steps[-1].tokens)
        return StepShape(tokens=rows, sequences=1, rows=rows)

    @cached_property
    def _logit_step(self) -> Staged:
        with ThreadPoolExecutor(1) as pool:
            return _compiling(stage_step(self.sites, self.logit_shape), pool)


def _compiling(staged: Staged, pool: Executor) -> Staged:
    staged.compile(pool)
    return staged
