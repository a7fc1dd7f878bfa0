"""Tells an attention task which tokens and which query heads are its own."""

from dataclasses import dataclass, replace

import jax.numpy as jnp

from llmdeploy.ops.cpu.codegen import Value
from llmdeploy.ops.cpu.handler import Buffers
from pallas_kernels.heads import Heads
from pallas_kernels.operands import AttentionMetadata, one_token_tiles

_TILE_FIELDS = 4  # in a row of `AttentionMetadata.tiles`
_POSITION_FIELD = 2


def tiles_over_selection(metadata: AttentionMetadata) -> AttentionMetadata:
    """In sparse attention, each token is a tile, at the end of a sequence of its selected keys."""
    if metadata.selection is None:
        return metadata
    last_column = metadata.selection.shape[1] - 1
    metadata = one_token_tiles(metadata)
    tiles = jnp.asarray(metadata.tiles)
    is_position = jnp.arange(_TILE_FIELDS) == _POSITION_FIELD
    return replace(metadata, tiles=jnp.where(is_position, jnp.minimum(tiles, last_column), tiles))


def load_num_tiles(buffers: Buffers) -> Value:
    """The number of query tiles that are not padding."""
    return buffers.table.fn.load_int32(buffers["live"], 1)


def load_first_tile_position(buffers: Buffers) -> Value:
    return buffers.table.fn.load_int32(buffers["tiles"], _POSITION_FIELD)


@dataclass(frozen=True)
class QueryTile:
    """Consecutive tokens of one sequence, and one KV head."""

    kv_head: Value
    first_token: Value  # its index in the step
    num_tokens: Value
    position: Value  # of the first token, in its sequence
    sequence: Value

    @classmethod
    def load(cls, buffers: Buffers, index: Value) -> QueryTile:
        """Neighbouring indices are neighbouring tiles of one KV head, which read the same keys."""
        num_tiles = load_num_tiles(buffers)
        kv_head = index // num_tiles
        fields = [
            index.fn.load_int32(buffers["tiles"], index % num_tiles * _TILE_FIELDS + i)
            for i in range(_TILE_FIELDS)
        ]
        return cls(kv_head, *fields)


class QuerySlice:
    """One of `num_slices` equal parts of a tile's queries, which are ordered [token, head]."""

    def __init__(self, buffers: Buffers, heads: Heads, index: Value, num_slices: int) -> None:
        self._queries_per_kv = heads.queries_per_kv
        tile = QueryTile.load(buffers, index // num_slices)
        self._kv_head = tile.kv_head
        self._start, end = (
            tile.num_tokens * heads.queries_per_kv * (index % num_slices + i) // num_slices
            for i in (0, 1)
        )
        self.num_queries = end - self._start

    def token_offset(self, query: Value) -> Value:
        """The token of one of the slice's queries, counted from the tile's first."""
        return (self._start + query) // self._queries_per_kv

    def query_head(self, query: Value) -> Value:
        return self._kv_head * self._queries_per_kv + (self._start + query) % self._queries_per_kv
