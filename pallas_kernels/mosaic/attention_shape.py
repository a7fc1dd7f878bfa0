"""How an attention block shares its work out over its warps, and lays out its shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from pallas_kernels.gpu_sizes import DECODE_TOKENS, THREADS, WARPS
from pallas_kernels.heads import PAGE_SIZE, Heads
from pallas_kernels.tiles import Tile

_LARGEST_WHOLE_HEAD = 128  # one warp's registers hold the queries and outputs of such heads


@dataclass(frozen=True)
class Shape:
    """Warps take different queries in prefill, and different keys in decode.

    With large heads, such as MLA's, they take different features. Each then computes a quarter of
    every score, and they add the quarters up through shared memory.
    """

    heads: Heads
    split: Literal["queries", "keys", "features"]
    stacked: int  # tiles of 16 queries in a warp
    keys: int  # in a stage of the pipeline
    stages: int

    @classmethod
    def choose(cls, heads: Heads, tile: Tile, tokens: int, shared_words: int) -> Shape:
        decode = tokens <= DECODE_TOKENS
        stacked, keys = 1 if decode else tile.rows // 64, min(tile.columns, PAGE_SIZE)
        if heads.head_dim > _LARGEST_WHOLE_HEAD:
            shape = cls(heads, "features", stacked, keys, tile.stages)
        elif decode:
            shape = cls(heads, "keys", stacked, 16 * WARPS, tile.stages)
        else:
            shape = cls(heads, "queries", stacked, keys, tile.stages)
        while shape.shared_words > shared_words and shape.stages > 2:
            shape = replace(shape, stages=shape.stages - 1)
        while shape.shared_words > shared_words and shape.warp_keys > 16:
            shape = replace(shape, keys=shape.keys // 2)
        return shape

    @property
    def queries(self) -> int:
        """In a block."""
        return 16 * self.stacked * (WARPS if self.split == "queries" else 1)

    @property
    def warp_keys(self) -> int:
        return self.keys // WARPS if self.split == "keys" else self.keys

    @property
    def warp_features(self) -> int:
        size = self.heads.head_dim
        return 16 * -(-size // (16 * WARPS)) if self.split == "features" else size

    @property
    def warp_columns(self) -> int:
        """Of the values."""
        return self.heads.v_head_dim // (WARPS if self.split == "features" else 1)

    @property
    def row_words(self) -> int:
        """Of a key or a value. The padding puts eight rows in different banks."""
        return self.heads.head_dim // 2 + 4

    @property
    def stage_words(self) -> int:
        return self.heads.planes * self.keys * self.row_words

    @property
    def result_words(self) -> int:
        """Of one query's partial result: its outputs, its top score and its sum of weights."""
        return self.heads.v_head_dim + 4

    @property
    def results(self) -> int:
        """Partial results that a block's warps leave for each query."""
        return WARPS if self.split == "keys" else 1

    @property
    def shared_words(self) -> int:
        """The stages, then the quarters of the scores. At the end the results take their place."""
        scores = THREADS * self.stacked * self.keys // 2 if self.split == "features" else 0
        results = self.results * self.queries * self.result_words
        return max(self.stages * self.stage_words + scores, results)
