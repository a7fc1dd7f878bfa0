"""Streams a model's weights into the layouts that its kernels read, and allocates its state."""

import math
import mmap
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from llmdeploy.arch.tensors import TensorSpec, Weight
from llmdeploy.checkpoint.folders import Folder
from llmdeploy.checkpoint.header import Header
from llmdeploy.checkpoint.tensor_data import TensorReader, dequantize_to_float32
from llmdeploy.errors import InputError
from llmdeploy.plans.model_plan import PlacedModel
from llmdeploy.progress import progress_stage
from llmdeploy.runner.adapter_weights import AdapterWeights
from llmdeploy.runner.array_specs import (
    State,
    all_weights,
    placed_weight_specs,
    state_specs,
    weight_spec,
)
from llmdeploy.runner.sites import Sites
from llmdeploy.runner.weight_rows import ReadRows, array_rows, random_rows, stored_rows
from llmdeploy.spec.machine import usable_threads
from pallas_kernels.arithmetic import round_up
from pallas_kernels.layout import pack_rows
from pallas_kernels.matrix import Matrix

_PIECE_BYTES = 1 << 21  # that one thread repacks at once: enough to seldom wait for the GIL
_DISTINCT_RANDOM_BYTES = 1 << 23
_ALIGNMENT = 64  # what XLA needs to use host memory in place


def load_weights(
    sites: Sites[PlacedModel], stored: tuple[Folder, Header] | None, label: str = "Loading weights"
) -> dict[str, Any]:
    """Without a stored model, the weights are random. A weight that another host holds is None."""
    plan = sites.plan
    total_bytes = sum(tensor.total_bytes for tensor in plan.tensors.values())
    with ExitStack() as stack:
        file = None
        if stored:
            _check_unchanged(plan, stored[1])
            file = _Files(
                header=stored[1],
                reader=stack.enter_context(TensorReader(*stored)),
                adapters=stack.enter_context(AdapterWeights(plan, stored[1])),
            )
        pool = stack.enter_context(ThreadPoolExecutor(min(plan.kernels.threads, usable_threads())))
        advance = stack.enter_context(progress_stage(label, total_bytes / plan.profile.num_hosts))
        loader = _Loader(plan, file, pool)

        def load_share(spec: TensorSpec, weight: Weight, rank: int, place: Sharding) -> jax.Array:
            share = loader.load(spec, weight, rank, place)
            advance(share.nbytes)
            return share

        placed = placed_weight_specs(sites)
        weights = {}
        # Pinned weights come last, to fill the pinned regions that staged the other copies.
        for spec, weight in sorted(all_weights(plan), key=lambda w: plan.tensors[w[0].name].pinned):
            assemble = partial(sites.assemble_shards, share=partial(load_share, spec, weight))
            weights[weight.name] = jax.tree.map(assemble, placed[weight.name])
        loader.wait_for_copy()
    return weights


def allocate_state(sites: Sites[PlacedModel]) -> State:
    """The KV cache and recurrent states. An array that another host holds is None."""

    def allocate(site: str, spec: jax.ShapeDtypeStruct) -> Any:
        def allocate_share(rank: int, place: Sharding) -> jax.Array:
            with jax.default_device(*place.device_set):
                return jax.device_put(sites.ops(site).allocate(spec), place)

        return sites.assemble_shards(sites.global_specs(spec, site), allocate_share)

    layers = zip(state_specs(sites.plan), sites.plan.layers_with_state, strict=True)
    return [jax.tree.map(partial(allocate, site), specs) for specs, (_, site) in layers]


def _check_unchanged(plan: PlacedModel, header: Header) -> None:
    def outline(tensors: dict[str, Any]) -> dict[str, Any]:
        if plan.quantizes_on_load:
            return {name: tensor.shape for name, tensor in tensors.items()}
        return {name: (tensor.shape, tensor.type) for name, tensor in tensors.items()}

    if outline(plan.model_tensors) != outline(header.tensors):
        raise InputError(f"{header.name} has changed since it was planned")


class _Files(NamedTuple):
    header: Header
    reader: TensorReader
    adapters: AdapterWeights


