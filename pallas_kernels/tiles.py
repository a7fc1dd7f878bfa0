"""Tile settings of the Mosaic GPU kernels: their defaults, and what tuning tries. Imports no JAX.

Settings are stored under keys of the form ARCHITECTURE/TYPE/BATCH, such as `sm_90/Q4_K/16`. TYPE is
a weight type, `attention-N` for a head_dim of N, or `delta-net`. BATCH is a power of two that holds
the tokens of a step or, for experts, the tokens that one expert typically gets.

A *route* is one way to compute a key's operation, such as `mma`, `wgmma` or `int8`.
"""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from pallas_kernels.formats import FORMATS, Format
from pallas_kernels.gpu_sizes import (
    DECODE_TOKENS,
    GEMM_BATCH,
    MATVEC_TOKENS,
    MAX_TILE_TOKENS,
    TILE_TOKEN_CHOICES,
    is_hopper_or_later,
)

BATCHES = tuple(1 << n for n in range(12))
DELTA_NET = "delta-net"  # its kernels read no setting but `dependent_launch`
_TYPES = (*FORMATS, r"attention-\d+", DELTA_NET)
KEY_PATTERN = rf"^sm_\d+/({'|'.join(_TYPES)})/({'|'.join(map(str, BATCHES))})$"
CHOICES = {
    "columns": (16, 32, 64, 128, 256, 512, 1024),
    "rows": (64, 128),
    "tokens": TILE_TOKEN_CHOICES,
    "stages": (2, 3, 4, 6, 8),
    "waves": (1, 2, 4, 8),
    "prefetch": (0, 2, 4, 8, 16),
    "few_registers": (False, True),
}
# Smaller batches are memory-bound, so the faster instructions gain nothing over float16 `mma`.
_MIN_INT8_BATCH = 16
_MIN_WGMMA_TOKENS = 32


@dataclass(frozen=True)
class Tile:
    """The settings of one kernel launch. Profiles store them under these names.

    Attention reads `columns` as the keys in a pipeline stage, and `rows` as the queries in a block.
    """

    __pydantic_config__ = {"extra": "forbid"}

    columns: int  # weight columns that each warp loads one loop iteration ahead
    rows: int = 64  # weight rows in a block, counting both the gate and the up matrix
    tokens: int = 8  # tokens in a block
    stages: int = 4  # pipeline stages in shared memory, for `wgmma` and attention
    waves: int = 2  # split-K is raised until there are this many blocks for each SM
    prefetch: int = 0  # loop iterations of weights that `matvec` prefetches into L2
    few_registers: bool = True  # dequantize just before each use, so that more blocks fit an SM
    dependent_launch: bool = False  # start the kernel while the previous one still runs
    wgmma: bool = True  # use `wgmma` on sm_90, from 32 tokens in a block
    int8: bool = False  # quantize activations to int8, for the faster integer `mma`
    gemm: bool = False  # dequantize a whole dense matrix, and multiply it with cuBLAS

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}")


def batch_for(tokens: float) -> int:
    """The smallest batch that holds so many tokens, or else the largest."""
    return next((batch for batch in BATCHES if batch >= tokens), BATCHES[-1])


def tile_key(architecture: str, kind: str, tokens: float) -> str:
    return f"{architecture}/{kind}/{batch_for(tokens)}"


def look_up(key: str, tuned: Mapping[str, Tile]) -> Tile:
    """The tuned tile for a key if there is one, and otherwise the default from tiles.toml."""
    if key in tuned:
        return tuned[key]
    settings: dict[str, Any] = {}
    for pattern, row in _default_rows().items():
        if _matches(key, pattern):
            settings |= row
            if "columns" in row:
                return Tile(**settings)
    raise KeyError(key)


def routes(key: str) -> dict[str, Tile]:
    """The routes that a key can take, by name, each with the settings that tuning starts from."""
    architecture, kind, batch = _parse_key(key)
    default = replace(look_up(key, {}), gemm=False)
    if kind.startswith("attention"):
        tiles = {"attention": default}
    elif kind == DELTA_NET:
        tiles = {DELTA_NET: default}
    elif batch <= MATVEC_TOKENS:
        tiles = {"matvec": default}
    else:
        tiles = _matmul_routes(architecture, FORMATS[kind], batch, default)
    if batch <= DECODE_TOKENS and is_hopper_or_later(architecture):
        for name, tile in list(tiles.items()):
            tiles[f"{name} with dependent launch"] = replace(tile, dependent_launch=True)
    return tiles


def alternatives(key: str, tile: Tile) -> dict[str, list[Any]]:
    """For each setting that the tile's route reads, the other values that are worth timing."""
    architecture, kind, batch = _parse_key(key)
    if kind == DELTA_NET:
        return {}
    is_attention = kind.startswith("attention")
    if is_attention:
        names = ["columns", "stages", "waves" if batch <= DECODE_TOKENS else "rows"]
    elif batch <= MATVEC_TOKENS:
        names = ["columns", "waves", "few_registers"]
        if is_hopper_or_later(architecture):
            names.append("prefetch")
    else:
        names = ["tokens", "rows", "columns", "waves"]
        names.append("stages" if uses_wgmma(architecture, tile) else "few_registers")

    def is_worth_timing(name: str, value: Any) -> bool:
        if value == getattr(tile, name):
            return False
        if name == "columns":
            return value <= 64 if is_attention else value >= 64
        if name == "tokens":
            return min(batch, MAX_TILE_TOKENS) // 4 <= value <= 2 * batch
        return True

    return {
        name: [value for value in CHOICES[name] if is_worth_timing(name, value)] for name in names
    }


def uses_wgmma(architecture: str, tile: Tile) -> bool:
    is_possible = architecture == "sm_90" and not tile.int8
    return is_possible and tile.wgmma and tile.tokens >= _MIN_WGMMA_TOKENS


def supports_int8(fmt: Format) -> bool:
    """Whether a weight type's groups line up with the integer `mma`, which sums 16 or 32 columns.

    A group's minimum is multiplied by the sum of its activations, which is kept for each 32.
    """
    group_multiple = 32 if fmt.minimum else 16
    return fmt.codes is not None and fmt.group % group_multiple == 0


def _matmul_routes(architecture: str, fmt: Format, batch: int, default: Tile) -> dict[str, Tile]:
    # These routes need more registers for each token than the default one.
    smaller = replace(default, columns=64, tokens=min(default.tokens, 64))
    if uses_wgmma(architecture, default):
        tiles = {"wgmma": default, "mma": replace(smaller, wgmma=False)}
    else:
        tiles = {"mma": default}
    if batch >= _MIN_INT8_BATCH and supports_int8(fmt):
        tiles["int8"] = replace(smaller, int8=True)
    if batch >= GEMM_BATCH:
        tiles["gemm"] = replace(default, gemm=True)
    return tiles


def _parse_key(key: str) -> tuple[str, str, int]:
    architecture, kind, batch = key.split("/")
    return architecture, kind, int(batch)


def _matches(key: str, pattern: str) -> bool:
    """Each part of a pattern lists globs, one of which must match that part of the key."""
    return all(
        any(fnmatchcase(part, glob) for glob in globs.split())
        for part, globs in zip(key.split("/"), pattern.split("/"), strict=True)
    )


@cache
def _default_rows() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
