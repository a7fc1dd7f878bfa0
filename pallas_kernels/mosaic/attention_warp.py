"""One warp's part of attention: 16 or 32 queries of one key head, over blocks of keys.

Keys and values go straight from the cache into `mma` operands. A thread reads eight neighbouring
features at once, which reorders them alike in queries and keys, and is undone in the output.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.heads import PAGE, Heads
from pallas_kernels.mosaic.cache_rows import CacheRow
from pallas_kernels.mosaic.merge import NEVER, last_seen, with_sink
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_word
from pallas_kernels.operands import Cache, Positions

_LARGEST_HELD_QUERY = 128  # larger heads read their queries again for each block of keys


@dataclass(frozen=True)
class Shape:
    heads: Heads
    keys: int  # in a step
    stacked: int  # tiles of 16 queries in a warp
    splits: int  # of the keys; 1 in prefill
    columns: int  # of the values


class Warp:
    """Thread (r, q) of a warp holds queries r and r + 8 of each stacked tile: its *rows*."""

    def __init__(
        self,
        t: Threads,
        shape: Shape,
        queries: Ref,
        cache: Cache,
        at: Positions,
        first_query: Any,
        first_column: jax.Array,
    ) -> None:
        self._t, self._shape, self._queries, self._cache = t, shape, queries, cache
        self._pages, self._first_column = at.pages, first_column
        self._key_head, heads = lax.axis_index("head"), shape.heads
        self._r, self._q = t.index() >> 2 & 7, t.index() & 3
        first, count, position, self._sequence = (
            at.tiles[lax.axis_index("tile"), i] for i in range(4)
        )
        self._horizon = None if at.horizons is None else at.horizons[self._sequence]
        self._last = last_seen(at, lax.axis_index("tile"))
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
            offset = jnp.minimum(first + key, self._last) & PAGE - 1
            return CacheRow(t, self._cache, heads, number, offset)

        # Zero, but not to the compiler, which would else keep a wide head's queries in registers.
        scores = self._scores([row(0, self._r + n) for n in range(0, shape.keys, 8)], page >> 31)
        rows = enumerate(zip(tops, totals, strict=True))
        softened = [self._soften(i, scores[i // 2], first, *running) for i, running in rows]
        weights, fades, tops, totals = map(list, zip(*softened, strict=True))
        outputs = [
            [[value * fades[2 * m + i // 2] for i, value in enumerate(four)] for four in each]
            for m, each in enumerate(outputs)
        ]
        for n in range(0, shape.keys // 8, 2):
            values = [row(heads.planes - 1, 2 * self._q + 8 * n + key) for key in (0, 1, 8, 9)]
            halves = zip(weights[::2], weights[1::2], strict=True)
            self._mix(outputs, [[a[n], b[n], a[n + 1], b[n + 1]] for a, b in halves], values)
        return tops, totals, outputs

    def _soften(self, row: int, scores: Any, first_key: Word, top: Any, total: Any) -> Any:
        """A row's weights as pairs, the factor that fades its past, and its new top and total."""
        t, window, masked = self._t, self._shape.heads.window, []
        age = ahead = self._positions[row] - first_key - 2 * self._q
        if self._horizon is not None:
            ahead = jnp.maximum(age, self._horizon - first_key - 2 * self._q)
        for eight, odd in product(range(len(scores)), range(2)):
            key = 8 * eight + odd
            visible = (ahead >= key) & (age < key + window) if window else ahead >= key
            masked.append(jnp.where(visible, scores[eight][row % 2 * 2 + odd], 2 * NEVER))
        new_top = t.over_lanes(reduce(jnp.maximum, masked, top), jnp.maximum, 4)
        powers, fade = [jnp.exp2(score - new_top) for score in masked], jnp.exp2(top - new_top)
        pairs = [t.pair(*powers[n : n + 2]) for n in range(0, len(powers), 2)]
        return pairs, fade, new_top, sum(powers, total * fade)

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
            start = row * shape.heads.value_size + self._first_column + 16 * self._q
            for first, odd in product(range(0, shape.columns // 8, 8), range(2)):
                eight = [four[i % 2 * 2 + odd] for four in outputs[i // 2][first : first + 8]]
                place = start + 8 * (first + odd)
                if shape.splits > 1:
                    words = list(map(as_word, eight))
                    t.store(refs[0], place, words[:4], where=valid)
                    t.store(refs[0], place + 4, words[4:], where=valid)
                else:
                    scaled = [value * factor for value in eight]
                    pairs = list(map(t.pair, scaled[::2], scaled[1::2]))
                    t.store(refs[0], place >> 1, pairs, where=valid)
