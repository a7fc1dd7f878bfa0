"""Flash attention over the paged cache.

Each warp works alone on 16 or 32 queries of one key head, and reads keys and values straight into
`mma` operands. In prefill a block's warps take different queries. In decode they take different
keys, as do further blocks, and `merge` joins the parts. A thread reads eight neighbouring features
at once, which reorders them alike in queries and keys, and is undone when the output is stored.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.heads import PAGE, Heads
from pallas_kernels.mosaic.cache_rows import CacheRow
from pallas_kernels.mosaic.merge import NEVER, KeyBlocks, merge, with_sink
from pallas_kernels.mosaic.projection import run_with
from pallas_kernels.mosaic.threads import WARPS, Ref, Threads, Word, as_word
from pallas_kernels.operands import Cache, Positions
from pallas_kernels.tiles import DECODE_TOKENS, MOST_KEY_SPLITS, Tile

_LARGEST_HELD_QUERY = 128  # larger heads read their queries again for each block of keys
_MOST_VALUE_COLUMNS = 128  # wider values are shared out over blocks, to fit the registers


def tile_tokens(heads: Heads, tile: Tile, tokens: int) -> int:
    return max(1, (16 if tokens <= DECODE_TOKENS else tile.rows) // heads.group)


@dataclass(frozen=True)
class _Shape:
    heads: Heads
    keys: int  # in a step
    stacked: int  # tiles of 16 queries in a warp
    splits: int  # of the keys; 1 in prefill
    columns: int  # of the values


def attention(
    t: Threads,
    tile: Tile,
    processors: int,
    queries: jax.Array,
    cache: Cache,
    heads: Heads,
    at: Positions,
    sinks: jax.Array | None,
) -> jax.Array:
    tokens, decode, keys = len(queries), len(queries) <= DECODE_TOKENS, min(tile.columns, PAGE)
    columns = max(n for n in range(64, _MOST_VALUE_COLUMNS + 1, 64) if heads.value_size % n == 0)
    block_queries = 16 if decode else tile.rows
    parts = heads.value_size // columns
    query_blocks = -(-at.tile_tokens * heads.group // block_queries)
    blocks = len(at.pages) * heads.keys * query_blocks * parts
    most = min(MOST_KEY_SPLITS, at.pages.shape[1] * PAGE // keys)
    split_blocks = (
        max(1, min(-(-tile.waves * processors // blocks), most // WARPS)) if decode else 1
    )
    shape = _Shape(
        heads,
        keys,
        1 if decode else tile.rows // 64,
        WARPS * split_blocks if decode else 1,
        columns,
    )

    def body(refs: Any, *outputs: Ref) -> None:
        queries, cache, at, sinks = refs
        number, work, warp = lax.axis_index("tile"), lax.axis_index("work"), t.index() >> 5
        work, split_block = lax.div(work, split_blocks), lax.rem(work, split_blocks)
        first_query = lax.div(work, parts) * block_queries + (
            0 if decode else warp * 16 * shape.stacked
        )
        span = KeyBlocks.of(at.tiles, number, heads, keys)
        steps = lax.div(span.count - split_block * WARPS + shape.splits - 1, shape.splits)

        @pl.when((at.tiles[number, 1] > 0) & (steps > 0))
        def _() -> None:
            own = _Warp(t, shape, queries, cache, at, first_query, lax.rem(work, parts) * columns)
            split = split_block * WARPS + warp if decode else t.each(0)
            state = lax.fori_loop(
                0,
                steps,
                lambda i, state: own.absorb(span.first + split + i * shape.splits, state),
                own.start(),
            )
            own.store(state, split, outputs, sinks)

    lead = (tokens, heads.queries, shape.splits)
    out_type = [jax.ShapeDtypeStruct((*lead, size), jnp.float32) for size in (heads.value_size, 2)]
    outputs = run_with(
        t,
        body,
        "attention",
        (queries, cache, at, sinks),
        out_type=out_type
        if decode
        else [jax.ShapeDtypeStruct((tokens, heads.queries * heads.value_size), jnp.float16)],
        grid=(len(at.tiles), heads.keys, query_blocks * parts * split_blocks),
        grid_names=("tile", "head", "work"),
    )
    return merge(t, outputs[0], outputs[1], heads, at, keys, sinks) if decode else outputs[0]


class _Warp:
    """Thread (r, q) of a warp holds queries r and r + 8 of each stacked tile: its *rows*."""

    def __init__(
        self,
        t: Threads,
        shape: _Shape,
        queries: Ref,
        cache: Cache,
        at: Positions,
        first_query: Any,
        first_column: jax.Array,
    ) -> None:
        self._t, self._shape, self._queries, self._cache, self._pages = (
            t,
            shape,
            queries,
            cache,
            at.pages,
        )
        self._first_column, self._key_head, heads = (
            first_column,
            lax.axis_index("head"),
            shape.heads,
        )
        self._r, self._q = t.index() >> 2 & 7, t.index() & 3
        first, count, position, self._sequence = (
            at.tiles[lax.axis_index("tile"), i] for i in range(4)
        )
        self._last = position + count - 1
        numbers = [first_query + self._r + 8 * i for i in range(2 * shape.stacked)]
        self._valid = [number < count * heads.group for number in numbers]
        offsets = [jnp.minimum(lax.div(number, heads.group), count - 1) for number in numbers]
        self._positions = [position + offset for offset in offsets]
        self._heads = [
            self._key_head * heads.group + lax.rem(number, heads.group) for number in numbers
        ]
        self._rows = [
            (first + offset) * heads.queries + head
            for offset, head in zip(offsets, self._heads, strict=True)
        ]
        features = range(0, heads.size, 32) if heads.size <= _LARGEST_HELD_QUERY else ()
        self._held = {feature: self._load_queries(feature, 0) for feature in features}

    def _load_queries(self, feature: int, nothing: Any) -> list[list[Word]]:
        places = (row * (self._shape.heads.size // 2) + 4 * self._q + nothing for row in self._rows)
        return [self._t.load(self._queries, place, 4, offset=feature // 2) for place in places]

    def start(self) -> Any:
        """For each row its top score and its sum of weights; for each stacked tile its outputs."""
        shape, zero = self._shape, self._t.each(0, jnp.float32)
        tops, totals = ([self._t.each(x, jnp.float32)] * len(self._rows) for x in (NEVER, 0))
        return tops, totals, [[[zero] * 4] * (shape.columns // 8)] * shape.stacked

    def absorb(self, block: Word, state: Any) -> Any:
        t, shape, heads, (tops, totals, outputs) = self._t, self._shape, self._shape.heads, state
        first = block * shape.keys
        # Places past the sequence's end may hold NaN, so the last key stands in for them.
        page_number = jnp.minimum(first, self._last) >> PAGE.bit_length() - 1
        (page,) = t.load(self._pages, self._sequence * self._pages.shape[1] + page_number)

        def row(plane: int, key: Word) -> CacheRow:
            number = (page * heads.keys + self._key_head) * heads.planes + plane
            return CacheRow(
                t, self._cache, heads, number, jnp.minimum(first + key, self._last) & PAGE - 1
            )

        # Zero, but not to the compiler, which would else keep a wide head's queries in registers.
        scores = self._scores([row(0, self._r + n) for n in range(0, shape.keys, 8)], page >> 31)
        weights, fades, new_tops, new_totals = [], [], [], []
        for i, position in enumerate(self._positions):
            age = position - first - 2 * self._q
            own = [
                (n, scores[i // 2][n // 8][i % 2 * 2 + n % 2])
                for b in range(0, shape.keys, 8)
                for n in (b, b + 1)
            ]
            seen = [
                (age >= n) & (age < n + heads.window) if heads.window else age >= n for n, _ in own
            ]
            masked = [
                jnp.where(visible, score, 2 * NEVER)
                for visible, (_, score) in zip(seen, own, strict=True)
            ]
            top = t.over_lanes(reduce(jnp.maximum, masked, tops[i]), jnp.maximum, 4)
            powers, fade = [jnp.exp2(score - top) for score in masked], jnp.exp2(tops[i] - top)
            weights.append([t.pair(*powers[n : n + 2]) for n in range(0, len(powers), 2)])
            fades.append(fade)
            new_tops.append(top)
            new_totals.append(sum(powers, totals[i] * fade))
        outputs = [
            [[value * fades[2 * m + i // 2] for i, value in enumerate(four)] for four in each]
            for m, each in enumerate(outputs)
        ]
        for n in range(0, shape.keys // 8, 2):
            rows = [row(heads.planes - 1, 2 * self._q + 8 * n + key) for key in (0, 1, 8, 9)]
            self._mix(
                outputs,
                [
                    [w[n + j] for j in (0, 1) for w in weights[2 * m : 2 * m + 2]]
                    for m in range(shape.stacked)
                ],
                rows,
            )
        return new_tops, new_totals, outputs

    def _scores(self, rows: list[CacheRow], nothing: Word) -> list[list[list[jax.Array]]]:
        """[stacked tile][8 keys][register]."""
        t = self._t
        scores = [[[t.each(0, jnp.float32)] * 4 for _ in rows] for _ in range(self._shape.stacked)]
        for feature in range(0, self._shape.heads.size, 32):
            queries = self._held.get(feature) or self._load_queries(feature, nothing)
            for n, key in enumerate([row.read(8 * self._q, feature) for row in rows]):
                for m, each in enumerate(scores):
                    upper, lower = queries[2 * m : 2 * m + 2]
                    for j in (0, 2):
                        a = [upper[j], lower[j], upper[j + 1], lower[j + 1]]
                        each[n] = t.mma(each[n], a, key[j : j + 2])
        return scores

    def _mix(
        self, outputs: list[list[Any]], weights: list[list[Word]], rows: list[CacheRow]
    ) -> None:
        """Adds 16 keys' values. Column c of output j of each 64 is feature 8c + j."""
        t, heads = self._t, self._shape.heads
        for column in range(0, self._shape.columns, 64):
            values = [
                row.read(self._first_column + 8 * self._r, heads.size - heads.value_size + column)
                for row in rows
            ]
            for j in range(8):
                b = [
                    t.permute(values[k][j // 2], values[k + 1][j // 2], 0x7632 if j % 2 else 0x5410)
                    for k in (0, 2)
                ]
                for each, a in zip(outputs, weights, strict=True):
                    each[column // 8 + j] = t.mma(each[column // 8 + j], a, b)

    def store(self, state: Any, split: Word, refs: tuple[Ref, ...], sinks: Ref) -> None:
        t, shape, (tops, totals, outputs) = self._t, self._shape, state
        for i, valid in enumerate(self._valid):
            total, row = t.over_lanes(totals[i], jnp.add, 4), self._rows[i] * shape.splits + split
            if shape.splits > 1:
                leads = valid & (self._q == 0) & (self._first_column == 0)
                t.store(refs[1], 2 * row, [as_word(tops[i]), as_word(total)], where=leads)
            else:
                factor = with_sink(t, tops[i], total, sinks, self._heads[i])
            for first, c in (
                (first, c) for first in range(0, shape.columns // 8, 8) for c in (0, 1)
            ):
                eight = [four[i % 2 * 2 + c] for four in outputs[i // 2][first : first + 8]]
                place = (
                    row * shape.heads.value_size
                    + self._first_column
                    + 16 * self._q
                    + 8 * (first + c)
                )
                if shape.splits > 1:
                    for j in (0, 4):
                        t.store(
                            refs[0], place + j, list(map(as_word, eight[j : j + 4])), where=valid
                        )
                else:
                    pairs = [
                        t.pair(eight[j] * factor, eight[j + 1] * factor) for j in range(0, 8, 2)
                    ]
                    t.store(refs[0], place >> 1, pairs, where=valid)
