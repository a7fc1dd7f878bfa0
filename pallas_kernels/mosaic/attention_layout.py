"""How an attention block divides its work among its warps, and lays out its shared memory."""

from dataclasses import dataclass, replace
from typing import Literal

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.gpu_sizes import (
    DECODE_TOKENS,
    HEAD_DIM_MULTIPLE,
    MAX_HEAD_DIM_PER_WARP,
    THREADS,
    V_HEAD_DIM_MULTIPLE,
    WARPS,
)
from pallas_kernels.heads import PAGE_SIZE, Heads
from pallas_kernels.mosaic.launch import KernelConfig

WarpAxis = Literal["queries", "keys", "features"]

_MIN_STAGES = 2
# By warp axis, the fewest keys that are worth a block of their own.
_MIN_KEYS_PER_SPLIT = {"queries": 1, "keys": 128, "features": 256}


@dataclass(frozen=True)
class AttentionLayout:
    """The tile sizes of an attention block. A *query* is one query head of one token.

    `warp_axis` says what the block's four warps divide among themselves:

        queries     in prefill. Each warp attends to all of a stage's keys.
        keys        in decode, where there are few queries. The warps' results are merged.
        features    with large heads, such as MLA's. Each warp computes a quarter of every score,
                    and they add the quarters up in shared memory. Each then computes a quarter
                    of the output's features.
    """

    heads: Heads
    warp_axis: WarpAxis
    query_tiles: int  # `mma` tiles of 16 queries in each warp
    stage_keys: int
    num_stages: int

    @classmethod
    def choose(cls, config: KernelConfig, heads: Heads, num_tokens: int) -> AttentionLayout:
        """Follows the tile settings as far as shared memory allows."""
        assert heads.head_dim % HEAD_DIM_MULTIPLE == 0
        tile = config.tile
        is_decode = num_tokens <= DECODE_TOKENS
        layout = cls(
            heads,
            warp_axis="queries",
            query_tiles=1 if is_decode else tile.rows // (16 * WARPS),
            stage_keys=min(tile.columns, PAGE_SIZE),
            num_stages=tile.stages,
        )
        if heads.head_dim > MAX_HEAD_DIM_PER_WARP:
            assert heads.v_head_dim % V_HEAD_DIM_MULTIPLE == 0
            layout = replace(layout, warp_axis="features")
        elif is_decode:
            layout = replace(layout, warp_axis="keys", stage_keys=16 * WARPS)
        while layout.shared_words > config.max_shared_words and layout.num_stages > _MIN_STAGES:
            layout = replace(layout, num_stages=layout.num_stages - 1)
        while layout.shared_words > config.max_shared_words and layout.warp_keys > 16:
            layout = replace(layout, stage_keys=layout.stage_keys // 2)
        return layout

    @property
    def block_queries(self) -> int:
        warp_queries = 16 * self.query_tiles
        return warp_queries * WARPS if self.warp_axis == "queries" else warp_queries

    @property
    def warp_keys(self) -> int:
        """The keys of a stage that one warp attends to."""
        return self.stage_keys // WARPS if self.warp_axis == "keys" else self.stage_keys

    @property
    def warp_head_dim(self) -> int:
        """The features of queries and keys that one warp multiplies, padded for `mma`."""
        head_dim = self.heads.head_dim
        return 16 * ceil_div(head_dim, 16 * WARPS) if self.warp_axis == "features" else head_dim

    @property
    def warp_v_head_dim(self) -> int:
        """The features of the output that one warp computes."""
        v_head_dim = self.heads.v_head_dim
        return v_head_dim // WARPS if self.warp_axis == "features" else v_head_dim

    @property
    def min_keys_per_split(self) -> int:
        return _MIN_KEYS_PER_SPLIT[self.warp_axis]

    @property
    def row_words(self) -> int:
        """The stride of a key or a value in shared memory, padded to avoid bank conflicts."""
        return self.heads.head_dim // 2 + 4

    @property
    def stage_words(self) -> int:
        """A stage holds its keys, and then its values unless they are part of the keys (MLA)."""
        return self.heads.planes * self.stage_keys * self.row_words

    @property
    def partial_words(self) -> int:
        """A query's partial result: its output, its softmax maximum and sum, and padding."""
        return self.heads.v_head_dim + 4

    @property
    def partials_per_query(self) -> int:
        """The partial results that a block's warps leave for each query."""
        return WARPS if self.warp_axis == "keys" else 1

    @property
    def shared_words(self) -> int:
        """The stages are followed by the quarters of the scores. The results overwrite both."""
        mainloop_words = self.num_stages * self.stage_words
        if self.warp_axis == "features":
            mainloop_words += THREADS * self.query_tiles * self.stage_keys // 2
        result_words = self.partials_per_query * self.block_queries * self.partial_words
        return max(mainloop_words, result_words)
