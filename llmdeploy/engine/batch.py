"""One step's input as a single int32 array, so that it reaches the device in one transfer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from llmdeploy.planner.plan import StepShape
from llmdeploy.spec.recipe import Sampling

LAST_SAMPLED = -1  # as a token: the one that the device last drew for this slot
INTEGERS = ("count", "position", "slot", "top_k")
FLOATS = ("temperature", "top_p", "min_p", "uniform")


@dataclass(frozen=True)
class Run:
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    position: int
    slot: int
    pages: np.ndarray
    sampling: Sampling
    uniform: float  # in [0, 1): decides the draw


def packed_size(shape: StepShape, pages: int) -> int:
    return shape.tokens + shape.sequences * (len(INTEGERS) + len(FLOATS) + pages)


def split(packed: Any, shape: StepShape) -> tuple[Any, Any, Any, Any]:
    """Views of the tokens, then of the sequences' integers, float bits and page tables."""
    table = packed[shape.tokens :].reshape(shape.sequences, -1)
    first, second = len(INTEGERS), len(INTEGERS) + len(FLOATS)
    return packed[: shape.tokens], table[:, :first], table[:, first:second], table[:, second:]


def pack(runs: Sequence[Run], shape: StepShape, pages: int) -> np.ndarray:
    packed = np.zeros(packed_size(shape, pages), np.int32)
    tokens, integers, float_bits, tables = split(packed, shape)
    floats, start = float_bits.view(np.float32), 0
    for i, run in enumerate(runs):
        count, sampling = len(run.tokens), run.sampling
        tokens[start : start + count] = run.tokens
        integers[i] = count, run.position, run.slot, sampling.top_k
        floats[i] = sampling.temperature, sampling.top_p, sampling.min_p, run.uniform
        tables[i, : len(run.pages)] = run.pages
        start += count
    return packed
