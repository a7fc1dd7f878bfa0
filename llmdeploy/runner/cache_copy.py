"""The copies that the engine asks of the KV cache between steps. Imports no JAX."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np


class CopyKind(IntEnum):
    PAGE = 0  # one page of the pool to another
    TO_HOST = 1  # pages of the pool to pages of the host cache
    FROM_HOST = 2
    SAVE_CHECKPOINT = 3  # one slot's sliding windows and recurrent state, to pages of the pool
    RESTORE_CHECKPOINT = 4


class CacheCopy(NamedTuple):
    kind: CopyKind
    sources: Sequence[int]
    targets: Sequence[int]
    position: int = 0  # of a checkpoint in its text

    def pack(self) -> np.ndarray:
        """Returns one array, for the other hosts of a cluster."""
        header = [self.kind, self.position, len(self.sources)]
        return np.array([*header, *self.sources, *self.targets], np.int32)

    @classmethod
    def unpack(cls, packed: np.ndarray) -> CacheCopy:
        kind, position, num_sources, *numbers = packed.tolist()
        return cls(CopyKind(kind), numbers[:num_sources], numbers[num_sources:], position)
