"""A model as data: what the planner counts and the blocks run. Imports no JAX."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pallas_kernels.gate import Gate
from pallas_kernels.heads import Heads

EMBEDDING, HEAD = "token_embd.weight", "output.weight"


@dataclass(frozen=True)
class Rope:
    base: float
    stretch: float = 1.0  # positions are divided by this
    # YaRN stretches only the slow pairs: those that turn less than `slow_turns` times within the
    # original context fully, those that turn more than `fast_turns` times not at all.
    yarn_context: int = 0
    fast_turns: float = 32.0
    slow_turns: float = 1.0
    magnitude: float = 1.0

    def frequencies(self, rotary: int) -> np.ndarray:
        pair = np.arange(rotary // 2)
        stretched = np.ones(len(pair))
        if self.yarn_context:
            fast, slow = (
                rotary / 2 * math.log(self.yarn_context / (turns * math.tau), self.base)
                for turns in (self.fast_turns, self.slow_turns)
            )
            low, high = max(math.floor(fast), 0), min(math.ceil(slow), rotary - 1)
            stretched = np.clip((pair - low) / max(high - low, 1e-3), 0, 1)
        return self.base ** (-2 * pair / rotary) * (1 - stretched + stretched / self.stretch)


@dataclass(frozen=True)
class Layer:
    heads: Heads
    rope: Rope
    hidden: int  # of the feed-forward network, or of one expert
    gate: Gate = Gate()
    feed_forward_norm: str = "ffn_norm"
    experts: int = 0
    experts_used: int = 0


@dataclass(frozen=True)
class Description:
    architecture: str
    width: int
    vocabulary: int
    trained_context: int
    epsilon: float
    layers: tuple[Layer, ...]


def layer_of(tensor: str) -> int | None:
    parts = tensor.split(".")
    return int(parts[1]) if parts[0] == "blk" else None


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Matrices stay in their format; every other tensor is held as float32."""
    return len(shape) > 1 and name.endswith(".weight")
