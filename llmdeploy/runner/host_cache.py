"""The KV cache's second tier: copies of the pool's pages, in host memory.

Each host keeps the shards of its own GPUs. Pages travel in batches, and a thread stores those that
leave a GPU, so that the next step need not wait for them.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from itertools import batched
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.runner.array_specs import flat_state_specs, placed_state_specs
from llmdeploy.runner.sites import Sites

# The batches in flight are on the GPU too, within the slack that the planner leaves there.
_BATCH_BYTES = 32 << 20
_MAX_BATCHES_IN_FLIGHT = 2
_MAX_BATCH_PAGES = 16


class HostCache:
    def __init__(self, sites: Sites[ModelPlan], pool: Executor) -> None:
        """Starts compiling in `pool`. The system commits the memory only as pages are stored."""
        plan = sites.plan
        self._sites = sites
        self._batch_pages = max(1, min(_MAX_BATCH_PAGES, _BATCH_BYTES // plan.page_bytes))
        specs = flat_state_specs(plan)
        self._state_indices = [index for index, spec in enumerate(specs) if spec.in_pool]
        all_arrays = jax.tree.leaves(placed_state_specs(sites))
        arrays = [all_arrays[index] for index in self._state_indices]
        self._batch_specs = [
            array.update(shape=(array.sharding.num_devices * self._batch_pages, *array.shape[1:]))
            for array in arrays
        ]
        # For each of the pool's arrays, the stored pages of each of its devices on this host.
        self._stores = [
            {
                device: np.empty((plan.capacity.host_cache_pages, *array.shape[1:]), array.dtype)
                for device in array.sharding.addressable_devices
            }
            for array in arrays
        ]

        pages = jax.ShapeDtypeStruct((self._batch_pages,), jnp.int32)
        start = plan.layer_sites[0]
        batch = self._batch_specs
        self._gather = sites.prepare(sites.trace(_gather, arrays, (), pages, start=start))
        self._scatter = sites.prepare(sites.trace(_scatter, batch, arrays, pages, start=start))
        self.functions = [self._gather, self._scatter]
        for function in self.functions:
            function.compile(pool)
        self._thread = ThreadPoolExecutor(1, "llmdeploy-host-cache")
        self._in_flight: deque[Future[None]] = deque()

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for stores in self._stores for store in stores.values())

    def store(self, state: list[Any], pages: Sequence[int], host_pages: Sequence[int]) -> None:
        arrays = [state[index] for index in self._state_indices]
        for sources, targets in self._batches(pages, host_pages):
            self._wait_until_in_flight(_MAX_BATCHES_IN_FLIGHT - 1)
            batch = self._gather(arrays, [], sources)
            self._in_flight.append(self._thread.submit(self._store_batch, batch, targets))

    def load(self, state: list[Any], host_pages: Sequence[int], pages: Sequence[int]) -> None:
        """Replaces the pool's arrays in `state`."""
        self._wait_until_in_flight(0)
        arrays = [state[index] for index in self._state_indices]
        for sources, targets in self._batches(host_pages, pages):
            batch = [
                self._sites.assemble_shards(spec, partial(_load_shard, stores, sources))
                for spec, stores in zip(self._batch_specs, self._stores, strict=True)
            ]
            jax.block_until_ready(arrays)  # or else the batches could pile up on the GPU
            self._scatter(batch, arrays, targets)
        for index, array in zip(self._state_indices, arrays, strict=True):
            state[index] = array

    def _batches(
        self, sources: Sequence[int], targets: Sequence[int]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A short batch is filled up by repeating its copies."""
        for pairs in batched(zip(sources, targets, strict=True), self._batch_pages, strict=False):
            filled = np.resize(np.array(pairs, np.int32), (self._batch_pages, 2))
            yield filled[:, 0].copy(), filled[:, 1].copy()

    def _store_batch(self, batch: list[Any], targets: np.ndarray) -> None:
        shards = [
            (stores[shard.device], shard.data)
            for array, stores in zip(batch, self._stores, strict=True)
            if stores
            for shard in array.addressable_shards
        ]
        # `device_get` starts all the copies before it waits for the first.
        values = jax.device_get([data for _, data in shards])
        for (store, _), pages in zip(shards, values, strict=True):
            store[targets] = pages

    def _wait_until_in_flight(self, num_batches: int) -> None:
        while len(self._in_flight) > num_batches:
            self._in_flight.popleft().result()


def _load_shard(
    stores: dict[jax.Device, np.ndarray], sources: np.ndarray, rank: int, place: Sharding
) -> jax.Array:
    (device,) = place.device_set
    return jax.device_put(stores[device][sources], place)


# These two are staged like steps. What they write stands in the place of a step's state.


def _gather(arrays: list[jax.Array], no_state: Any, pages: jax.Array) -> tuple[tuple[()], Any]:
    return (), [array[pages] for array in arrays]


def _scatter(
    batch: list[jax.Array], arrays: list[jax.Array], pages: jax.Array
) -> tuple[tuple[()], Any]:
    return (), [array.at[pages].set(values) for array, values in zip(arrays, batch, strict=True)]
