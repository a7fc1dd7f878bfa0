"""A NumPy version of each instruction of `Threads`. Asynchronous ones act only at their wait."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu_sizes import THREADS, WARP_SIZE, WARPS
from pallas_kernels.mosaic.emulator.block import ALL_THREADS, NO_THREAD, Block, KernelFault
from pallas_kernels.mosaic.emulator.evaluator import numpy_call
from pallas_kernels.mosaic.emulator.hopper import EmulatedHopper
from pallas_kernels.mosaic.emulator.launch import launch
from pallas_kernels.mosaic.emulator.mma_layouts import mma_product, unpack_registers
from pallas_kernels.mosaic.inline_ptx import is_per_thread
from pallas_kernels.mosaic.threads import Ref, Threads, Word

_WORD = jax.ShapeDtypeStruct((THREADS,), jnp.int32)
_FLOAT = jax.ShapeDtypeStruct((THREADS,), jnp.float32)


def _from_half2(pair: np.ndarray) -> np.ndarray:
    """float64 [threads, 2]."""
    return unpack_registers([pair], np.float16)


def _to_half2(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float16).view(np.int32)[:, 0]


def _to_registers(values: np.ndarray, dtype: Any) -> list[np.ndarray]:
    """Splits [registers, threads] into contiguous arrays, which a bitcast can view."""
    return list(np.ascontiguousarray(values, dtype))


@dataclass(frozen=True)
class Emulated(Threads):
    hopper = EmulatedHopper()

    def kernel(self, body: Callable[..., None], name: str, **options: Any) -> Callable[..., Any]:
        return partial(launch, body, name, dependent_launch=self.dependent_launch, **options)

    def index(self) -> Word:
        return self._on_registers(lambda: ALL_THREADS.astype(np.int32))

    def per_thread(self, value: Any, dtype: Any = jnp.int32) -> jax.Array:
        if is_per_thread(value, dtype):
            return value
        return jnp.broadcast_to(jnp.asarray(value, dtype), (THREADS,))

    # Ordering

    def syncthreads(self) -> None:
        numpy_call(Block.barrier)

    def wait_for_previous_kernel(self) -> None:
        numpy_call(Block.wait_for_previous_kernel)

    def is_last_block(self, counters: Ref, index: Any, num_blocks: Any) -> jax.Array:
        def run(block: Block, index: Any, num_blocks: Any) -> list[Any]:
            counts = block.memories[counters.memory_index].array
            block.published_times.update(range(block.start_time, block.now + 1))
            block.barrier()
            counts[index] = (counts[index] + 1) % num_blocks
            block.is_last_block = counts[index] == 0
            return [block.is_last_block]

        return numpy_call(run, index, num_blocks, results=[jax.ShapeDtypeStruct((), bool)])[0]

    def scheduling_barrier(self) -> None:
        """This only steers the compiler."""

    def pin_loads(self, words: Sequence[Word]) -> None:
        """This only steers the compiler."""

    # Memory

    def load(
        self,
        ref: Ref,
        index: Any,
        count: int = 1,
        *,
        offset: int = 0,
        bits: int = 32,
        constant: bool = False,
    ) -> list[Word]:
        def run(block: Block, index: np.ndarray) -> list[Any]:
            memory = block.memories[ref.memory_index]
            addresses = memory.addresses(index + offset, count, bits=bits)
            if not constant:
                halves = block.read(memory, addresses, ALL_THREADS)
            elif memory.writable:
                raise KernelFault("a constant load from memory that the kernel may write")
            else:  # allowed even while the previous kernel runs
                halves = memory.halves[addresses]
            words = halves.view(np.int32) if bits == 32 else halves
            return _to_registers(words.T, np.int32)

        return numpy_call(run, self.per_thread(index), results=[_WORD] * count)

    def store(
        self, ref: Ref, index: Any, words: Sequence[Word], *, where: Any = None, bits: int = 32
    ) -> None:
        def run(block: Block, index: np.ndarray, active: np.ndarray, *words: Any) -> None:
            memory = block.memories[ref.memory_index]
            values = np.stack(words, 1)[active]
            halves = values.view(np.uint16) if bits == 32 else values.astype(np.uint16)
            addresses = memory.addresses(index[active], len(words), bits=bits)
            block.write(memory, addresses, ALL_THREADS[active], halves)

        numpy_call(run, self.per_thread(index), self._active(where), *map(self.per_thread, words))

    def prefetch_l2(self, ref: Ref, index: Any, num_words: int, where: Any) -> None:
        def check(block: Block, index: np.ndarray, active: np.ndarray) -> None:
            if num_words % 4:
                raise KernelFault("a prefetch must be whole vectors")
            block.memories[ref.memory_index].addresses(index[active], num_words, alignment=4)

        numpy_call(check, self.per_thread(index), self._active(where))

    def cp_async(
        self,
        source: Ref,
        source_index: Any,
        shared: Ref,
        shared_index: Any,
        *,
        offset: int,
        where: Any = None,
    ) -> None:
        def run(
            block: Block, source_index: np.ndarray, shared_index: np.ndarray, active: np.ndarray
        ) -> None:
            threads = ALL_THREADS[active]
            source_memory = block.memories[source.memory_index]
            source_addresses = source_memory.addresses(source_index[active] + offset, 4)
            read_source = partial(block.read, source_memory, source_addresses, threads)
            read_source()  # the source must be valid all the way from here to the wait
            destination = block.memories[shared.memory_index]
            addresses = destination.addresses(shared_index[active] + offset, 4)
            complete = block.start_copy(destination, addresses, threads, read_source)
            block.uncommitted_copies.append(complete)

        indices = self.per_thread(source_index), self.per_thread(shared_index)
        numpy_call(run, *indices, self._active(where))

    def cp_async_commit(self) -> None:
        def run(block: Block) -> None:
            block.copy_groups.append(block.uncommitted_copies)
            block.uncommitted_copies = []

        numpy_call(run)

    def cp_async_wait(self, pending: int) -> None:
        def run(block: Block) -> None:
            while len(block.copy_groups) > pending:
                for complete in block.copy_groups.popleft():
                    complete()

        numpy_call(run)

    def ldmatrix(
        self, shared: Ref, index: Word, *, offset: int, transposed: bool = False
    ) -> list[Word]:
        def run(block: Block, index: np.ndarray) -> list[Any]:
            memory = block.memories[shared.memory_index]
            # [warp, matrix, row, column]
            addresses = memory.addresses(index + offset, 4).reshape(WARPS, 4, 8, 8)
            if transposed:
                addresses = addresses.swapaxes(2, 3)
            by_lane = addresses.reshape(WARPS, 4, WARP_SIZE, 2).swapaxes(1, 2)
            halves = block.read(memory, by_lane.reshape(THREADS, 8), ALL_THREADS)
            return _to_registers(np.ascontiguousarray(halves).view(np.int32).T, np.int32)

        return numpy_call(run, self.per_thread(index), results=[_WORD] * 4)

    def atomic_add(self, shared: Ref, index: Any, amount: Any) -> Word:
        def run(block: Block, index: np.ndarray, amount: np.ndarray) -> list[Any]:
            memory = block.memories[shared.memory_index]
            previous = np.empty(THREADS, np.int32)
            for thread in ALL_THREADS[::-1]:  # a kernel must not rely on the obvious order
                addresses = memory.addresses(index[thread, None], 1)
                word = block.read(memory, addresses, NO_THREAD).view(np.int32)
                previous[thread] = word.item()
                block.write(memory, addresses, NO_THREAD, (word + amount[thread]).view(np.uint16))
            return [previous]

        return numpy_call(run, self.per_thread(index), self.per_thread(amount), results=[_WORD])[0]

    # Across the lanes of a warp

    def shuffle_xor(self, value: jax.Array, lane_mask: int) -> jax.Array:
        return numpy_call(lambda _, x: [x[ALL_THREADS ^ lane_mask]], value, results=[value])[0]

    def warp_max(self, word: Word) -> Word:
        return self._on_registers(lambda x: x.reshape(WARPS, -1).max(1).repeat(WARP_SIZE), word)

    # Bits and half2 arithmetic

    def byte_perm(self, low: Any, high: Any, selector: Any) -> Word:
        def run(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
            nibbles = (selector[:, None] >> (4 * np.arange(4))) & 15
            input_bytes = np.stack([low, high], 1).view(np.uint8)
            return input_bytes[ALL_THREADS[:, None], nibbles].view(np.int32)[:, 0]

        return self._on_registers(run, low, high, selector)

    def and_or(self, word: Word, mask: int, other: Any) -> Word:
        return (word & mask) | other

    def select_bits(self, mask: int, if_set: Word, if_clear: Word) -> Word:
        return (if_set & mask) | (if_clear & ~mask)

    def half2_fma(self, a: Any, b: Any, c: Any) -> Word:
        def run(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
            return _to_half2(_from_half2(a) * _from_half2(b) + _from_half2(c))

        return self._on_registers(run, a, b, c)

    def half2_scale(self, pair: Word, half: int, scales: Word, offsets: Word | None = None) -> Word:
        def run(pair: np.ndarray, scales: np.ndarray, offsets: np.ndarray) -> np.ndarray:
            scale = _from_half2(scales)[:, half, None]
            offset = _from_half2(offsets)[:, half, None]
            return _to_half2(_from_half2(pair) * scale + offset)

        return self._on_registers(run, pair, scales, 0 if offsets is None else offsets)

    def pack_half2(self, low: jax.Array, high: jax.Array) -> Word:
        def run(_: Block, low: np.ndarray, high: np.ndarray) -> list[Any]:
            return [_to_half2(np.stack([low, high], 1))]

        return numpy_call(run, low, high, results=[_WORD])[0]

    def unpack_half2(self, pair: Word) -> list[jax.Array]:
        def run(_: Block, pair: np.ndarray) -> list[Any]:
            return _to_registers(_from_half2(pair).T, np.float32)

        return numpy_call(run, self.per_thread(pair), results=[_FLOAT] * 2)

    # Tensor cores

    def mma(
        self, acc: Sequence[jax.Array], a: Sequence[Word], b: Sequence[Word]
    ) -> list[jax.Array]:
        def run(_: Block, *registers: np.ndarray) -> list[Any]:
            acc, a, b = registers[:4], registers[4:8], registers[8:]
            return _to_registers(np.stack(acc) + mma_product(a, b, np.float16), np.float32)

        return numpy_call(run, *acc, *a, *b, results=[_FLOAT] * 4)

    def mma_int8(
        self,
        acc: Sequence[jax.Array],
        a: Sequence[Word],
        b: Sequence[Word],
        *,
        row_factors: Sequence[Word],
        token_factors: Sequence[Word],
    ) -> list[jax.Array]:
        operands, tree = jax.tree.flatten([acc, a, b, row_factors, token_factors])

        def run(_: Block, *registers: np.ndarray) -> list[Any]:
            acc, a, b, row_words, token_words = jax.tree.unflatten(tree, registers)
            by_row = np.stack(row_words).view(np.float32)
            by_token = np.stack(token_words).view(np.float32)
            scales = (by_row[:2, None] * by_token[:2]).reshape(4, THREADS)
            result = np.stack(acc) + mma_product(a, b, np.int8) * scales
            if len(by_row) > 2:  # the rows' minimums times the tokens' sums
                result += (by_row[2:, None] * by_token[2:]).reshape(4, THREADS)
            return _to_registers(result, np.float32)

        return numpy_call(run, *operands, results=[_FLOAT] * 4)

    def _active(self, where: Any) -> jax.Array:
        return self.per_thread(True if where is None else where, bool)

    def _on_registers(self, function: Callable[..., np.ndarray], *words: Any) -> Word:
        """An instruction that maps int32 registers to one, and touches no memory."""
        operands = map(self.per_thread, words)
        return numpy_call(lambda _, *x: [function(*x)], *operands, results=[_WORD])[0]
