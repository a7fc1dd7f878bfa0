"""Tile settings of the GPU kernels, as data. Imports no JAX.

A key is ARCHITECTURE/TYPE/BATCH. TYPE is a weight type, or `attention-N` for heads of size N.
BATCH is a power of two: the tokens of a step or, for experts, the tokens that one typically gets.
"""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from pallas_kernels.formats import FORMATS, Format
from pallas_kernels.gpu_sizes import DECODE_TOKENS, GEMM_BATCH, MATVEC_TOKENS, is_hopper_or_later

BATCHES = tuple(1 << n for n in range(12))
KEY_PATTERN = rf"^sm_\d+/({'|'.join(FORMATS)}|attention-\d+)/({'|'.join(map(str, BATCHES))})$"
CHOICES = {
    "columns": (16, 32, 64, 128, 256, 512, 1024),
    "rows": (64, 128),
    "tokens": (8, 16, 32, 64, 96, 128),
    "stages": (2, 3, 4, 6, 8),
    "waves": (1, 2, 4, 8),
    "prefetch": (0, 2, 4, 8, 16),
    "few_registers": (False, True),
}
_LEAST_INT8_BATCH = 16  # smaller ones are bound by memory


@dataclass(frozen=True)
class Tile:
    """Attention reads `columns` as the keys of a stage, and `rows` as the queries of a block."""

    __pydantic_config__ = {"extra": "forbid"}

    columns: int  # of weights that each warp loads ahead
    rows: int = 64  # of weights in a block, both matrices of a gate together
    tokens: int = 8  # in a block
    stages: int = 4  # of the pipeline in shared memory, for `wgmma` and attention
    waves: int = 2  # sums are split until there are this many blocks for each processor
    prefetch: int = 0  # rounds of weights that `matvec` asks L2 for in advance
    few_registers: bool = True  # weights are decoded just before their use, so more blocks fit
    dependent_launch: bool = False  # the kernel starts while the one before it still runs
    wgmma: bool = True  # on sm_90, from 32 tokens in a block
    int8: bool = False  # activations are rounded to int8, for the faster integer `mma`
    gemm: bool = False  # a dense matrix is dequantized whole, for XLA's own GEMM

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}")


def batch_for(tokens: float) -> int:
    return next((batch for batch in BATCHES if batch >= tokens), BATCHES[-1])


def key_for(architecture: str, kind: str, tokens: float) -> str:
    return f"{architecture}/{kind}/{batch_for(tokens)}"


def look_up(key: str, tuned: Mapping[str, Tile]) -> Tile:
    if key in tuned:
        return tuned[key]
    parts = key.split("/")
    settings: dict[str, Any] = {}
    for pattern, row in _defaults().items():
        options = (part.split() for part in pattern.split("/"))
        if all(
            any(fnmatchcase(p, o) for o in each) for p, each in zip(parts, options, strict=True)
        ):
            settings |= row
            if "columns" in row:
                return Tile(**settings)
    raise KeyError(key)


def routes(key: str) -> dict[str, Tile]:
    """The different methods for a key, by name, each with the settings that it starts from."""
    architecture, kind, batch = key.split("/")
    tile = replace(look_up(key, {}), gemm=False)
    if kind.startswith("attention") or int(batch) <= MATVEC_TOKENS:
        found = {"attention" if kind.startswith("attention") else "matvec": tile}
    else:
        found = {"wgmma" if uses_wgmma(architecture, tile) else "mma": tile}
        smaller = replace(tile, columns=64, tokens=min(tile.tokens, 64))  # for fewer registers
        if "wgmma" in found:
            found["mma"] = replace(smaller, wgmma=False)
        if int(batch) >= _LEAST_INT8_BATCH and has_int8_route(FORMATS[kind]):
            found["int8"] = replace(smaller, int8=True)
        if int(batch) >= GEMM_BATCH:
            found["gemm"] = replace(tile, gemm=True)
    if int(batch) <= DECODE_TOKENS and is_hopper_or_later(architecture):
        for name, plain in list(found.items()):
            found[f"{name} with dependent launch"] = replace(plain, dependent_launch=True)
    return found


def alternatives(key: str, tile: Tile) -> dict[str, list[Any]]:
    """For each setting that the tile's route reads, the other values worth a trial."""
    architecture, kind, batch = key.split("/")
    if kind.startswith("attention"):
        names = ["columns", "stages", "waves" if int(batch) <= DECODE_TOKENS else "rows"]
    elif int(batch) <= MATVEC_TOKENS:
        names = ["columns", "waves", "few_registers"]
        if is_hopper_or_later(architecture):
            names.append("prefetch")
    else:
        names = ["tokens", "rows", "columns", "waves"]
        names.append("stages" if uses_wgmma(architecture, tile) else "few_registers")
    columns = range(16, 65) if kind.startswith("attention") else range(64, 1025)
    sensible = {"columns": columns, "tokens": range(min(int(batch), 128) // 4, 2 * int(batch) + 1)}
    return {
        name: [
            v for v in CHOICES[name] if v != getattr(tile, name) and v in sensible.get(name, [v])
        ]
        for name in names
    }


def uses_wgmma(architecture: str, tile: Tile) -> bool:
    """With fewer tokens the weights' bandwidth is the limit, and `mma` keeps up."""
    return architecture == "sm_90" and tile.tokens >= 32 and tile.wgmma and not tile.int8


def has_int8_route(fmt: Format) -> bool:
    """A minimum needs the sum of its activations, and those are kept for each 32."""
    return fmt.codes is not None and fmt.group % (32 if fmt.minimum else 16) == 0


@cache
def _defaults() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
