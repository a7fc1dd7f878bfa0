"""Streams a model into the layouts that its kernels read."""

from __future__ import annotations

import math
import mmap
import zlib
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gguf
import jax
import numpy as np
from jax.sharding import Sharding

from llmdeploy.arch.config import EMBEDDING, is_matrix
from llmdeploy.arch.parts import Part
from llmdeploy.checkpoint.folders import Folder
from llmdeploy.checkpoint.header import Header, TensorInfo
from llmdeploy.checkpoint.tensor_data import TensorReader, to_floats
from llmdeploy.errors import InputError
from llmdeploy.plans.plan import ModelPlan
from llmdeploy.progress import stage
from llmdeploy.runner.model_runner import placed_weights
from llmdeploy.runner.sites import Sites
from llmdeploy.runner.step import held_parts, part_spec
from llmdeploy.spec.machine import usable_threads
from pallas_kernels.formats import FORMATS
from pallas_kernels.layout import pack_rows
from pallas_kernels.matrix import Matrix
from pallas_kernels.random_blocks import random_blocks

_PIECE_BYTES = 1 << 21  # enough that the threads seldom wait for the GIL
_DISTINCT_RANDOM_BYTES = 1 << 23
_ALIGNMENT = 64  # what XLA needs to use host memory in place
ReadRows = Callable[[int, int], np.ndarray]  # (first, count) to GGUF bytes [count, row bytes]


def load_weights(sites: Sites, stored: tuple[Folder, Header] | None) -> dict[str, Any]:
    """Without a stored model, the weights are random. What another host holds is None."""
    network, weights = sites.plan, {}
    sizes = {name: sum(tensor.bytes.values()) for name, tensor in network.tensors.items()}
    in_place = [
        sizes[n] for n, t in network.tensors.items() if not network.kernels_at(t.site).on_gpu
    ]
    arena = Arena(sum(in_place), 2 * len(in_place) * network.model.tp_size + 1)
    copying: list[jax.Array] = []

    def load(source: str, name: str, part: Part, device: int, place: Sharding) -> jax.Array:
        tensor, spec = network.tensors[source], part_spec(network, source, part)
        read: ReadRows = partial(_random_rows, network, source, name, part.shape[-1])
        if stored:
            info = stored[1].tensors[source]
            read = _of_part(partial(reader.rows, info), info, part, device, network.model.tp_size)
        if isinstance(spec, Matrix):
            on_gpu = network.kernels_at(tensor.site).on_gpu
            values = (
                np.empty(spec.words.shape, np.int32) if on_gpu else arena.take(spec.words.shape)
            )
            (_repack if stored else _fill_by_repeating)(spec, read, values, pool)
        else:
            values = to_floats(read(0, math.prod(spec.shape[:-1])), tensor.type).reshape(spec.shape)
            values = np.zeros_like(values) if part.once and device else values
        # One copy to a GPU runs while the next tensor is repacked, so the host holds two at most.
        jax.block_until_ready(copying)
        held = jax.device_put(values, place, may_alias=True)
        copying[:] = [held]
        advance(values.nbytes)
        return held

    with ExitStack() as stack:
        if stored:
            planned, found = (
                {n: (t.type, t.shape) for n, t in x.tensors.items()} for x in (network, stored[1])
            )
            check_unchanged(planned, found, stored[1])
            reader = stack.enter_context(TensorReader(*stored))
        threads = min(network.kernels.threads, usable_threads())
        pool = stack.enter_context(ThreadPoolExecutor(threads))
        advance = stack.enter_context(
            stage("Loading weights", sum(sizes.values()) / network.profile.hosts)
        )
        specs = placed_weights(sites)
        # Pinned weights come last, to fill the pinned regions that staged the other copies.
        parts = sorted(held_parts(network).items(), key=lambda p: network.tensors[p[1][0]].pinned)
        for name, (source, part) in parts:
            share = partial(load, source, name, part)
            weights[name] = jax.tree.map(partial(sites.assembled, share=share), specs[name])
        jax.block_until_ready(copying)
    return weights


