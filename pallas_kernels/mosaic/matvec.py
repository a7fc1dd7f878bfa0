"""Matmul for a few tokens, which is bound by memory.

A block takes only 16 rows, so that small matrices still fill the chip, and its four warps split
the columns. The norm, the biases, a gate and the residual are all inside. With experts, a block
reads only its own token's expert, and the experts' weighted sum is inside too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.fragments import STEP, TILE_ROWS
from pallas_kernels.gpu_sizes import MATVEC_TOKENS, MOST_SPLITS, THREADS, WARPS
from pallas_kernels.mosaic.activations import (
    FLOAT16_WORDS,
    Activations,
    Row,
    SharedRows,
    copy_vectors,
)
from pallas_kernels.mosaic.launch import SplitSum, Target, launch, shared_array
from pallas_kernels.mosaic.projection import Loaded, Projection, Segment, for_own_segment
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float, as_word

_SUMS = 2 * THREADS * WARPS  # words: each warp's result for each matrix of a gate


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Choices:
    """Each token uses several matrices of a stack. x has a row for each token, or each choice."""

    used: int = field(metadata={"static": True})
    routes: jax.Array | None = None  # int32 [tokens, used]; without them, choice i is matrix i
    weights: jax.Array | None = None  # float32 [tokens, used], to add the results up with


@dataclass(frozen=True)
class _Columns:
    """A block takes `rounds`, in each of which a warp takes `depth` units."""

    unit: int
    depth: int
    rounds: int
    splits: int

    @classmethod
    def plan(cls, target: Target, call: Projection, splits: int) -> _Columns:
        units = -(-call.x.columns // call.unit)
        each = -(-units // (WARPS * splits))
        deepest = max(1, target.tile.columns // (2 if call.gate else 1) // call.unit)
        rounds = -(-each // deepest)
        depth = -(-each // rounds)
        return cls(call.unit, depth, rounds, -(-units // (WARPS * depth * rounds)))

    @property
    def round(self) -> int:
        return WARPS * self.depth * self.unit

    @property
    def share(self) -> int:
        """Zeros pad x to whole rounds, so that the loop has no ragged end."""
        return self.rounds * self.round

    def shared_words(self, tokens: int) -> int:
        return tokens * SharedRows.stride(self.share // 2)


def fits(target: Target, call: Projection, tokens: int) -> bool:
    """Whether so many rows of x fit in shared memory."""
    return _Columns.plan(target, call, 1).shared_words(tokens) + _SUMS <= target.shared_words


@dataclass(frozen=True)
class _Group:
    """The tokens of one block, or its one choice of one token."""

    token: jax.Array  # the first
    x_row: jax.Array
    y_row: jax.Array
    choice: Any = 0
    matrix: Any = 0
    is_present: Any = True  # a routed expert may be on another device, or the token padding

    @classmethod
    def of_choice(
        cls, number: jax.Array, call: Projection, choices: Choices, groups: int
    ) -> _Group:
        token, choice = lax.div(number, choices.used), lax.rem(number, choices.used)
        x_row = lax.div(number, groups // call.x.values.shape[0])
        y_row = number if choices.weights is None else token
        if choices.routes is None:
            return cls(token, x_row, y_row, choice, matrix=choice)
        route = choices.routes[token, choice]
        is_present = (token < call.live[0]) & (route < call.linears[0].matrix.shape[0])
        return cls(token, x_row, y_row, choice, jnp.where(is_present, route, 0), is_present)


def matvec(target: Target, call: Projection, choices: Choices | None = None) -> jax.Array:
    """[tokens, outputs], or [tokens, used, outputs] with choices that have no weights."""
    t, x_rows, row_blocks = target.threads, len(call.x.values), call.blocks(TILE_ROWS)
    routed = choices is not None and choices.routes is not None
    summed = choices is not None and choices.weights is not None
    if choices:
        tokens = x_rows // choices.used if choices.routes is None else len(choices.routes)
        groups, block_tokens, splits = tokens * choices.used, 1, 1
    else:
        tokens, block_tokens = x_rows, min(x_rows, MATVEC_TOKENS)
        groups = -(-tokens // block_tokens)
        splits = target.tile.waves * target.processors // (groups * row_blocks)
    columns = _Columns.plan(target, call, max(1, min(splits, MOST_SPLITS)))
    if choices and summed:
        total = SplitSum(tokens * row_blocks, choices.used, 1)
    else:
        total = SplitSum(groups * row_blocks, columns.splits, 2 if call.gate else 1)
    factor = call.x.rounded_factor

    def body(refs: Any, y: Ref, partial_sums: Ref, shared: Ref, sums: Ref) -> None:
        call, grids, choices, counters = refs
        number, split, block = map(lax.axis_index, ("group", "split", "rows"))
        staged = SharedRows(t, shared, block_tokens, columns.share // 2)
        add_parts = partial(total.add, t, scratch=partial_sums, counters=counters)
        if routed:  # which weights to load is an input
            t.wait_for_inputs()
        if choices:
            group = _Group.of_choice(number, call, choices, groups)
        else:
            first = number * block_tokens
            group = _Group(token=first, x_row=first, y_row=first)

        def compute(segment: Segment, tile: jax.Array) -> None:
            stream = _Stream(target, segment, columns, tile, split * columns.share)
            if not routed:
                t.wait_for_inputs()
            live = jnp.minimum(jnp.minimum(call.live[0], tokens) - group.token, block_tokens)
            # A lone group is never padding, and a branch would hold up its first weights.
            pl.when(groups == 1 or live > 0)(partial(multiply, segment, stream, live))

        def multiply(segment: Segment, stream: _Stream, live: jax.Array) -> None:
            token, row = t.index() >> 4, stream.tile * TILE_ROWS + (t.index() & 15)
            finishers = [source.finisher(row, factor) for source in segment.sources]
            output = segment.locate(group.y_row + token, row, token < live)

            def finished(values: Sequence[jax.Array]) -> list[jax.Array]:
                return [finish(value) for finish, value in zip(finishers, values, strict=True)]

            _stage(staged, call.x, group.x_row, live, stream.first_column, sums)
            rounds = jnp.where(group.is_present, columns.rounds, 0) if summed else columns.rounds
            values = _sum_over_warps(t, stream.multiply(staged, rounds), sums)
            if summed:
                weighted = finished(values)[0] * as_float(t.load(choices.weights, number)[0])
                add_parts(
                    [jnp.where(t.each(group.is_present, bool), weighted, 0)],
                    partial(segment.store, y, output),
                    group=group.token * row_blocks + block,
                    part=group.choice,
                )
            else:
                add_parts(
                    values,
                    lambda totals: segment.store(y, output, finished(totals)),
                    group=number * row_blocks + block,
                    part=split,
                )

        # An expert on another device is skipped, but a sum still has to count it.
        @pl.when(group.token < call.live[0] if summed else group.is_present)
        def _() -> None:
            matrix = group.matrix
            for_own_segment(t, call, grids, compute, expert=matrix, block=block, rows=TILE_ROWS)

    lead = (tokens, choices.used) if choices and not summed else (tokens,)
    return launch(
        t,
        body,
        "matvec",
        (call, call.grids(), choices, total.counters()),
        out_type=[call.result_type(*lead), total.scratch_type()],
        scratch_types=[shared_array(columns.shared_words(block_tokens)), shared_array(_SUMS)],
        grid={"group": groups, "split": columns.splits, "rows": row_blocks},
        body_waits=True,
    )[0]


def _stage(
    staged: SharedRows, x: Activations, first_row: Any, rows: Any, first_column: Any, scratch: Ref
) -> None:
    """Copies the block's share of x to shared memory, as float16."""
    t, first_vector = staged.t, first_column >> 3

    @pl.loop(0, rows)
    def _(i: jax.Array) -> None:
        row = Row(t, x, first_row + i, scratch, slot=i)
        vectors, write = staged.row_words // 4, partial(staged.write, i)
        copy_vectors(t, vectors, lambda vector: row.pairs(first_vector + vector), write)

    t.sync()


