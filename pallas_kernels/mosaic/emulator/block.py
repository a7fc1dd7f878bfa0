"""The memory that an emulated block sees, and the rules for touching it.

Threads run in step here, so a race would go unnoticed. Each half-word therefore remembers who last
wrote it and who last read it, and an access that no barrier orders after those is an error.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from pallas_kernels.gpu_sizes import THREADS

EVERY_THREAD = np.arange(THREADS)
NO_THREAD = np.array([-1])  # the copy engine, the tensor cores, or several threads
_IN_FLIGHT = 2**30  # as a time: later than any barrier


class KernelFault(Exception):
    """The kernel did something whose result the hardware does not define."""


class Memory:
    def __init__(self, array: np.ndarray, *, writable: bool, shared: bool = False) -> None:
        self.array = np.array(array, order="C")
        self.halves = self.array.reshape(-1).view(np.uint16)
        self.writable, self.shared = writable, shared
        size = self.halves.size if writable else 0
        self.written_at, self.writer, self.read_at, self.reader = np.zeros((4, size), np.int32)

    @classmethod
    def garbage(cls, shape: tuple[int, ...], dtype: np.dtype, *, shared: bool = False) -> Memory:
        """NaN as any float, and far out of bounds as an index."""
        memory = cls(np.empty(shape, dtype), writable=True, shared=shared)
        memory.halves[:] = 0x7FFF
        return memory

    def places(self, index: np.ndarray, count: int, bits: int, align: int = 0) -> np.ndarray:
        """[threads, half-words] for `count` values from each unsigned index."""
        first, each = index.astype(np.int64) & 0xFFFFFFFF, bits // 16
        if (first % (align or count)).any() or ((first + count) * each > self.halves.size).any():
            raise KernelFault(
                f"{count} values at {first.min()} to {first.max()}, of {self.halves.size // each}, "
                "are out of bounds or misaligned"
            )
        return first[:, None] * each + np.arange(count * each)


@dataclass
class Block:
    memories: list[Memory]
    position: dict[str, int]
    start: int  # time advances with each barrier, and from one block to the next
    published: set[int]  # the times whose stores a block has counted in at a counter
    inputs_ready: bool
    barriers: int = 0
    arrived_last: bool = False
    open_copies: list[Callable[[], None]] = field(default_factory=list)
    copy_groups: deque[list[Callable[[], None]]] = field(default_factory=deque)
    stage_copies: dict[int, Callable[[], None]] = field(default_factory=dict)
    products: list[Callable[[], None]] = field(default_factory=list)  # `wgmma`s in flight
    accumulators: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def now(self) -> int:
        return self.start + self.barriers

    def read(self, memory: Memory, places: np.ndarray, threads: np.ndarray) -> np.ndarray:
        self._check_ready(memory)
        if memory.writable:
            own, written_at = threads[:, None], memory.written_at[places]
            if ((written_at >= self.now) & (memory.writer[places] != own)).any():
                raise KernelFault("a load races with another thread's store, or with a copy")
            others = set(written_at[(written_at > 0) & (written_at < self.start)].tolist())
            if others and not (self.arrived_last and others <= self.published):
                raise KernelFault("a load races with another block's store")
            again = (memory.read_at[places] == self.now) & (memory.reader[places] != own)
            memory.read_at[places], memory.reader[places] = self.now, own
            memory.reader[places[again | (memory.reader[places] != own)]] = NO_THREAD
        return memory.halves[places]

    def write(
        self, memory: Memory, places: np.ndarray, threads: np.ndarray, halves: np.ndarray
    ) -> None:
        self._check_ready(memory)
        if not memory.writable:
            raise KernelFault("a store to an input")
        own, read_at, written_at = (
            threads[:, None],
            memory.read_at[places],
            memory.written_at[places],
        )
        unordered = (read_at == self.now) & (memory.reader[places] != own)
        unordered |= (written_at >= self.now) & (memory.writer[places] != own)
        if unordered.any() or len(np.unique(places)) < places.size:
            raise KernelFault("a store races with another thread's access")
        # Several blocks may store the same bits, as those that need a new key all cache it.
        touched_at = np.maximum(read_at, written_at)
        if ((touched_at > 0) & (touched_at < self.start) & (memory.halves[places] != halves)).any():
            raise KernelFault("a store races with another block's access")
        memory.halves[places] = halves
        memory.written_at[places], memory.writer[places] = self.now, own

    def start_copy(
        self,
        target: Memory,
        places: np.ndarray,
        threads: np.ndarray,
        fetch: Callable[[], np.ndarray],
    ) -> Callable[[], None]:
        """The target is spoiled at once, and filled only when the returned function is called."""
        self.write(target, places, threads, np.full(places.shape, 0x7FFF, np.uint16))
        target.written_at[places], target.writer[places] = _IN_FLIGHT, -2

        def land() -> None:
            target.halves[places] = fetch()
            target.written_at[places], target.writer[places] = self.now, threads[:, None]

        return land

    def end_iteration(self) -> None:
        if self.products:
            raise KernelFault("a wgmma is running as its loop repeats and reuses its registers")

    def end(self) -> None:
        if not self.inputs_ready:
            raise KernelFault("a block ends without waiting for the kernel before")
        if self.open_copies or any(self.copy_groups) or self.stage_copies or self.products:
            raise KernelFault("a block ends with a copy or a product in flight")

    def _check_ready(self, memory: Memory) -> None:
        if not self.inputs_ready and not memory.shared:
            raise KernelFault("global memory is touched before the kernel before has ended")
