"""One warp's part of flash attention, on keys and values in shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu_sizes import THREADS, WARPS
from pallas_kernels.mosaic.attention_shape import Shape
from pallas_kernels.mosaic.merge import NEVER
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float, as_word

Scores = list[list[list[jax.Array]]]  # [stacked tile][8 keys][register]


@dataclass(frozen=True)
class Queries:
    """A block's queries. They are numbered through a tile's tokens and each token's heads."""

    key_head: jax.Array
    first: jax.Array
    count: jax.Array
    token: jax.Array  # the tile's first, and its position
    position: jax.Array
    last_position: jax.Array
    horizon: jax.Array | None  # every token sees this far ahead


class Warp:
    """Thread (r, q) of a warp holds queries r and r + 8 of each stacked tile: its *rows*."""

    def __init__(self, t: Threads, shape: Shape, queries: Queries, shared: Ref) -> None:
        self._t, self._shape, self._queries, self._shared = t, shape, queries, shared
        self._warp, self._lane, self._q = t.index() >> 5, t.index() & 31, t.index() & 3
        first = {name: t.each(0) for name in ("queries", "keys", "features")}
        first[shape.split] = self._warp
        self._first_key = first["keys"] * shape.warp_keys
        self._first_feature = first["features"] * shape.warp_features
        self._first_column = first["features"] * shape.warp_columns
        first_row = first["queries"] * 16 * shape.stacked + (self._lane >> 2)
        self._rows = [first_row + 8 * i for i in range(2 * shape.stacked)]
        # Rows past the block's last query repeat it.
        self.real_rows = [jnp.minimum(row, queries.count - 1) for row in self._rows]

    def load_queries(self, source: Ref, starts: list[Word]) -> list[list[list[Word]]]:
        """[stacked tile][16 features]: `mma` operands, from the word at which each row starts."""
        size, ragged = (
            self._shape.heads.head_dim,
            self._shape.heads.head_dim % self._shape.warp_features,
        )

        def word(start: Word, more: int) -> Word:
            feature = self._first_feature + more + 2 * self._q
            if not ragged:
                return self._t.load(source, start + (feature >> 1))[0]
            (pair,) = self._t.load(source, start + (jnp.minimum(feature, size - 2) >> 1))
            return jnp.where(feature < size, pair, 0)

        return [
            [
                [word(start, first + more) for more in (0, 8) for start in starts[m : m + 2]]
                for first in range(0, self._shape.warp_features, 16)
            ]
            for m in range(0, len(starts), 2)
        ]

    def start(self) -> Any:
        """For each row its top score and its sum of weights; for each stacked tile its outputs."""
        shape, zero = self._shape, self._t.each(0, jnp.float32)
        tops, totals = ([self._t.each(x, jnp.float32)] * len(self._rows) for x in (NEVER, 0))
        return tops, totals, [[[zero] * 4] * (shape.warp_columns // 8)] * shape.stacked

    def absorb(self, operands: Any, first_key: jax.Array, stage: jax.Array, state: Any) -> Any:
        """Takes in the stage that starts at word `stage`, and at position `first_key`."""
        shape, queries, (tops, totals, outputs) = self._shape, self._queries, state
        scores = self._scores(operands, stage)
        if shape.split == "features":
            scores = self._add_quarters(scores)
        hidden = first_key + shape.keys - 1 > queries.position
        if shape.heads.sliding_window:
            hidden |= first_key + shape.heads.sliding_window <= queries.last_position
        scores = lax.cond(hidden, lambda: self._masked(scores, first_key), lambda: scores)
        softened = [
            self._soften([x for four in scores[i // 2] for x in four[i % 2 * 2 :][:2]], *running)
            for i, running in enumerate(zip(tops, totals, strict=True))
        ]
        weights, fades, tops, totals = map(list, zip(*softened, strict=True))
        outputs = [
            [[value * fades[2 * m + i // 2] for i, value in enumerate(four)] for four in each]
            for m, each in enumerate(outputs)
        ]
        self._mix(outputs, weights, stage)
        return tops, totals, outputs

    def store(self, state: Any) -> None:
        """Leaves partial results in shared memory, for `merge`."""
        t, shape, (tops, totals, outputs) = self._t, self._shape, state
        first = self._warp * shape.queries if shape.split == "keys" else 0
        leads = (self._q == 0) & (self._first_column == 0)
        for i, row in enumerate(self._rows):
            start, total = (first + row) * shape.result_words, t.over_lanes(totals[i], jnp.add, 4)
            summary = [as_word(tops[i]), as_word(total)]
            t.store(self._shared, start + shape.heads.v_head_dim, summary, where=leads)
            for j, four in enumerate(outputs[i // 2]):
                two = list(map(as_word, four[i % 2 * 2 :][:2]))
                t.store(self._shared, start + self._first_column + 2 * self._q + 8 * j, two)

    def _scores(self, operands: Any, stage: jax.Array) -> Scores:
        t, shape, lane = self._t, self._shape, self._lane
        zeros = [t.each(0, jnp.float32)] * 4
        scores = [[zeros] * (shape.warp_keys // 8) for _ in operands]
        row = stage + (self._first_key + (lane >> 4) * 8 + (lane & 7)) * shape.row_words
        row += (lane >> 3 & 1) * 4
        for i, n in product(range(shape.warp_features // 16), range(0, shape.warp_keys // 8, 2)):
            feature = self._first_feature
            if shape.heads.head_dim % shape.warp_features:
                # Past the head's end its last features stand in, against queries of zero.
                feature = jnp.minimum(feature, shape.heads.head_dim - 16 - 16 * i)
            place = row + (feature >> 1)
            keys = t.load_matrices(self._shared, place, 8 * n * shape.row_words + 8 * i)
            for each, a in zip(scores, operands, strict=True):
                each[n] = t.mma(each[n], a[i], keys[:2])
                each[n + 1] = t.mma(each[n + 1], a[i], keys[2:])
        return scores

    def _add_quarters(self, scores: Scores) -> Scores:
        t, shape = self._t, self._shape
        start, fours = shape.stages * shape.stage_words, [x for each in scores for x in each]
        for i, four in enumerate(fours):
            t.store(self._shared, start + 4 * (i * THREADS + t.index()), list(map(as_word, four)))
        t.sync()

        def total(i: int) -> list[Any]:
            offsets = (start + 4 * (i * THREADS + 32 * warp) for warp in range(WARPS))
            quarters = [t.load(self._shared, 4 * self._lane, 4, offset=at) for at in offsets]
            return [reduce(jnp.add, map(as_float, words)) for words in zip(*quarters, strict=True)]

        count = shape.keys // 8
        return [[total(m * count + n) for n in range(count)] for m in range(shape.stacked)]

    def _masked(self, scores: Scores, first_key: jax.Array) -> Scores:
        queries, heads = self._queries, self._shape.heads
        own_key = first_key + self._first_key + 2 * self._q
        masked = [[list(four) for four in each] for each in scores]
        for i, row in enumerate(self.real_rows):
            age = ahead = (
                queries.position + lax.div(queries.first + row, heads.queries_per_kv) - own_key
            )
            if queries.horizon is not None:
                ahead = jnp.maximum(age, queries.horizon - own_key)
            for (n, four), odd in product(enumerate(masked[i // 2]), range(2)):
                key, register = 8 * n + odd, i % 2 * 2 + odd
                visible = ahead >= key
                if heads.sliding_window:
                    visible &= age < key + heads.sliding_window
                four[register] = jnp.where(visible, four[register], 2 * NEVER)
        return masked

    def _soften(self, scores: list[jax.Array], top: Any, total: Any) -> Any:
        """A row's weights as pairs, the factor that fades its past, and its new top and total."""
        new_top = self._t.over_lanes(reduce(jnp.maximum, scores, top), jnp.maximum, 4)
        powers, fade = [jnp.exp2(score - new_top) for score in scores], jnp.exp2(top - new_top)
        pairs = list(map(self._t.pair, powers[::2], powers[1::2]))
        return pairs, fade, new_top, sum(powers, total * fade)

    def _mix(self, outputs: list[list[Any]], weights: list[list[Word]], stage: jax.Array) -> None:
        t, shape, heads = self._t, self._shape, self._shape.heads
        key = (heads.planes - 1) * shape.keys + self._first_key + (self._lane & 15)
        column = heads.head_dim - heads.v_head_dim + self._first_column + (self._lane >> 4) * 8
        place = stage + key * shape.row_words + (column >> 1)
        for n, j in product(
            range(0, shape.warp_keys // 8, 2), range(0, shape.warp_columns // 8, 2)
        ):
            offset = 8 * n * shape.row_words + 4 * j
            values = t.load_matrices(self._shared, place, offset, transposed=True)
            for each, upper, lower in zip(outputs, weights[::2], weights[1::2], strict=True):
                a = [upper[n], lower[n], upper[n + 1], lower[n + 1]]
                each[j] = t.mma(each[j], a, values[:2])
                each[j + 1] = t.mma(each[j + 1], a, values[2:])
