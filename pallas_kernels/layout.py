"""What the planner and the loader need to know of a weight layout. Imports no JAX."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from pallas_kernels.formats import Format


class Layout(Protocol):
    """A matrix as int32 words, in tiles of `tile_rows` rows that are packed independently."""

    @property
    def format(self) -> Format: ...

    @property
    def tile_rows(self) -> int: ...

    def tile_shape(self, columns: int) -> tuple[int, ...]:
        """The words of one tile."""

    def pack(self, raw: np.ndarray, out: np.ndarray) -> None:
        """Repacks GGUF rows, uint8 [tiles, tile_rows, row bytes], into [tiles, *tile_shape]."""


def packed_shape(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The words that hold weights [..., rows, columns]. The last tile is padded with rows."""
    *experts, rows, columns = shape
    return (*experts, -(-rows // layout.tile_rows), *layout.tile_shape(columns))


def pack_rows(layout: Layout, raw: np.ndarray, out: np.ndarray) -> None:
    """Repacks GGUF rows, uint8 [rows, row bytes], into the tiles `out`."""
    if missing := len(out) * layout.tile_rows - len(raw):
        raw = np.pad(raw, ((0, missing), (0, 0)))
    layout.pack(raw.reshape(len(out), layout.tile_rows, -1), out)
