"""What the planner and the loader need to know of a weight layout. Imports no JAX.

Loading repacks a matrix from GGUF's row-by-row blocks into the order in which a family of kernels
reads it. The weights stay quantized. `lanes.py` and `fragments.py` hold the two layouts.
"""

from typing import Protocol

import numpy as np

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.formats import Format


class Layout(Protocol):
    """Stores a matrix as int32 words, in tiles of rows that are repacked independently."""

    @property
    def format(self) -> Format: ...

    @property
    def tile_rows(self) -> int: ...

    def tile_shape(self, columns: int) -> tuple[int, ...]:
        """The shape of the words that hold one tile."""

    def pack(self, raw: np.ndarray, out: np.ndarray) -> None:
        """Repacks GGUF rows, uint8 [tiles, tile_rows, row bytes], into [tiles, *tile_shape]."""


def packed_shape(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the words that hold weights [..., rows, columns], with the last tile padded."""
    *experts, rows, columns = shape
    return (*experts, ceil_div(rows, layout.tile_rows), *layout.tile_shape(columns))


def pack_rows(layout: Layout, raw: np.ndarray, out: np.ndarray) -> None:
    """Repacks GGUF rows, uint8 [rows, row bytes], into the tiles `out`, padded with zero bytes."""
    missing_rows = len(out) * layout.tile_rows - len(raw)
    if missing_rows:
        raw = np.pad(raw, ((0, missing_rows), (0, 0)))
    layout.pack(raw.reshape(len(out), layout.tile_rows, -1), out)