class _Loader:
    def __init__(self, plan: PlacedModel, file: _Files | None, pool: Executor) -> None:
        self._plan = plan
        self._file = file
        self._pool = pool
        self._last_copy: jax.Array | None = None
        in_host_memory = [
            (spec, weight)
            for spec, weight in all_weights(plan)
            if not plan.kernels_at(plan.tensors[spec.name].site).on_gpu
        ]
        names = {spec.name for spec, _ in in_host_memory}
        self._arena = Arena(
            nbytes=sum(plan.tensors[name].total_bytes for name in names),
            arrays=len(in_host_memory) * plan.model.tp_size + 1,
        )

    def load(self, spec: TensorSpec, weight: Weight, rank: int, place: Sharding) -> jax.Array:
        """The share of device `rank`."""
        values = self._host_array(spec, weight, rank)
        # One copy to a GPU runs while the next weight is repacked, so the host holds two at most.
        self.wait_for_copy()
        self._last_copy = jax.device_put(values, place, may_alias=True)
        return self._last_copy

    def wait_for_copy(self) -> None:
        jax.block_until_ready(self._last_copy)

    def _host_array(self, spec: TensorSpec, weight: Weight, rank: int) -> np.ndarray:
        plan = self._plan
        tensor = plan.tensors[spec.name]
        if self._file and spec.name in self._file.adapters:
            read = array_rows(self._file.adapters.values(spec.name), weight, rank)
        elif self._file:
            info = self._file.header.tensors[spec.name]
            read = stored_rows(self._file.reader, info, weight, rank, tensor.type)
        else:
            is_head = spec.name == plan.model.head.anchor
            read = random_rows(spec, weight, tensor.type, is_head)
        if weight.on_first_device_only and rank > 0:
            return np.zeros(weight.shape, np.float32)
        if not spec.is_matrix:
            rows = read(0, math.prod(weight.shape[:-1]))
            return dequantize_to_float32(rows, tensor.type).reshape(weight.shape)
        matrix = weight_spec(plan, spec, weight)
        if plan.kernels_at(tensor.site).on_gpu:
            words = np.empty(matrix.words.shape, np.int32)
        else:
            words = self._arena.take(matrix.words.shape)
        if self._file:
            _repack(matrix, read, words, self._pool)
        else:
            _repack_some_and_repeat(matrix, read, words, self._pool)
        return words


def _repack(matrix: Matrix, read: ReadRows, words: np.ndarray, pool: Executor) -> None:
    """Fills `words`, a few tiles of rows in each job."""
    tile_rows = matrix.layout.tile_rows
    stack_dimensions = len(matrix.shape) - 2
    stack = words.reshape(-1, *words.shape[stack_dimensions:])
    tiles_per_piece = max(1, _PIECE_BYTES // stack[0, 0].nbytes)

    def repack_piece(piece: tuple[int, int]) -> None:
        index, first_tile = piece
        first_row = first_tile * tile_rows
        count = min(tiles_per_piece * tile_rows, matrix.rows - first_row)
        rows = read(index * matrix.rows + first_row, count)
        pack_rows(matrix.layout, rows, stack[index, first_tile : first_tile + tiles_per_piece])

    first_tiles = range(0, stack.shape[1], tiles_per_piece)
    list(pool.map(repack_piece, [(i, tile) for i in range(len(stack)) for tile in first_tiles]))


def _repack_some_and_repeat(
    matrix: Matrix, read: ReadRows, words: np.ndarray, pool: Executor
) -> None:
    """Random weights need not all differ, and copying them is much faster than making them."""
    tiles = words.reshape(-1, *words.shape[-2:])
    distinct = tiles[: max(1, _DISTINCT_RANDOM_BYTES // tiles[0].nbytes)]
    shape = (len(distinct) * matrix.layout.tile_rows, matrix.columns)
    _repack(replace(matrix, shape=shape), read, distinct, pool)
    rest = [tiles[i : i + len(distinct)] for i in range(len(distinct), len(tiles), len(distinct))]
    list(pool.map(lambda part: np.copyto(part, distinct[: len(part)]), rest))


class Arena:
    """One mapping for all matrices in host memory, in huge pages where the system has them."""

    def __init__(self, nbytes: int, arrays: int) -> None:
        total = nbytes + _ALIGNMENT * arrays
        self._memory = mmap.mmap(-1, total, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._used = 0
        with suppress(AttributeError, OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)

    def take(self, shape: tuple[int, ...]) -> np.ndarray:
        array = np.frombuffer(self._memory, np.int32, math.prod(shape), self._used).reshape(shape)
        self._used += round_up(array.nbytes, _ALIGNMENT)
        return array
