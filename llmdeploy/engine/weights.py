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

from llmdeploy.checkpoint.folders import Folder
from llmdeploy.checkpoint.header import Header
from llmdeploy.checkpoint.tensor_data import TensorReader, to_floats
from llmdeploy.engine.step import part_spec
from llmdeploy.errors import InputError
from llmdeploy.models.description import EMBEDDING, HEAD, Part, is_matrix
from llmdeploy.planner.plan import Plan
from llmdeploy.progress import stage
from pallas_kernels.formats import FORMATS
from pallas_kernels.layout import pack_rows
from pallas_kernels.matrix import Matrix
from pallas_kernels.random_blocks import random_blocks

_PIECE_BYTES = 1 << 19  # stays in a core's cache while it is repacked
_DISTINCT_RANDOM_BYTES = 1 << 23
_ALIGNMENT = 64  # what XLA needs to use host memory in place
ReadRows = Callable[[int, int], np.ndarray]  # (first, count) to GGUF bytes [count, row bytes]


def load_weights(
    plan: Plan, stored: tuple[Folder, Header] | None, device: jax.Device
) -> dict[str, Any]:
    """Without a stored model, the weights are random."""
    total = plan.memory[plan.kernels.device].weights
    on_host = device.platform == "cpu"
    allocate = (
        _Arena(total, 2 * len(plan.tensors)).take if on_host else partial(np.empty, dtype=np.int32)
    )
    weights = {}
    with ExitStack() as stack:
        if stored:
            _check_unchanged(plan, stored[1])
            reader = stack.enter_context(TensorReader(*stored))
        pool = stack.enter_context(ThreadPoolExecutor(plan.kernels.threads))
        advance = stack.enter_context(stage("Loading weights", total))
        for source, tensor in plan.tensors.items():
            for name, part in plan.model.parts(source, tensor.shape).items():
                read: ReadRows = partial(_random_rows, plan, source, name)
                if stored:
                    read = _of_part(partial(reader.rows, stored[1].tensors[source]), part)
                if isinstance(spec := part_spec(plan, name, tensor.type, part), Matrix):
                    words = allocate(spec.words.shape)
                    (_repack if stored else _fill_by_repeating)(spec, read, words, pool)
                    # Waiting for the copy to a GPU keeps one tensor at a time on the host.
                    held = jax.device_put(words, device, may_alias=True).block_until_ready()
                    weights[name] = replace(spec, words=held)
                else:
                    values = to_floats(read(0, math.prod(spec.shape[:-1])), tensor.type)
                    weights[name] = jax.device_put(values.reshape(spec.shape), device)
            advance(sum(tensor.bytes.values()))
    return weights


def _of_part(read: ReadRows, part: Part) -> ReadRows:
    def read_half(first: int, count: int) -> np.ndarray:
        turn, within = np.divmod(np.arange(first, first + count), part.run)
        rows = (2 * turn + part.half) * part.run + within
        return read(int(rows[0]), int(rows[-1] - rows[0]) + 1)[rows - rows[0]]

    return read_half if part.run else read


def _check_unchanged(plan: Plan, header: Header) -> None:
    planned = {name: (tensor.type, tensor.shape) for name, tensor in plan.tensors.items()}
    if planned != {name: (info.type, info.shape) for name, info in header.tensors.items()}:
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


def _random_rows(plan: Plan, source: str, name: str, first: int, count: int) -> np.ndarray:
    """Projections keep unit variance. Norms are 1 and biases 0, so routers favour no expert."""
    tensor = plan.tensors[source]
    fmt, columns = FORMATS[tensor.type], tensor.shape[-1]
    if not is_matrix(name, tensor.shape):
        value = {"bias": 0, "ssm_a": -0.1}.get(name.rpartition(".")[2], 1)
        values = np.full((count, columns), value, np.float32)
        return gguf.quantize(values, gguf.GGMLQuantizationType[tensor.type]).view(np.uint8)
    # Layers add little to large embeddings, so each token keeps its own choice of experts.
    deviation = 8.0 if name == EMBEDDING and HEAD in plan.tensors else columns**-0.5
    rng = np.random.default_rng([zlib.crc32(name.encode()), first])
    return random_blocks(fmt, count * columns // fmt.block, deviation, rng).reshape(count, -1)


class _Arena:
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
