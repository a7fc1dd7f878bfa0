"""What is known of each tensor of a model: its role, and the arrays that it is loaded into."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from pallas_kernels.arithmetic import round_up
from pallas_kernels.formats import FORMATS

Shape = tuple[int, ...]


class Role(IntEnum):
    """The groups in which the planner places and reports tensors, in the order that they run."""

    EMBEDDING = 0
    ATTENTION = 1  # any block that mixes tokens, including recurrent ones
    FEED_FORWARD = 2  # what every token uses, including routers and shared experts
    EXPERTS = 3
    HEAD = 4


@dataclass(frozen=True)
class Shard:
    """How tensor parallelism splits a weight among devices."""

    axis: int
    # An axis may consist of several segments, such as the queries, keys and values of a fused
    # matrix. These are their relative lengths. Each device takes an equal part of each segment.
    segments: tuple[int, ...] = (1,)
    replicated: tuple[int, ...] = ()  # the indices of segments that every device takes whole

    def segment_lengths(self, length: int) -> list[int]:
        return [length * segment // sum(self.segments) for segment in self.segments]

    def indices(self, length: int, rank: int, tp_size: int) -> np.ndarray:
        """The indices that device `rank` holds, of an axis whose whole length is `length`."""
        ends = np.cumsum(self.segment_lengths(length))
        segments = np.split(np.arange(length), ends[:-1])
        return np.hstack(
            [
                segment if i in self.replicated else segment.reshape(tp_size, -1)[rank]
                for i, segment in enumerate(segments)
            ]
        )

    def local_length(self, length: int, tp_size: int) -> int:
        whole = sum(self.segment_lengths(length)[i] for i in self.replicated)
        return whole + (length - whole) // tp_size


@dataclass(frozen=True)
class FusedRows:
    """The rows of a fused tensor that make up one of its projections."""

    start: int
    count: int
    # Projections may take turns within those rows, in a pattern that repeats after `period` rows.
    period: int = 0
    runs: tuple[range, ...] = ()  # this one's, within a period

    def indices(self) -> np.ndarray:
        """With several runs, the first of every period come first, and so on."""
        rows = np.arange(self.start, self.start + self.count)
        if not self.period:
            return rows
        periods = rows.reshape(-1, self.period)
        return np.concatenate([periods[:, run].reshape(-1) for run in self.runs])

    @property
    def size(self) -> int:
        return self.count // self.period * sum(map(len, self.runs)) if self.period else self.count


@dataclass(frozen=True)
class Weight:
    """An array that a forward pass reads."""

    name: str
    shape: Shape  # on one device
    rows: FusedRows | None = None  # set if it is part of a fused tensor
    shard: Shard | None = None  # None if every device holds all of it
    tp_size: int = 1
    # A bias that is added before an all-reduce must count once, so other devices hold zeros.
    on_first_device_only: bool = False

    def matrix_shape(self, type_name: str) -> Shape:
        """Its shape with whole quantization blocks. Only quantizing on loading adds padding."""
        return *self.shape[:-1], round_up(self.shape[-1], FORMATS[type_name].block)


@dataclass(frozen=True, kw_only=True)
class TensorSpec:
    """A tensor of the model's file."""

    name: str
    shape: Shape  # in the file
    role: Role
    layer: int | None
    weights: tuple[Weight, ...]  # one, several if it is fused, or none if it is never loaded
    anchor: str  # the matrix whose site it follows, unless a placement rule names it
    is_matrix: bool = False  # a matrix stays quantized; any other tensor is held as float32
    is_table: bool = False  # a matrix of which a token reads one row, unless it is the head too
    is_output: bool = False  # the last matrix of its block
    keeps_type: bool = False  # a matrix that is never quantized on loading
    can_pad: bool = False  # its block pads its input, if quantizing on loading adds columns
    placeholder: float = 1.0  # fills a tensor that is not a matrix, if the weights are random
