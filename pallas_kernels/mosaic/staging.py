"""float16 activations in shared memory, read as the right-hand operands of `mma`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from pallas_kernels.mosaic.threads import Ref, Threads, Word

_PADDING = 4  # words after each row, so that eight rows fall in different banks


@dataclass(frozen=True)
class Staged:
    t: Threads
    shared: Ref
    tokens: int
    columns: int
    start: Any = 0

    @staticmethod
    def words(tokens: int, columns: int) -> int:
        return tokens * (columns // 2 + _PADDING)

    def write(self, token: Any, vector: Word, pairs: Sequence[Word], where: Any) -> None:
        """Stores columns 8 * vector to 8 * vector + 7."""
        place = self.start + token * self.words(1, self.columns) + 4 * vector
        self.t.store(self.shared, place, pairs, where=where)

    def operands(self, first_token: int, column: Any, more_columns: int) -> list[Word]:
        """Eight tokens by 64 columns: two pairs for each 16. Missing tokens repeat the last."""
        thread, stride = self.t.index(), self.words(1, self.columns)
        token = jnp.minimum(thread & 7, self.tokens - 1)
        place = self.start + token * stride + (column >> 1) + (thread >> 3 & 3) * 4
        offset = first_token * stride + more_columns // 2
        return [
            pair
            for half in (0, 16)
            for pair in self.t.load_matrices(self.shared, place, offset + half)
        ]
