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

from pallas_kernels.formats import FORMATS

MATVEC_TOKENS = 4  # up to this many tokens, warps split the columns of one 16-row tile
DECODE_TOKENS = 64  # up to this many tokens in a step, attention splits the keys
MOST_KEY_SPLITS = 128
BATCHES = tuple(1 << n for n in range(12))
KEY_PATTERN = rf"^sm_\d+/({'|'.join(FORMATS)}|attention-\d+)/({'|'.join(map(str, BATCHES))})$"
MOST_SPLITS = 8  # of a matmul's columns
# Bytes that one block may ask for. Later cards are held to the smaller figure.
SHARED_MEMORY = {"sm_80": 163 << 10, "sm_90": 227 << 10, "sm_100": 227 << 10}
LEAST_SHARED_MEMORY = 99 << 10
CHOICES = {
    "columns": (32, 64, 128, 256, 512, 1024),
    "rows": (64, 128),
    "tokens": (8, 16, 32, 64, 96, 128),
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
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}")


def key_for(architecture: str, kind: str, tokens: float) -> str:
    batch = next((batch for batch in BATCHES if batch >= tokens), BATCHES[-1])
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


def alternatives(key: str, tile: Tile) -> dict[str, list[int]]:
    """For each setting that a key's kernel reads, the other values worth a trial."""
    architecture, kind, batch = key.split("/")
    if kind.startswith("attention"):
        names = ["columns", "waves" if int(batch) <= DECODE_TOKENS else "rows"]
    elif int(batch) <= MATVEC_TOKENS:
        names = ["columns"]
    else:
        names = ["tokens", "rows", "columns", "waves", *["stages"] * uses_wgmma(architecture, tile)]
    columns = range(32, 65) if kind.startswith("attention") else range(64, 1025)
    sensible = {"columns": columns, "tokens": range(min(int(batch), 128) // 4, 2 * int(batch) + 1)}
    return {
        name: [
            v for v in CHOICES[name] if v != getattr(tile, name) and v in sensible.get(name, [v])
        ]
        for name in names
    }


def uses_wgmma(architecture: str, tile: Tile) -> bool:
    """With fewer tokens the weights' bandwidth is the limit, and `mma` keeps up."""
    return architecture == "sm_90" and tile.tokens >= 32


def shared_memory(architecture: str) -> int:
    return SHARED_MEMORY.get(architecture, LEAST_SHARED_MEMORY)


@cache
def _defaults() -> dict[str, Tile]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    return {pattern: Tile(**settings) for pattern, settings in table.items()}
