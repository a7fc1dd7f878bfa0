"""A stand-in for each instruction of `Threads`. An asynchronous one acts only at its wait."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu_sizes import THREADS, WARPS
from pallas_kernels.mosaic.emulator import fragments
from pallas_kernels.mosaic.emulator.block import EVERY_THREAD, NO_THREAD, Block, KernelFault
from pallas_kernels.mosaic.emulator.evaluator import stand_in
from pallas_kernels.mosaic.emulator.hopper import EmulatedHopper
from pallas_kernels.mosaic.emulator.launch import launch
from pallas_kernels.mosaic.threads import Ref, Threads, Word

_WORD = jax.ShapeDtypeStruct((THREADS,), jnp.int32)
_FLOAT = jax.ShapeDtypeStruct((THREADS,), jnp.float32)


def _halves(pair: np.ndarray) -> np.ndarray:
    return fragments.values_of([pair], np.float16)


def _pairs(halves: np.ndarray) -> np.ndarray:
    return halves.astype(np.float16).view(np.int32)[:, 0]


@dataclass(frozen=True)
class Emulated(Threads):
    hopper = EmulatedHopper()

    def kernel(self, body: Callable[..., None], name: str, **options: Any) -> Callable[..., Any]:
        return partial(launch, body, name, dependent=self.dependent_launch, **options)

    def wait_for_inputs(self) -> None:
        stand_in(lambda block: setattr(block, "inputs_ready", True))

    def each(self, value: Any, dtype: Any = jnp.int32) -> jax.Array:
        if getattr(value, "shape", None) == (THREADS,) and value.dtype == dtype:
            return value
        return jnp.broadcast_to(jnp.asarray(value, dtype), (THREADS,))

    def index(self) -> Word:
        return self._compute(lambda: EVERY_THREAD.astype(np.int32))

    def sync(self) -> None:
        stand_in(lambda block: setattr(block, "barriers", block.barriers + 1))

    def limit_reordering(self) -> None:
        """It changes no result."""

    def keep_early(self, words: Sequence[Word]) -> None:
        """It changes no result."""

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
            memory = block.memories[ref.number]
            places = memory.places(index + offset, count, bits)
            if constant and memory.writable:
                raise KernelFault("a constant load from memory that the kernel may write")
            halves = memory.halves[places] if constant else block.read(memory, places, EVERY_THREAD)
            words = halves.view(np.int32) if bits == 32 else halves.astype(np.int32)
            return list(np.ascontiguousarray(words.T))

        return stand_in(run, self.each(index), results=[_WORD] * count)

    def store(
        self, ref: Ref, index: Any, words: Sequence[Word], *, where: Any = None, bits: int = 32
    ) -> None:
        def run(block: Block, index: np.ndarray, wanted: np.ndarray, *words: Any) -> None:
            memory, values = block.memories[ref.number], np.stack(words, 1)[wanted]
            halves = values.view(np.uint16) if bits == 32 else values.astype(np.uint16)
            places = memory.places(index[wanted], len(words), bits)
            block.write(memory, places, EVERY_THREAD[wanted], halves)

        stand_in(run, self.each(index), self._mask(where), *map(self.each, words))

    def prefetch(self, ref: Ref, index: Any, words: int, where: Any) -> None:
        def run(block: Block, index: np.ndarray, wanted: np.ndarray) -> None:
            if words % 4:
                raise KernelFault("a prefetch must be whole vectors")
            block.memories[ref.number].places(index[wanted], words, 32, align=4)

        stand_in(run, self.each(index), self._mask(where))

    def copy_async(
        self, source: Ref, index: Any, shared: Ref, place: Any, *, offset: int, where: Any = None
    ) -> None:
        def run(block: Block, index: np.ndarray, place: np.ndarray, wanted: np.ndarray) -> None:
            memory, target = block.memories[source.number], block.memories[shared.number]
            threads = EVERY_THREAD[wanted]
            fetch = partial(
                block.read, memory, memory.places(index[wanted] + offset, 4, 32), threads
            )
            fetch()  # the source must be ready from the start
            places = target.places(place[wanted] + offset, 4, 32)
            block.open_copies.append(block.start_copy(target, places, threads, fetch))

        stand_in(run, self.each(index), self.each(place), self._mask(where))

    def commit_copies(self) -> None:
        def run(block: Block) -> None:
            block.copy_groups.append(block.open_copies)
            block.open_copies = []

        stand_in(run)

    def wait_for_copies(self, pending: int) -> None:
        def run(block: Block) -> None:
            while len(block.copy_groups) > pending:
                for land in block.copy_groups.popleft():
                    land()

        stand_in(run)

    def load_matrices(
        self, shared: Ref, index: Word, offset: int, transposed: bool = False
    ) -> list[Word]:
        def run(block: Block, index: np.ndarray) -> list[Any]:
            memory = block.memories[shared.number]
            places = memory.places(index + offset, 4, 32).reshape(WARPS, 4, 8, 8)
            places = places.swapaxes(2, 3) if transposed else places
            by_thread = places.reshape(WARPS, 4, 32, 2).swapaxes(1, 2).reshape(THREADS, 8)
            halves = block.read(memory, by_thread, EVERY_THREAD)
            return list(np.ascontiguousarray(np.ascontiguousarray(halves).view(np.int32).T))

        return stand_in(run, self.each(index), results=[_WORD] * 4)

    def atomic_add(self, shared: Ref, index: Any, amount: Any) -> Word:
        def run(block: Block, index: np.ndarray, amount: np.ndarray) -> list[Any]:
            memory, before = block.memories[shared.number], np.empty(THREADS, np.int32)
            for thread in EVERY_THREAD[::-1]:  # any order is allowed
                places = memory.places(index[thread, None], 1, 32)
                word = block.read(memory, places, NO_THREAD).view(np.int32)
                before[thread] = word.item()
                block.write(memory, places, NO_THREAD, (word + amount[thread]).view(np.uint16))
            return [before]

        return stand_in(run, self.each(index), self.each(amount), results=[_WORD])[0]

    def arrives_last(self, counters: Ref, index: Any, blocks: Any) -> jax.Array:
        def run(block: Block, index: Any, blocks: Any) -> list[Any]:
            counts = block.memories[counters.number].array
            block.published.update(range(block.start, block.now + 1))
            block.barriers += 1
            counts[index] = (counts[index] + 1) % blocks
            block.arrived_last = counts[index] == 0
            return [block.arrived_last]

        return stand_in(run, index, blocks, results=[jax.ShapeDtypeStruct((), bool)])[0]

    def exchange(self, value: jax.Array, distance: int) -> jax.Array:
        return stand_in(lambda _, x: [x[EVERY_THREAD ^ distance]], value, results=[value])[0]

    def warp_max(self, word: Word) -> Word:
        return self._compute(lambda x: x.reshape(WARPS, 32).max(1).repeat(32), word)

    def permute(self, low: Any, high: Any, selector: Any) -> Word:
        def run(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
            nibbles = selector[:, None] >> 4 * np.arange(4) & 15
            eight = np.stack([low, high], 1).view(np.uint8)
            return eight[EVERY_THREAD[:, None], nibbles].view(np.int32)[:, 0]

        return self._compute(run, low, high, selector)

    def mask_or(self, word: Word, mask: int, rest: Any) -> Word:
        return word & mask | rest

    def pair_fma(self, a: Any, b: Any, c: Any) -> Word:
        return self._compute(lambda a, b, c: _pairs(_halves(a) * _halves(b) + _halves(c)), a, b, c)

    def scale_pair(self, pair: Word, half: int, scales: Word, offsets: Word | None = None) -> Word:
        def run(pair: np.ndarray, scales: np.ndarray, offsets: np.ndarray) -> np.ndarray:
            scale, offset = (_halves(each)[:, half, None] for each in (scales, offsets))
            return _pairs(_halves(pair) * scale + offset)

        return self._compute(run, pair, scales, 0 if offsets is None else offsets)

    def pair(self, low: jax.Array, high: jax.Array) -> Word:
        return stand_in(lambda _, *x: [_pairs(np.stack(x, 1))], low, high, results=[_WORD])[0]

    def unpair(self, pair: Word) -> list[jax.Array]:
        def run(_: Block, pair: np.ndarray) -> list[Any]:
            return list(np.ascontiguousarray(_halves(pair).T, np.float32))

        return stand_in(run, self.each(pair), results=[_FLOAT] * 2)

    def mma(
        self, sums: Sequence[jax.Array], a: Sequence[Word], b: Sequence[Word]
    ) -> list[jax.Array]:
        def run(_: Block, *values: np.ndarray) -> list[Any]:
            total = np.stack(values[:4]) + fragments.mma(values[4:8], values[8:], np.float16)
            return list(np.ascontiguousarray(total, np.float32))

        return stand_in(run, *sums, *a, *b, results=[_FLOAT] * 4)

    def mma_int8(
        self,
        sums: Sequence[jax.Array],
        a: Sequence[Word],
        b: Sequence[Word],
        rows: Sequence[Word],
        columns: Sequence[Word],
    ) -> list[jax.Array]:
        operands, tree = jax.tree.flatten([list(each) for each in (sums, a, b, rows, columns)])

        def run(_: Block, *values: np.ndarray) -> list[Any]:
            sums, a, b, rows, columns = jax.tree.unflatten(tree, values)
            by_row, by_column = (np.stack(x).view(np.float32) for x in (rows, columns))
            scales = (by_row[:2, None] * by_column[:2]).reshape(4, THREADS)
            total = np.stack(sums) + fragments.mma(a, b, np.int8) * scales
            if len(rows) > 2:
                total += (by_row[2:, None] * by_column[2:]).reshape(4, THREADS)
            return list(np.ascontiguousarray(total, np.float32))

        return stand_in(run, *operands, results=[_FLOAT] * 4)

    def _mask(self, where: Any) -> jax.Array:
        return self.each(True if where is None else where, bool)

    def _compute(self, function: Callable[..., np.ndarray], *words: Any) -> Word:
        return stand_in(lambda _, *x: [function(*x)], *map(self.each, words), results=[_WORD])[0]
