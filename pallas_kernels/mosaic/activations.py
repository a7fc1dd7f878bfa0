"""A matmul's input: normed, and rounded to the float16 or int8 that tensor cores take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.fragments import STEP
from pallas_kernels.gpu_sizes import THREADS, WARPS
from pallas_kernels.mosaic.dequantize import ROUNDER
from pallas_kernels.mosaic.launch import launch, shared_array
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float, as_word
from pallas_kernels.operands import RMSNorm

# float16 ends at 65,504, and Gemma's activations reach a million. They are divided by this before
# rounding. Larger ones become infinite, which fails the request.
HEADROOM = 64.0
# Words for each 64 columns. int8 codes are followed by the scale and then the sum of each 32.
FLOAT16_WORDS, INT8_WORDS = 32, 20
_VECTORS_AT_ONCE = 4  # of eight values, in one thread's registers


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Activations:
    """They stand for norm(values) * factor."""

    values: jax.Array  # float32 or float16 [rows, columns], or int32 from `round_rows`
    norm: RMSNorm | None = None
    factor: float = field(default=1.0, metadata={"static": True})

    @classmethod
    def of(cls, x: jax.Array, norm: RMSNorm | None = None, factor: float = 1.0) -> Activations:
        """Padded with zeros to whole steps, as the weights are."""
        x = x.reshape(-1, x.shape[-1])
        if missing := -x.shape[1] % STEP:
            return cls(jnp.pad(norm(x) if norm else x, ((0, 0), (0, missing))), None, factor)
        return cls(x, norm, factor)

    @property
    def step_words(self) -> int:
        """Once rounded."""
        return INT8_WORDS if self.values.dtype == jnp.int32 else FLOAT16_WORDS

    @property
    def columns(self) -> int:
        width = self.values.shape[1]
        return width // INT8_WORDS * STEP if self.values.dtype == jnp.int32 else width

    @property
    def is_float16(self) -> bool:
        return self.values.dtype == jnp.float16 and self.norm is None

    @property
    def rounded_factor(self) -> float:
        """The factor of `Row.pairs`."""
        return self.factor if self.is_float16 else self.factor * HEADROOM


class Row:
    """One row of activations, from inside a kernel. A *vector* is eight neighbouring values."""

    def __init__(self, t: Threads, x: Activations, row: Any, scratch: Ref, slot: Any) -> None:
        """The whole block must make it together. Each row needs its own `slot` of WARPS words."""
        self._t, self._x, self._row = t, x, row
        self._vectors = x.columns // 8
        self._scale: Any = 1.0
        if x.norm:
            squares = t.over_lanes(self._sum_of_squares(), jnp.add, 32)
            leader = t.index() & 31 == 0
            t.store(scratch, WARPS * slot + (t.index() >> 5), [as_word(squares)], where=leader)
            t.sync()
            total: Any = sum(map(as_float, t.load(scratch, WARPS * slot, WARPS)))
            self._scale = lax.rsqrt(total * (1 / x.columns) + x.norm.epsilon)

    def floats(self, vector: Word, gain: float = 1.0) -> list[jax.Array]:
        """Normed, times `gain`. Past the row's end they are zeros."""
        values, scale = self._load(self._x.values, self._row, vector), self._scale * gain
        if self._x.norm:
            weights = self._load(self._x.norm.weight, 0, vector)
            return [value * scale * weight for value, weight in zip(values, weights, strict=True)]
        return [value * scale for value in values]

    def pairs(self, vector: Word) -> list[Word]:
        if self._x.is_float16:
            return self._words(self._x.values, self._row, vector)
        values = self.floats(vector, 1 / HEADROOM)
        return list(map(self._t.pair, values[::2], values[1::2]))

    def _sum_of_squares(self) -> jax.Array:
        t, at_once = self._t, min(_VECTORS_AT_ONCE, -(-self._vectors // THREADS))

        def add(round: jax.Array, total: jax.Array) -> jax.Array:
            vectors = ((round * at_once + i) * THREADS + t.index() for i in range(at_once))
            values = (
                x for vector in vectors for x in self._load(self._x.values, self._row, vector)
            )
            return sum((value * value for value in values), total)

        rounds = -(-self._vectors // (at_once * THREADS))
        return lax.fori_loop(0, rounds, add, t.each(0, jnp.float32))

    def _words(self, ref: Ref, row: Any, vector: Word) -> list[Word]:
        size = 2 * ref.dtype.itemsize
        at = (row * self._vectors + jnp.minimum(vector, self._vectors - 1)) * size
        words = [w for more in range(0, size, 4) for w in self._t.load(ref, at, 4, offset=more)]
        return [jnp.where(vector < self._vectors, word, 0) for word in words]

    def _load(self, ref: Ref, row: Any, vector: Word) -> list[jax.Array]:
        words = self._words(ref, row, vector)
        if ref.dtype == jnp.float16:
            return [value for word in words for value in self._t.unpair(word)]
        return list(map(as_float, words))


def copy_vectors(
    t: Threads,
    count: int,
    read: Callable[[Word], Any],
    write: Callable[[Word, Any, Any], None],
    at_once: int = _VECTORS_AT_ONCE,
) -> None:
    """Calls write(i, read(i), i < count). Several reads come first, so that they overlap."""
    at_once = min(at_once, -(-count // THREADS))

    @pl.loop(0, -(-count // (at_once * THREADS)))
    def _(round: jax.Array) -> None:
        numbers = [(round * at_once + i) * THREADS + t.index() for i in range(at_once)]
        for number, loaded in zip(numbers, list(map(read, numbers)), strict=True):
            write(number, loaded, number < count)


def round_rows(
    t: Threads,
    x: Activations,
    rows: int,
    source: Callable[[Any, jax.Array], tuple[Any, Any]],
    tables: Any,
    *,
    int8: bool = False,
) -> Activations:
    """A block for each row. source(tables, row) gives the row of x, and whether it is needed."""
    words = x.columns // STEP * (INT8_WORDS if int8 else FLOAT16_WORDS)

    def body(refs: Any, y: Ref, scratch: Ref) -> None:
        x, tables = refs
        number = lax.axis_index("row")
        source_row, needed = source(tables, number)

        @pl.when(needed)
        def _() -> None:
            row, start = Row(t, x, source_row, scratch, 0), number * words

            def write(vector: Word, pairs: Sequence[Word], where: Any) -> None:
                t.store(y, start + 4 * vector, pairs, where=where)

            if int8:
                _copy_as_int8(t, row, x.columns, y, start)
            else:
                copy_vectors(t, x.columns // 8, row.pairs, write)

    shape, dtype = ((rows, words), jnp.int32) if int8 else ((rows, x.columns), jnp.float16)
    rounded = launch(
        t,
        body,
        "round_rows",
        (x, tables),
        out_type=jax.ShapeDtypeStruct(shape, dtype),
        scratch_types=[shared_array(WARPS)],
        grid={"row": rows},
    )
    return Activations(rounded, None, x.factor if int8 else x.rounded_factor)


def _copy_as_int8(t: Threads, row: Row, columns: int, y: Ref, start: Any) -> None:
    """A thread takes 16 columns. Its word q holds columns 2q, 2q + 1, 2q + 8 and 2q + 9."""

    def write(sixteen: Word, values: list[jax.Array], where: Any) -> None:
        largest = t.over_lanes(reduce(jnp.maximum, map(jnp.abs, values)), jnp.maximum, 2)
        scale = largest * (1 / 127)
        inverse = jnp.where(largest > 1e-30, 127 / largest, 0)
        rounded = [value * inverse + ROUNDER for value in values]
        total = t.over_lanes(sum(value - ROUNDER for value in rounded), jnp.add, 2) * scale
        codes = list(map(as_word, rounded))
        twos = [t.permute(codes[i], codes[i + 1], 0x0040) for i in range(0, 16, 2)]
        step, quarter = start + (sixteen >> 2) * INT8_WORDS, sixteen & 3
        words = [t.permute(twos[q], twos[q + 4], 0x5410) for q in range(4)]
        t.store(y, step + 4 * quarter, words, where=where)
        # Quarters 0 and 2 store the two scales, and 1 and 3 the two sums.
        factor = as_word(jnp.where(quarter & 1 == 0, scale, total))
        t.store(y, step + 16 + (quarter & 1) * 2 + (quarter >> 1), [factor], where=where)

    copy_vectors(t, columns // 16, lambda i: row.floats(2 * i) + row.floats(2 * i + 1), write, 2)


@dataclass(frozen=True)
class SharedRows:
    """Rounded activations in shared memory, read as the right-hand operands of `mma`."""

    t: Threads
    shared: Ref
    tokens: int
    row_words: int
    start: Any = 0

    @staticmethod
    def stride(row_words: int) -> int:
        """An odd number of vectors, so that eight rows fall in different banks."""
        return row_words | 4

    def write(self, token: Any, vector: Word, words: Sequence[Word], where: Any) -> None:
        place = self.start + token * self.stride(self.row_words) + 4 * vector
        self.t.store(self.shared, place, words, where=where)

    def operands(self, first_token: int, word: Any, offsets: Sequence[int]) -> list[Word]:
        """Four for the 16 words of eight tokens at each offset. Missing tokens repeat the last."""
        thread, stride = self.t.index(), self.stride(self.row_words)
        token = jnp.minimum(thread & 7, self.tokens - 1)
        place = self.start + token * stride + word + (thread >> 3 & 3) * 4
        return [
            operand
            for offset in offsets
            for operand in self.t.load_matrices(self.shared, place, first_token * stride + offset)
        ]

    def int8_factors(self, first_token: int, word: int) -> list[list[Word]]:
        """Of the step at `word`, for the two tokens of this thread's results."""
        stride = self.stride(self.row_words)
        place = self.start + (self.t.index() & 3) * 2 * stride
        offsets = [(first_token + odd) * stride + word + 16 for odd in range(2)]
        return [self.t.load(self.shared, place, 4, offset=offset) for offset in offsets]
