"""Cuts a matmul's tokens into tiles: in their own order for dense matrices, or sorted by expert.

A tiling tells each block which rows of x it reads, which matrix of a stack it takes, and which rows
of y it writes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arithmetic import ceil_div, round_up
from pallas_kernels.mosaic.activations import Activations
from pallas_kernels.mosaic.hopper import TMA_ROW_MULTIPLE
from pallas_kernels.mosaic.launch import KernelConfig
from pallas_kernels.mosaic.round_rows import round_rows
from pallas_kernels.mosaic.threads import Threads, Word


@dataclass(frozen=True)
class TokenTile:
    """A block multiplies a whole tile from `x_row` on, and stores rows `first_row` to `end_row`."""

    x_row: jax.Array
    first_row: jax.Array
    end_row: jax.Array
    find_y_row: Callable[[Word], Word]  # maps a row of x to its row of y
    expert: Any = 0  # the matrix's index in a stack
    head: Any = 0  # selects the columns, where a row of x holds several heads side by side


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseTiling:
    """Tokens in their own order. With several heads, each has its own matrix and columns of x."""

    num_tokens: int = field(metadata={"static": True})
    num_heads: int = field(default=1, metadata={"static": True})

    @property
    def num_output_rows(self) -> int:
        return self.num_tokens * self.num_heads

    def num_tiles(self, tile_tokens: int) -> int:
        return self.num_heads * ceil_div(self.num_tokens, tile_tokens)

    def round_activations(
        self, config: KernelConfig, x: Activations, live: jax.Array
    ) -> Activations:
        """Brings x into the form that the main loop reads, unless it has that form already."""
        num_rows = self._padded_rows(config.tile.tokens)
        if x.is_plain_float16 and len(x.values) == num_rows and not config.tile.int8:
            return x

        def find_source(live: Any, row: jax.Array) -> tuple[Any, Any]:
            return row, row < jnp.minimum(live[0], self.num_tokens)

        return round_rows(
            config.threads,
            x,
            num_rows=num_rows,
            find_source=find_source,
            tables=live,
            int8=config.tile.int8,
        )

    def token_tile(
        self, threads: Threads, tile_index: jax.Array, tile_tokens: int, live: Any
    ) -> TokenTile:
        tiles_per_head = ceil_div(self.num_tokens, tile_tokens)
        head = lax.div(tile_index, tiles_per_head)
        first_row = lax.rem(tile_index, tiles_per_head) * tile_tokens
        return TokenTile(
            # The last tile moves back to end where x does, and leaves the overlap to its neighbour.
            x_row=jnp.minimum(first_row, self._padded_rows(tile_tokens) - tile_tokens),
            first_row=first_row,
            end_row=jnp.minimum(live[0], self.num_tokens),
            find_y_row=lambda x_row: x_row * self.num_heads + head,
            expert=head,
            head=head,
        )

    def _padded_rows(self, tile_tokens: int) -> int:
        return max(tile_tokens, round_up(self.num_tokens, TMA_ROW_MULTIPLE))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExpertTiling:
    """A step's (token, choice) pairs in tiles of one expert each, like vLLM's moe_align_block_size.

    Pair number token * top_k + choice is also the row of y that the pair's result goes to.
    """

    num_pairs: int = field(metadata={"static": True})  # including those of padding tokens
    experts: jax.Array  # int32 [tiles]: each tile's expert
    counts: jax.Array  # int32 [tiles]: how many of the tile's rows hold a pair
    pairs: jax.Array  # int32 [tiles, tile tokens]: the pair in each of these rows
    # Between the up and the down projection, rows can stay in the order of the tiles.
    x_is_sorted: bool = field(default=False, metadata={"static": True})
    y_is_sorted: bool = field(default=False, metadata={"static": True})

    @property
    def num_output_rows(self) -> int:
        return self.pairs.size if self.y_is_sorted else self.num_pairs

    def num_tiles(self, tile_tokens: int) -> int:
        return len(self.counts)

    def round_activations(
        self, config: KernelConfig, x: Activations, live: jax.Array
    ) -> Activations:
        """Gathers x into the order of the tiles and rounds it, unless that is done already."""
        if self.x_is_sorted and x.is_plain_float16 and not config.tile.int8:
            return x

        def find_source(tiling: ExpertTiling, row: jax.Array) -> tuple[Any, Any]:
            tile_index = lax.div(row, config.tile.tokens)
            row_in_tile = lax.rem(row, config.tile.tokens)
            is_needed = row_in_tile < tiling.counts[tile_index]
            if self.x_is_sorted:
                return row, is_needed
            pairs_per_x_row = self.num_pairs // len(x.values)
            return lax.div(tiling.pairs[tile_index, row_in_tile], pairs_per_x_row), is_needed

        return round_rows(
            config.threads,
            x,
            num_rows=self.pairs.size,
            find_source=find_source,
            tables=self,
            int8=config.tile.int8,
        )

    def token_tile(
        self, threads: Threads, tile_index: jax.Array, tile_tokens: int, live: Any
    ) -> TokenTile:
        def find_y_row(x_row: Word) -> Word:
            return x_row if self.y_is_sorted else threads.load(self.pairs, x_row)[0]

        first_row = tile_index * tile_tokens
        return TokenTile(
            x_row=first_row,
            first_row=first_row,
            end_row=first_row + self.counts[tile_index],
            find_y_row=find_y_row,
            expert=self.experts[tile_index],
        )
