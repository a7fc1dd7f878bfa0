"""Flash attention over the paged KV cache.

A block takes some queries of one key head, and streams keys and values through shared memory. In
decode, several blocks split the keys, and the one that ends last merges their results. In the
smallest steps the blocks also apply RoPE and write the cache, so that a layer needs one launch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu_sizes import DECODE_TOKENS, FUSED_ROPE_TOKENS, MOST_KEY_SPLITS, WARPS
from pallas_kernels.heads import PAGE_SIZE
from pallas_kernels.mosaic.attention_shape import Shape
from pallas_kernels.mosaic.attention_warp import Queries, Warp
from pallas_kernels.mosaic.cache_rows import CacheRow
from pallas_kernels.mosaic.launch import Target, launch, shared_array, zeroed_counters
from pallas_kernels.mosaic.merge import Merged, merge
from pallas_kernels.mosaic.rope import NewTokens, rotate_and_cache
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float

_LEAST_KEYS = {"queries": 1, "keys": 128, "features": 256}  # that are worth a block of their own
_CONVERTED_AT_ONCE = 1 << 18  # bits of a cache that is not float16: 64 registers of each thread


def attention(target: Target, new: NewTokens, sinks: jax.Array | None) -> jax.Array:
    """float16 [tokens, features]. The new tokens join the cache."""
    t, heads, at, tokens = target.threads, new.heads, new.at, len(new.qkv)
    shape = Shape.choose(heads, target.tile, tokens, target.shared_words)
    fused = tokens <= FUSED_ROPE_TOKENS and at.starts is not None and at.horizons is None
    rotated = None if fused else rotate_and_cache(t, new)
    query_blocks = -(-at.tile_tokens * heads.queries_per_kv // shape.queries)
    groups, splits = len(at.tiles) * heads.num_kv_heads * query_blocks, 1
    if tokens <= DECODE_TOKENS:
        worthwhile = -(-at.pages.shape[1] * PAGE_SIZE // _LEAST_KEYS[shape.split])
        wanted = -(-target.tile.waves * target.processors // groups)
        splits = min(wanted, worthwhile, MOST_KEY_SPLITS)
    part_words = groups * splits * shape.queries * shape.result_words if splits > 1 else 1

    def body(refs: Any, y: Ref, parts: Ref, shared: Ref) -> None:
        new, rotated, sinks, counters = refs
        # Later tiles see more keys, so they start first.
        tile, work = len(at.tiles) - 1 - lax.axis_index("tile"), lax.axis_index("work")
        key_head, query_block = lax.axis_index("head"), lax.div(work, splits)
        block = _Block(t, shape, new, shared, tile, key_head, query_block)
        block.take_split(lax.rem(work, splits), splits)
        group = (tile * heads.num_kv_heads + key_head) * query_blocks + query_block
        merge_rows = partial(merge, t, shape, rows=block.queries.count)
        merge_warps = partial(merge_rows, shared, first_part=0, parts=shape.results)
        finish = partial(block.store, y, sinks)

        def merge_splits() -> None:
            own = group * splits + block.split
            merge_warps(lambda merged: merged.store_as_part(t, shape, parts, own))
            pl.when(t.arrives_last(counters, group, block.splits))(
                lambda: merge_rows(parts, finish, first_part=group * splits, parts=block.splits)
            )

        @pl.when((block.queries.count > 0) & (block.split < block.splits))
        def _() -> None:
            block.attend(rotated)
            if splits == 1:
                merge_warps(finish)
            else:
                lax.cond(block.splits > 1, merge_splits, lambda: merge_warps(finish))

    return launch(
        t,
        body,
        "attention",
        (new, rotated, sinks, zeroed_counters(groups if splits > 1 else 0)),
        out_type=[
            jax.ShapeDtypeStruct((tokens, heads.num_heads * heads.v_head_dim), jnp.float16),
            jax.ShapeDtypeStruct((part_words,), jnp.float32),
        ],
        scratch_types=[shared_array(shape.shared_words)],
        grid={"tile": len(at.tiles), "head": heads.num_kv_heads, "work": query_blocks * splits},
    )[0]


class _Block:
    def __init__(
        self,
        t: Threads,
        shape: Shape,
        new: NewTokens,
        shared: Ref,
        tile: jax.Array,
        key_head: jax.Array,
        query_block: jax.Array,
    ) -> None:
        self._t, self._shape, self._heads = t, shape, shape.heads
        self._new, self._shared = new, shared
        token, count, position, self._sequence = (new.at.tiles[tile, i] for i in range(4))
        self._sequence = jnp.where(count > 0, self._sequence, 0)
        first = query_block * shape.queries
        self.queries = Queries(
            key_head=key_head,
            first=first,
            count=jnp.minimum(count * shape.heads.queries_per_kv - first, shape.queries),
            token=token,
            position=position,
            last_position=position + count - 1,
            horizon=None if new.at.horizons is None else new.at.horizons[self._sequence],
        )
        self._last_key = self.queries.last_position
        if self.queries.horizon is not None:
            self._last_key = jnp.maximum(self._last_key, self.queries.horizon)

    def take_split(self, split: jax.Array, most: int) -> None:
        """Stages of keys go to the splits in turn. A short sequence uses fewer splits."""
        keys, window = self._shape.keys, self._heads.sliding_window
        oldest = jnp.maximum(self.queries.position - window + 1, 0) if window else 0
        self._first_stage = lax.div(oldest, keys)
        self._stages = lax.div(self._last_key, keys) + 1 - self._first_stage
        least = -(-_LEAST_KEYS[self._shape.split] // keys)
        self.split, self.splits = split, jnp.minimum(lax.div(self._stages + least - 1, least), most)

    def attend(self, rotated: Ref | None) -> None:
        """Leaves each warp's partial results in shared memory."""
        t, shape = self._t, self._shape
        warp = Warp(t, shape, self.queries, self._shared)
        if rotated is None:
            # The last stage is not filled until every warp holds its queries.
            source, start = self._shared, (shape.stages - 1) * shape.stage_words
            self._rotate(start)
            t.sync()
            starts = [start + row * shape.row_words for row in warp.real_rows]
        else:
            source = rotated
            starts = [
                self._query_number(row) * (shape.heads.head_dim // 2) for row in warp.real_rows
            ]
        steps = lax.div(self._stages - self.split + self.splits - 1, self.splits)

        def first_key(step: Any) -> jax.Array:
            return (self._first_stage + self.split + step * self.splits) * shape.keys

        def stage(step: Any) -> jax.Array:
            return lax.rem(step, shape.stages) * shape.stage_words

        def fetch(step: jax.Array) -> None:
            pl.when(step < steps)(lambda: self._fetch(first_key(step), stage(step)))
            t.commit_copies()

        pl.loop(0, shape.stages - 1)(fetch)
        operands = warp.load_queries(source, starts)

        def advance(step: jax.Array, state: Any) -> Any:
            t.wait_for_copies(shape.stages - 2)
            t.sync()  # this stage is whole, and every warp is done with the one before
            fetch(step + shape.stages - 1)
            return warp.absorb(operands, first_key(step), stage(step), state)

        state = lax.fori_loop(0, steps, advance, warp.start())
        t.sync()
        warp.store(state)
        t.sync()

    def store(self, y: Ref, sinks: Ref, merged: Merged) -> None:
        t, total, number = self._t, merged.total, self._query_number(merged.row)
        if sinks is not None:  # a sink is a key that is always seen, and has no value
            (sink,) = t.load(sinks, lax.rem(number, self._heads.num_heads))
            total += jnp.exp2(as_float(sink) * math.log2(math.e) - merged.top)
        factor = 1 / total
        scaled = [value * factor for value in merged.outputs]
        place = number * (self._heads.v_head_dim // 2) + (merged.feature >> 1)
        t.store(y, place, list(map(t.pair, scaled[::2], scaled[1::2])), where=merged.valid)

    def _token_and_head(self, row: Word) -> tuple[Word, Word]:
        queries, group = self.queries, self._heads.queries_per_kv
        number = queries.first + row
        token = queries.token + lax.div(number, group)
        return token, queries.key_head * group + lax.rem(number, group)

    def _query_number(self, row: Word) -> Word:
        """Among all of the step's."""
        token, head = self._token_and_head(row)
        return token * self._heads.num_heads + head

    def _rotate(self, query_start: int) -> None:
        """Puts the queries in shared memory, and the new keys and values in the cache.

        No block can wait for another, so each one that reads a new token caches all that it sees.
        """
        t, heads, queries = self._t, self._heads, self.queries
        assert self._new.at.starts is not None
        start = self._new.at.starts[self._sequence]

        def reads(position: jax.Array) -> jax.Array:
            number = lax.div(position, self._shape.keys) - self._first_stage
            return lax.rem(number, self.splits) == self.split

        # So few tokens lie in at most two stages.
        new_rows = (queries.last_position + 1 - start) * heads.planes
        jobs = queries.count + jnp.where(reads(start) | reads(queries.last_position), new_rows, 0)

        @pl.loop(0, lax.div(jobs + WARPS - 1, WARPS))
        def _(round: jax.Array) -> None:
            number = round * WARPS + (t.index() >> 5)
            job = jnp.minimum(number, jobs - 1)
            is_query, row = job < queries.count, job - queries.count
            query_token, query_head = self._token_and_head(job)
            token = queries.token + start - queries.position + lax.div(row, heads.planes)
            head = (
                heads.num_heads + lax.rem(row, heads.planes) * heads.num_kv_heads + queries.key_head
            )
            self._new.rotate(
                t,
                jnp.where(is_query, query_token, token),
                jnp.where(is_query, query_head, head),
                where=number < jobs,
                queries=self._shared,
                query_start=query_start + job * self._shape.row_words,
            )

    def _fetch(self, first_key: jax.Array, stage: jax.Array) -> None:
        """Fills a stage with float16, eight threads to a key. Other types are converted."""
        t, shape, heads, cache = self._t, self._shape, self._heads, self._new.cache
        pages, vector = self._new.at.pages, t.index() & 7
        page = pages[self._sequence, lax.div(first_key, PAGE_SIZE)]
        first_plane = (page * heads.num_kv_heads + self.queries.key_head) * heads.planes
        is_float16 = cache.kind.dtype == "float16"

        def sixteen_keys(i: jax.Array) -> None:
            key, stores = 16 * i + (t.index() >> 3), list[Callable[[], None]]()
            # Places past the sequence's end may hold NaN, so its last key stands in for them.
            offset = jnp.minimum(first_key + key, self._last_key) & PAGE_SIZE - 1
            for plane in range(heads.planes):
                row = CacheRow(t, cache, heads, t.each(first_plane + plane), offset)
                place = stage + (plane * shape.keys + key) * shape.row_words + 4 * vector
                for more in range(0, heads.head_dim, 64):
                    ragged = more + 64 > heads.head_dim
                    where, own = (vector < 4, vector & 3) if ragged else (None, vector)
                    if is_float16:
                        row.copy_async(8 * own, more, self._shared, place, where)
                    else:
                        pairs, to = row.read(8 * own, more), place + more // 2
                        stores.append(partial(t.store, self._shared, to, pairs, where=where))
            for store in stores:
                store()

        bits = heads.planes * shape.keys * heads.head_dim * cache.kind.bits
        unroll = is_float16 or bits <= _CONVERTED_AT_ONCE
        pl.loop(0, shape.keys // 16, unroll=unroll)(sixteen_keys)
