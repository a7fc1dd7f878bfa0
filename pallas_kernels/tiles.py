"""Tile settings of the GPU kernels, as data. Imports no JAX.

A key is ARCHITECTURE/TYPE/BATCH. TYPE is a weight type, or `attention-N` for heads of size N.
BATCH is a power of two: the tokens of a step or, for experts, the tokens that one typically gets.
"""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

MATVEC_TOKENS = 4  # up to this many tokens, warps split the columns of one 16-row tile
DECODE_TOKENS = 64  # up to this many tokens in a step, attention splits the keys
MOST_KEY_SPLITS = 128
LARGEST_BATCH = 2048
MOST_SPLITS = 8  # of a matmul's columns
# Bytes that one block may ask for. Later cards are held to the smaller figure.
SHARED_MEMORY = {"sm_80": 163 << 10, "sm_90": 227 << 10, "sm_100": 227 << 10}
LEAST_SHARED_MEMORY = 99 << 10
_CHOICES = {
    "columns": (32, 64, 128, 256, 512, 1024),
    "rows": (64, 128),
    "tokens": (8, 16, 32, 64, 128),
    "stages": (2, 3, 4, 6, 8),
    "waves": (1, 2, 4, 8),
}


@dataclass(frozen=True)
class Tile:
    """Attention reads `columns` as the keys of a step, and `rows` as the queries of a block."""

    __pydantic_config__ = {"extra": "forbid"}

    columns: int  # of weights that each warp loads ahead
    rows: int = 64  # of weights in a block, both matrices of a gate together
    tokens: int = 8  # in a block
    stages: int = 4  # of 64 columns each in the TMA pipeline
    waves: int = 2  # sums are split until there are this many blocks for each processor

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}")


def key_for(architecture: str, kind: str, tokens: float) -> str:
    batch = next((1 << n for n in range(12) if 1 << n >= tokens), LARGEST_BATCH)
    return f"{architecture}/{kind}/{batch}"


def look_up(key: str, tuned: Mapping[str, Tile]) -> Tile:
    if key in tuned:
        return tuned[key]
    parts = key.split("/")
    for pattern, tile in _defaults().items():
        options = (part.split() for part in pattern.split("/"))
        if all(
            any(fnmatchcase(p, o) for o in each) for p, each in zip(parts, options, strict=True)
        ):
            return tile
    raise KeyError(key)


def shared_memory(architecture: str) -> int:
    return SHARED_MEMORY.get(architecture, LEAST_SHARED_MEMORY)


@cache
def _defaults() -> dict[str, Tile]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    return {pattern: Tile(**settings) for pattern, settings in table.items()}
