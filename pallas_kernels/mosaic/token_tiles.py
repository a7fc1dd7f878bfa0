"""Which rows of x a matmul block takes, which matrix of a stack, and where its results go."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic.activations import Activations, round_rows
from pallas_kernels.mosaic.launch import Target
from pallas_kernels.mosaic.threads import Threads, Word


@dataclass(frozen=True)
class TokenTile:
    """It multiplies a whole tile from `x_row` on, and keeps the rows from `first` to `end`."""

    x_row: jax.Array
    first: jax.Array
    end: jax.Array
    y_row: Callable[[Word], Word]  # of a row of x
    matrix: Any = 0
    x_segment: Any = 0  # where a row of x holds several inputs side by side


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InOrder:
    """Tokens as they come. With several heads, each has its own matrix and its own columns of x."""

    tokens: int = field(metadata={"static": True})
    heads: int = field(default=1, metadata={"static": True})

    def count(self, size: int) -> int:
        return self.heads * -(-self.tokens // size)

    def result_rows(self, size: int) -> int:
        return self.tokens * self.heads

    def rounded(self, target: Target, x: Activations, live: jax.Array) -> Activations:
        rows = self._x_rows(target.tile.tokens)
        if x.is_float16 and len(x.values) == rows and not target.tile.int8:
            return x
        return round_rows(
            target.threads,
            x,
            rows,
            lambda live, row: (row, row < jnp.minimum(live[0], self.tokens)),
            live,
            int8=target.tile.int8,
        )

    def tile(self, t: Threads, number: jax.Array, size: int, live: Any) -> TokenTile:
        each = self.count(size) // self.heads
        head, first = lax.div(number, each), lax.rem(number, each) * size
        return TokenTile(
            # The last tile moves back to end where x does, and leaves the overlap to its neighbour.
            x_row=jnp.minimum(first, self._x_rows(size) - size),
            first=first,
            end=jnp.minimum(live[0], self.tokens),
            y_row=lambda row: row * self.heads + head,
            matrix=head,
            x_segment=head,
        )

    def _x_rows(self, size: int) -> int:
        """At least a tile, and a multiple of 8 for TMA."""
        return max(size, self.tokens + -self.tokens % 8)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ByExpert:
    """A step's (token, choice) pairs in tiles of one expert each, as from `group_by_expert`."""

    total: int = field(metadata={"static": True})  # of pairs, padding included
    experts: jax.Array  # int32 [tiles]
    counts: jax.Array  # int32 [tiles]
    pairs: jax.Array  # int32 [tiles, size]: token * used + choice, as far as each tile's count
    # Between two matmuls, rows can stay in the tiles' order instead of the pairs'.
    x_is_sorted: bool = field(default=False, metadata={"static": True})
    keep_sorted: bool = field(default=False, metadata={"static": True})

    def count(self, size: int) -> int:
        return len(self.counts)

    def result_rows(self, size: int) -> int:
        return self.pairs.size if self.keep_sorted else self.total

    def rounded(self, target: Target, x: Activations, live: jax.Array) -> Activations:
        if self.x_is_sorted and x.is_float16 and not target.tile.int8:
            return x

        def source(own: ByExpert, row: jax.Array) -> tuple[Any, Any]:
            tile, offset = lax.div(row, target.tile.tokens), lax.rem(row, target.tile.tokens)
            needed = offset < own.counts[tile]
            if self.x_is_sorted:
                return row, needed
            return lax.div(own.pairs[tile, offset], self.total // len(x.values)), needed

        return round_rows(target.threads, x, self.pairs.size, source, self, int8=target.tile.int8)

    def tile(self, t: Threads, number: jax.Array, size: int, live: Any) -> TokenTile:
        first = number * size
        return TokenTile(
            x_row=first,
            first=first,
            end=first + self.counts[number],
            y_row=lambda row: row if self.keep_sorted else t.load(self.pairs, row)[0],
            matrix=self.experts[number],
        )
