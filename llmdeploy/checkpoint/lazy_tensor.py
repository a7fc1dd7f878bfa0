"""Tensors that are rearranged from stored ones, and computed a few rows at a time when read.

Making one reads nothing, so a conversion's shapes and types are known from headers alone. Shapes
that do not suit an operation raise ValueError.
"""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from llmdeploy.checkpoint.header import TensorInfo
from llmdeploy.checkpoint.tensor_data import TensorReader, dequantize_to_float32

_MXFP4_BLOCK = 32


@dataclass(frozen=True)
class LazyTensor:
    info: TensorInfo  # Its file and offset are those of the first tensor that it is made from.
    # This takes row numbers, which count through all experts, and gives uint8 [rows, row_bytes].
    read: Callable[[TensorReader, np.ndarray], np.ndarray]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    def reshape(self, *shape: int) -> LazyTensor:
        """One size may be -1. If the length of a row changes, all is read at once."""
        shape = np.broadcast_to(0, self.shape).reshape(shape).shape
        info = replace(self.info, shape=shape)
        if shape[-1] == self.shape[-1]:
            return replace(self, info=info)

        def read(reader: TensorReader, rows: np.ndarray) -> np.ndarray:
            whole = self.read(reader, np.arange(self.info.num_rows))
            return whole.reshape(info.num_rows, -1)[rows]

        return LazyTensor(info, read)

    def take_rows(self, indices: Sequence[int] | np.ndarray) -> LazyTensor:
        """Picks the same rows of each matrix in a stack."""
        *stack, height, width = self.shape
        picked = _checked_indices(indices, height)

        def read(reader: TensorReader, rows: np.ndarray) -> np.ndarray:
            matrix, row = np.divmod(rows, len(picked))
            return self.read(reader, matrix * height + picked[row])

        return LazyTensor(replace(self.info, shape=(*stack, len(picked), width)), read)

    def take_columns(self, indices: Sequence[int] | np.ndarray) -> LazyTensor:
        picked = _checked_indices(indices, self.shape[-1])

        def read(reader: TensorReader, rows: np.ndarray) -> np.ndarray:
            return self._read_items(reader, rows).take(picked, axis=1).view(np.uint8)

        return LazyTensor(replace(self.info, shape=(*self.shape[:-1], len(picked))), read)

    def transpose(self) -> LazyTensor:
        """Transposes each matrix in a stack, and holds one of them at a time in memory."""
        *stack, height, width = self.shape
        held: dict[int, np.ndarray] = {}
        lock = threading.Lock()

        def transposed(reader: TensorReader, matrix: int) -> np.ndarray:
            with lock:
                if matrix not in held:
                    held.clear()
                    held[matrix] = self._read_items(reader, matrix * height + np.arange(height)).T
                return held[matrix]

        def read(reader: TensorReader, rows: np.ndarray) -> np.ndarray:
            return _gather(rows // width, rows % width, lambda i, own: transposed(reader, i)[own])

        return LazyTensor(replace(self.info, shape=(*stack, width, height)), read)

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> LazyTensor:
        """Applies a function to each value, in float32."""

        def read(reader: TensorReader, rows: np.ndarray) -> np.ndarray:
            values = dequantize_to_float32(self.read(reader, rows), self.info.type)
            return function(values).view(np.uint8)

        return LazyTensor(replace(self.info, type="F32"), read)

    def _read_items(self, reader: TensorReader, rows: np.ndarray) -> np.ndarray:
        """Returns [rows, columns] of a float type, with each value's bits as an integer."""
        return self.read(reader, rows).view(f"u{self.info.row_bytes // self.shape[-1]}")


def stored(info: TensorInfo) -> LazyTensor:
    def read(reader: TensorReader, rows: np.ndarray) -> np.ndarray:
        first = int(rows[0])
        if np.all(np.diff(rows) == 1):
            return reader.read_rows(info, first, len(rows))
        ascending, positions = np.unique(rows, return_inverse=True)
        runs = np.split(ascending, np.flatnonzero(np.diff(ascending) > 1) + 1)
        return np.concatenate([read(reader, run) for run in runs])[positions]

    return LazyTensor(info, read)


def constant(values: Sequence[float] | np.ndarray) -> LazyTensor:
    """A vector that no file holds."""
    data = np.array([values], np.float32)
    info = TensorInfo(data.shape[1:], "F32", file="", offset=0)
    return LazyTensor(info, lambda _, rows: data.view(np.uint8)[rows])


def concatenate(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Joins tensors along their first axis, which must not be their only one."""
    first = parts[0].info
    if len({(part.shape[1:], part.info.type) for part in parts}) > 1 or len(first.shape) < 2:
        raise ValueError("its parts differ in shape or type")
    starts = np.cumsum([0, *(part.info.num_rows for part in parts)])

    def read(reader: TensorReader, rows: np.ndarray) -> np.ndarray:
        owners = np.searchsorted(starts, rows, side="right") - 1
        return _gather(owners, rows - starts[owners], lambda i, own: parts[i].read(reader, own))

    shape = (sum(part.shape[0] for part in parts), *first.shape[1:])
    return LazyTensor(replace(first, shape=shape), read)


def stack(parts: Sequence[LazyTensor]) -> LazyTensor:
    if len({part.shape for part in parts}) > 1:
        raise ValueError("its parts differ in shape")
    return concatenate(parts).reshape(len(parts), *parts[0].shape)


def mxfp4(blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """Packs stored codes [..., blocks, 16] and scales [..., blocks] into GGML's MXFP4 blocks.

    A stored byte holds two neighbours. GGML's holds weights i and i + 16, after the scale.
    """
    *rows_shape, num_blocks = scales.shape
    if blocks.shape != (*scales.shape, _MXFP4_BLOCK // 2):
        raise ValueError("its blocks and its scales do not match")
    row_of_codes = (*rows_shape, math.prod(blocks.shape[-2:]))
    codes = stored(replace(blocks.info, shape=row_of_codes))

    def read(reader: TensorReader, rows: np.ndarray) -> np.ndarray:
        pairs = codes.read(reader, rows)
        halves = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(rows), num_blocks, 2, -1)
        packed = halves[:, :, 0] | halves[:, :, 1] << 4
        with_scales = np.concatenate([scales.read(reader, rows)[..., None], packed], axis=-1)
        return with_scales.reshape(len(rows), -1)

    shape = (*rows_shape, num_blocks * _MXFP4_BLOCK)
    return LazyTensor(replace(blocks.info, shape=shape, type="MXFP4"), read)


def _checked_indices(indices: Sequence[int] | np.ndarray, size: int) -> np.ndarray:
    picked = np.asarray(indices)
    if not len(picked) or picked.min() < 0 or picked.max() >= size:
        raise ValueError("it is too small")
    return picked


def _gather(
    owners: np.ndarray, rows: np.ndarray, read: Callable[[int, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Returns row `rows[i]` of part `owners[i]`, for each i, as bytes."""
    changes = np.flatnonzero(np.diff(owners)) + 1
    runs = zip(owners[[0, *changes]], np.split(rows, changes), strict=True)
    data = np.concatenate([read(int(owner), own_rows) for owner, own_rows in runs])
    return np.ascontiguousarray(data).view(np.uint8)
