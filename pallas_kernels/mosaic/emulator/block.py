"""The memory that an emulated block sees, and the checks on each access to it.

Emulated threads run in lockstep, so a race would never show in the results. Instead, each half-word
records who last wrote it and who last read it, and when. The clock ticks at each barrier and from
one block to the next. Two accesses by different threads at the same time are a race, unless both
are reads.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from pallas_kernels.gpu_sizes import THREADS

ALL_THREADS = np.arange(THREADS)
NO_THREAD = np.array([-1])  # stands for the TMA unit, the tensor cores, or several threads at once
_COPY_IN_FLIGHT = -2  # as a writer: it differs from every reader
_IN_THE_FUTURE = 2**30  # as a time: later than any barrier
_POISON = 0x7FFF  # NaN as any float, and far out of bounds as an index

Completion = Callable[[], None]  # finishes an asynchronous operation


class KernelFault(Exception):
    """The kernel did something whose result the hardware does not define."""


class Memory:
    """An array in global or shared memory, with the access history of each of its half-words."""

    def __init__(self, array: np.ndarray, *, writable: bool, shared: bool = False) -> None:
        self.array = np.array(array, order="C")
        self.halves = self.array.reshape(-1).view(np.uint16)
        self.writable = writable
        self.shared = shared
        tracked = self.halves.size if writable else 0
        # A time of 0 means never.
        self.write_time, self.writer, self.read_time, self.reader = np.zeros((4, tracked), np.int32)

    @classmethod
    def uninitialized(
        cls, shape: tuple[int, ...], dtype: np.dtype, *, shared: bool = False
    ) -> Memory:
        memory = cls(np.empty(shape, dtype), writable=True, shared=shared)
        memory.halves[:] = _POISON
        return memory

    def addresses(
        self, index: np.ndarray, count: int, *, bits: int = 32, alignment: int | None = None
    ) -> np.ndarray:
        """[threads, half-words]: the addresses of `count` elements from each unsigned index on.

        An index must be a multiple of `alignment`, which by default is the size of the access.
        """
        first = index.astype(np.int64) & 0xFFFFFFFF
        halves_per_element = bits // 16
        num_elements = self.halves.size // halves_per_element
        if (first % (alignment or count)).any() or (first + count > num_elements).any():
            raise KernelFault(
                f"{count} values at {first.min()} to {first.max()}, of {num_elements}, "
                "are out of bounds or misaligned"
            )
        return first[:, None] * halves_per_element + np.arange(count * halves_per_element)


@dataclass
class Block:
    """The state of the block that is running."""

    memories: list[Memory]  # the kernel's inputs and outputs, then this block's shared memory
    grid_position: dict[str, int]
    start_time: int
    # The times whose stores some block has published, by counting itself in `is_last_block`.
    published_times: set[int]
    previous_kernel_done: bool
    num_barriers: int = 0
    is_last_block: bool = False
    uncommitted_copies: list[Completion] = field(default_factory=list)
    copy_groups: deque[list[Completion]] = field(default_factory=deque)
    tma_copies: dict[int, Completion] = field(default_factory=dict)  # by pipeline stage
    running_wgmmas: list[Completion] = field(default_factory=list)
    accumulators: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def now(self) -> int:
        return self.start_time + self.num_barriers

    def barrier(self) -> None:
        self.num_barriers += 1

    def wait_for_previous_kernel(self) -> None:
        self.previous_kernel_done = True

    def read(self, memory: Memory, addresses: np.ndarray, threads: np.ndarray) -> np.ndarray:
        """Each thread reads its row of `addresses`."""
        self._check_previous_kernel_done(memory)
        if not memory.writable:
            return memory.halves[addresses]
        thread = threads[:, None]
        write_time = memory.write_time[addresses]
        if ((write_time >= self.now) & (memory.writer[addresses] != thread)).any():
            raise KernelFault("a load races with another thread's store, or with a copy")
        foreign_times = set(write_time[self._is_from_another_block(write_time)].tolist())
        if foreign_times and not (self.is_last_block and foreign_times <= self.published_times):
            raise KernelFault("a load races with another block's store")

        was_read_now = memory.read_time[addresses] == self.now
        has_several_readers = was_read_now & (memory.reader[addresses] != thread)
        memory.read_time[addresses] = self.now
        memory.reader[addresses] = thread
        # Where several threads read one address in this very load, only one was recorded.
        has_several_readers |= memory.reader[addresses] != thread
        memory.reader[addresses[has_several_readers]] = NO_THREAD
        return memory.halves[addresses]

    def write(
        self, memory: Memory, addresses: np.ndarray, threads: np.ndarray, halves: np.ndarray
    ) -> None:
        """Each thread writes its row of `halves` to its row of `addresses`."""
        self._check_previous_kernel_done(memory)
        if not memory.writable:
            raise KernelFault("a store to an input")
        thread = threads[:, None]
        read_time = memory.read_time[addresses]
        write_time = memory.write_time[addresses]
        races = (read_time == self.now) & (memory.reader[addresses] != thread)
        races |= (write_time >= self.now) & (memory.writer[addresses] != thread)
        has_duplicates = len(np.unique(addresses)) < addresses.size
        if races.any() or has_duplicates:
            raise KernelFault("a store races with another thread's access")
        # Several blocks may store the same bits, as attention's blocks do with a new key.
        is_foreign = self._is_from_another_block(np.maximum(read_time, write_time))
        if (is_foreign & (memory.halves[addresses] != halves)).any():
            raise KernelFault("a store races with another block's access")
        memory.halves[addresses] = halves
        memory.write_time[addresses] = self.now
        memory.writer[addresses] = thread

    def start_copy(
        self,
        destination: Memory,
        addresses: np.ndarray,
        threads: np.ndarray,
        read_source: Callable[[], np.ndarray],
    ) -> Completion:
        """Poisons the destination at once, and fills it only when the result is called."""
        self.write(destination, addresses, threads, np.full(addresses.shape, _POISON, np.uint16))
        destination.write_time[addresses] = _IN_THE_FUTURE
        destination.writer[addresses] = _COPY_IN_FLIGHT

        def complete() -> None:
            destination.halves[addresses] = read_source()
            destination.write_time[addresses] = self.now
            destination.writer[addresses] = threads[:, None]

        return complete

    def check_end_of_iteration(self) -> None:
        if self.running_wgmmas:
            raise KernelFault("a wgmma is running as its loop repeats and reuses its registers")

    def check_end_of_block(self) -> None:
        if not self.previous_kernel_done:
            raise KernelFault("a block ends without waiting for the kernel before")
        has_copies = self.uncommitted_copies or any(self.copy_groups) or self.tma_copies
        if has_copies or self.running_wgmmas:
            raise KernelFault("a block ends with a copy or a product in flight")

    def _is_from_another_block(self, times: np.ndarray) -> np.ndarray:
        return (times > 0) & (times < self.start_time)

    def _check_previous_kernel_done(self, memory: Memory) -> None:
        if not self.previous_kernel_done and not memory.shared:
            raise KernelFault("global memory is touched before the kernel before has ended")