def _of_part(read: ReadRows, info: TensorInfo, part: Part, device: int, devices: int) -> ReadRows:
    """Reads one device's share of a part."""
    if not (cut := part.cut) and not part.run:
        return read
    rows = np.arange(info.rows)
    columns: np.ndarray | slice = slice(None)
    rows = rows.reshape(-1, 2, part.run)[:, part.half] if part.run else rows
    if cut and cut.axis < len(part.shape) - 1:
        rows = rows.reshape(*part.shape[: cut.axis], -1, *part.shape[cut.axis + 1 : -1])
        rows = rows.take(cut.taken(part.shape[cut.axis], device, devices), cut.axis)
    elif cut:
        columns = cut.taken(info.row_bytes // devices, device, devices)

    def read_share(first: int, count: int) -> np.ndarray:
        wanted = rows[first : first + count]
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
        return np.ascontiguousarray(
            np.vstack([read(int(run[0]), len(run)) for run in runs])[:, columns]
        )

    rows = rows.reshape(-1)
    return read_share


def check_unchanged(planned: object, found: object, header: Header) -> None:
    if planned != found:
        raise InputError(f"{header.name} has changed since it was planned")


def _repack(matrix: Matrix, read: ReadRows, words: np.ndarray, pool: Executor) -> None:
    tile_rows = matrix.layout.tile_rows
    stacks = words.reshape(-1, *words.shape[len(matrix.shape) - 2 :])
    step = max(1, _PIECE_BYTES // stacks[0, 0].nbytes)

    def piece(place: tuple[int, int]) -> None:
        expert, tile = place
        count = min(step * tile_rows, matrix.rows - tile * tile_rows)
        raw = read(expert * matrix.rows + tile * tile_rows, count)
        pack_rows(matrix.layout, raw, stacks[expert, tile : tile + step])

    places = [(e, tile) for e in range(len(stacks)) for tile in range(0, stacks.shape[1], step)]
    list(pool.map(piece, places))


def _fill_by_repeating(matrix: Matrix, read: ReadRows, words: np.ndarray, pool: Executor) -> None:
    """Random weights need not all differ, and copying them is much faster than making them."""
    tiles = words.reshape(-1, *words.shape[-2:])
    distinct = tiles[: max(1, _DISTINCT_RANDOM_BYTES // tiles[0].nbytes)]
    shape = (len(distinct) * matrix.layout.tile_rows, matrix.columns)
    _repack(replace(matrix, shape=shape), read, distinct, pool)
    rest = [tiles[i : i + len(distinct)] for i in range(len(distinct), len(tiles), len(distinct))]
    list(pool.map(lambda part: np.copyto(part, distinct[: len(part)]), rest))


def _random_rows(
    network: ModelPlan, source: str, name: str, columns: int, first: int, count: int
) -> np.ndarray:
    """Projections keep unit variance. Norms are 1 and biases 0, so routers favour no expert."""
    tensor = network.tensors[source]
    fmt = FORMATS[tensor.type]
    if not is_matrix(name, tensor.shape):
        value = {"bias": 0, "ssm_a": -0.1}.get(name.rpartition(".")[2], 1)
        values = np.full((count, columns), value, np.float32)
        return gguf.quantize(values, gguf.GGMLQuantizationType[tensor.type]).view(np.uint8)
    # Layers add little to large embeddings, so each token keeps its own choice of experts.
    deviation = 8.0 if name == EMBEDDING and not network.model.tied else tensor.shape[-1] ** -0.5
    rng = np.random.default_rng([zlib.crc32(name.encode()), first])
    return random_blocks(fmt, count * columns // fmt.block, deviation, rng).reshape(count, -1)


class Arena:
    """One mapping for all matrices, in huge pages where the system has them."""

    def __init__(self, nbytes: int, arrays: int) -> None:
        total = nbytes + _ALIGNMENT * arrays
        self._memory, self._used = mmap.mmap(-1, total, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), 0
        with suppress(AttributeError, OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)

    def take(self, shape: tuple[int, ...]) -> np.ndarray:
        array = np.frombuffer(self._memory, np.int32, math.prod(shape), self._used).reshape(shape)
        self._used += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        return array