class _Stream:
    """A block's weights. Making it starts their first loads, which need no input of the kernel."""

    def __init__(
        self, target: Target, segment: Segment, columns: _Columns, tile: jax.Array, first: jax.Array
    ) -> None:
        self._t, self._sources, self._columns = target.threads, segment.sources, columns
        self.tile, self.first_column = tile, first
        self._few_registers = target.tile.few_registers
        self._ahead, thread = min(target.tile.prefetch, columns.rounds - 1), self._t.index()
        self._starts = [((thread >> 5) + WARPS * i) * columns.unit for i in range(columns.depth)]
        self._loaded = [
            [source.load(tile, first + start, columns.unit) for source in self._sources]
            for start in self._starts
        ]
        self._t.keep_early(jax.tree.leaves(self._loaded))
        if self._ahead:
            self._prefetch(thread + 1, thread < self._ahead)

    def multiply(self, staged: SharedRows, rounds: Any) -> list[list[jax.Array]]:
        """This warp's sums for each matrix."""
        t, columns = self._t, self._columns

        def advance(round: jax.Array, carried: tuple[Any, list[list[Loaded]]]) -> Any:
            sums, loaded = carried
            if 0 < self._ahead < columns.rounds - 1:
                later = t.each(round + self._ahead + 1)
                self._prefetch(later, (t.index() == 0) & (later < columns.rounds))
            for start, slot in zip(self._starts, loaded, strict=True):
                column = start + round * columns.round
                # The last round loads its own weights again, which are still in a cache.
                following = start + jnp.minimum(round + 1, columns.rounds - 1) * columns.round
                for chains, source, own in zip(sums, self._sources, slot, strict=True):
                    steps = source.steps(own, self.tile, self.first_column + following)
                    for i, (record, step) in enumerate(steps):
                        if self._few_registers:
                            t.limit_reordering()
                        word = i * FLOAT16_WORDS
                        b = staged.operands(0, column >> 1, [word, word + 16])
                        a = record.operands(step)
                        for j in range(STEP // 16):
                            own_a, own_b = a[4 * j : 4 * j + 4], b[2 * j : 2 * j + 2]
                            chains[j % 2] = t.mma(chains[j % 2], own_a, own_b)
            return sums, loaded

        # Two chains of sums for each matrix hide the latency of `mma`.
        zeros = [[[t.each(0, jnp.float32)] * 4] * 2] * len(self._sources)
        sums, _ = lax.fori_loop(0, rounds, advance, (zeros, self._loaded))
        return [[p + q for p, q in zip(*chains, strict=True)] for chains in sums]

    def _prefetch(self, round: Word, where: Any) -> None:
        span = self._columns.round
        for source in self._sources:
            source.prefetch(self.tile, self.first_column + round * span, span, where)


def _sum_over_warps(t: Threads, totals: list[list[jax.Array]], sums: Ref) -> list[Any]:
    """Leaves thread 16 * token + row with that sum of each matrix."""
    thread = t.index()
    own = ((thread & 3) * 2 * TILE_ROWS + (thread >> 2 & 7)) * WARPS + (thread >> 5)
    for m, registers in enumerate(totals):
        for i, value in enumerate(registers):
            half, token = divmod(i, 2)
            t.store(
                sums, own + (m * THREADS + token * TILE_ROWS + half * 8) * WARPS, [as_word(value)]
            )
    t.sync()
    return [
        sum(map(as_float, t.load(sums, (m * THREADS + thread) * WARPS, WARPS)))
        for m in range(len(totals))
    ]
