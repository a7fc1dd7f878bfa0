"""Where the loader gets one device's share of a weight: from a file, or at random."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import gguf
import numpy as np

from llmdeploy.arch.tensors import Role, TensorSpec, Weight
from llmdeploy.checkpoint.header import TensorInfo
from llmdeploy.checkpoint.tensor_data import TensorReader, dequantize_to_float32
from pallas_kernels.formats import FORMATS
from pallas_kernels.random_blocks import random_blocks

# From a first row and a count to those rows in GGUF's encoding: uint8 [count, row bytes].
ReadRows = Callable[[int, int], np.ndarray]


def stored_rows(
    reader: TensorReader, info: TensorInfo, weight: Weight, rank: int, type_name: str
) -> ReadRows:
    """The share of device `rank`, quantized to `type_name` if the file holds another type."""
    if len(info.shape) > len(weight.shape):  # a patch embedding, whose kernel is one row
        info = replace(info, shape=weight.shape)
    read = _share_of(partial(reader.read_rows, info), info, weight, rank)
    if type_name == info.type:
        return read
    padding = weight.matrix_shape(type_name)[-1] - weight.shape[-1]

    def read_and_quantize(first: int, count: int) -> np.ndarray:
        values = np.pad(
            dequantize_to_float32(read(first, count), info.type), ((0, 0), (0, padding))
        )
        return gguf.quantize(values, gguf.GGMLQuantizationType[type_name])

    return read_and_quantize


def array_rows(values: np.ndarray, weight: Weight, rank: int) -> ReadRows:
    """The share of device `rank` of a float16 array."""
    info = TensorInfo(values.shape, "F16", file="", offset=0)
    rows = values.reshape(info.num_rows, -1).view(np.uint8)
    return _share_of(lambda first, count: rows[first : first + count], info, weight, rank)


def _share_of(read: ReadRows, info: TensorInfo, weight: Weight, rank: int) -> ReadRows:
    if not weight.rows and not weight.shard:
        return read
    row_numbers = np.arange(info.num_rows).reshape(info.shape[:-1])
    row_bytes: np.ndarray | slice = slice(None)
    if weight.rows:
        row_numbers = row_numbers[..., weight.rows.indices()]
    if shard := weight.shard:
        if shard.axis == len(weight.shape) - 1:  # the planner has made sure of whole blocks
            row_bytes = shard.indices(info.row_bytes, rank, weight.tp_size)
        else:
            indices = shard.indices(row_numbers.shape[shard.axis], rank, weight.tp_size)
            row_numbers = row_numbers.take(indices, shard.axis)
    row_numbers = row_numbers.reshape(-1)

    def read_share(first: int, count: int) -> np.ndarray:
        wanted = row_numbers[first : first + count]
        consecutive_runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
        rows = np.vstack([read(int(run[0]), len(run)) for run in consecutive_runs])
        return np.ascontiguousarray(rows[:, row_bytes])

    return read_share


def random_rows(spec: TensorSpec, weight: Weight, type_name: str, is_head: bool) -> ReadRows:
    """Projections keep unit variance. Norms are 1 and biases 0, so routers favour no expert."""
    weight_format = FORMATS[type_name]
    columns = weight.shape[-1]
    deviation = spec.shape[-1] ** -0.5
    if spec.role == Role.EMBEDDING and not is_head:
        deviation = 8.0  # layers add little to that, so each token keeps its own choice of experts

    def make(first: int, count: int) -> np.ndarray:
        if not spec.is_matrix:
            values = np.full((count, columns), spec.placeholder, np.float32)
            return gguf.quantize(values, gguf.GGMLQuantizationType[type_name]).view(np.uint8)
        rng = np.random.default_rng([zlib.crc32(weight.name.encode()), first])
        num_blocks = count * columns // weight_format.block
        return random_blocks(weight_format, num_blocks, deviation, rng).reshape(count, -1)

    return make
