"""The arrays that a block keeps between steps: its KV cache, or a recurrent state."""

import math
from dataclasses import dataclass

from pallas_kernels.heads import CacheType, Heads

_BYTES_PER_VALUE = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}


@dataclass(frozen=True)
class StateSpec:
    """One entry of such an array. The Plan decides how many entries the array has."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    # An entry is a page of the KV cache if `paged`, and otherwise all that one sequence keeps.
    paged: bool = False
    # With a sliding window, each sequence has its own ring of pages instead of a page table.
    sliding_window: int = 0

    @property
    def in_pool(self) -> bool:
        """Whether its pages are those that the scheduler hands out, instead of a slot's own."""
        return self.paged and not self.sliding_window

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _BYTES_PER_VALUE[self.dtype]


def kv_cache_specs(heads: Heads, cache_type: CacheType) -> dict[str, StateSpec]:
    """The arrays of a `KVCache`, by the names of its fields."""
    return {
        name: StateSpec(shape, dtype, paged=True, sliding_window=heads.sliding_window)
        for name, (shape, dtype) in heads.page_shapes(cache_type).items()
    }
