"""Stand-ins for `Threads`' instructions, so that Pallas's interpreter runs the same kernels.

Which thread holds which element is read from Mosaic's own layouts. An access that a GPU would
fault on, out of bounds or misaligned, is an error here too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.threads import THREADS, WARPS, Ref, Threads, Word


@cache
def _holders(layout: Any, shape: tuple[int, ...]) -> np.ndarray:
    """[thread, value]: the flat index of each element that a thread holds, in register order."""
    tiled = np.arange(math.prod(shape)).reshape(shape)
    for tile in layout.tiling.tiles:
        lead = tiled.ndim - len(tile)
        sizes = [
            n for whole, t in zip(tiled.shape[lead:], tile, strict=True) for n in (whole // t, t)
        ]
        axes = range(lead, lead + len(sizes))
        tiled = tiled.reshape(*tiled.shape[:lead], *sizes).transpose(
            *range(lead), *axes[::2], *axes[1::2]
        )
    owners = [d for d in (*layout.warp_dims, *layout.lane_dims) if isinstance(d, int)]
    ordered = np.moveaxis(tiled, [*owners, layout.vector_dim], [*range(len(owners)), -1])
    held = ordered.reshape(math.prod(ordered.shape[: len(owners)]), -1)
    return np.tile(held, (THREADS // len(held), 1))  # warps that are not named hold copies


def _assemble(
    layout: Any, shape: tuple[int, ...], values: np.ndarray, threads: slice
) -> np.ndarray:
    matrix = np.zeros(math.prod(shape), values.dtype)
    matrix[_holders(layout, shape)[threads]] = values[threads]
    return matrix.reshape(shape)


def _halves(words: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(words.T).view(np.float16).astype(np.float64)


def _places(memory: np.ndarray, index: np.ndarray, count: int, offset: int) -> np.ndarray:
    first = index.view(np.uint32).astype(np.int64) + offset
    if (first % count).any() or (first + count > memory.size).any():
        raise IndexError(f"{count} values at {first.min()} to {first.max()}, of {memory.size}")
    return first[:, None] + np.arange(count)


def _load(count: int, offset: int, bits: int, data: np.ndarray, index: np.ndarray) -> np.ndarray:
    memory = np.ascontiguousarray(data).reshape(-1).view(f"u{bits // 8}")
    return memory[_places(memory, index, count, offset)].T.astype(np.int32)


def _store(
    bits: int, data: np.ndarray, index: np.ndarray, wanted: np.ndarray, words: np.ndarray
) -> Any:
    memory = np.array(data).reshape(-1).view(f"u{bits // 8}")
    places = _places(memory, index[wanted], len(words), 0)
    if len(np.unique(places)) < places.size:
        raise IndexError("two threads store to one place")
    memory[places] = words.T[wanted]
    return memory.view(data.dtype).reshape(data.shape)


def _mma(sums: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    layouts, out = mgpu.MMALayouts(jnp.float16), np.empty((THREADS, 4), np.float32)
    for threads in (slice(32 * warp, 32 * warp + 32) for warp in range(WARPS)):
        left = _assemble(layouts.lhs, (64, 16), _halves(a), threads)
        product = left @ _assemble(layouts.rhs, (16, 8), _halves(b), threads)
        out[threads] = (
            sums.T[threads] + product.reshape(-1)[_holders(layouts.acc, (64, 8))[threads]]
        )
    return out.T


def _on_host(function: Callable, like: Any, *args: Any) -> Any:
    def call(*arrays: Any) -> np.ndarray:
        with np.errstate(all="ignore"):
            return function(*map(np.asarray, arrays))

    return jax.pure_callback(call, jax.ShapeDtypeStruct(like.shape, like.dtype), *args)


def _split(pair: Word) -> jax.Array:
    return lax.bitcast_convert_type(pair, jnp.float16).astype(jnp.float32)


@dataclass(frozen=True)
class Emulated(Threads):
    def kernel(self, body: Callable[..., None], name: str, **options: Any) -> Callable[..., Any]:
        interpret = cast(Any, plgpu).InterpretGPUParams()  # JAX 0.10, which mypy may see, lacks it
        return super().kernel(body, name, interpret=interpret, **options)

    def each(self, value: Any, dtype: Any = jnp.int32) -> jax.Array:
        return jnp.broadcast_to(jnp.asarray(value, dtype), (THREADS,))

    def index(self) -> Word:
        return jnp.arange(THREADS)

    def sync(self) -> None:
        """The threads of a block run in step here."""

    def load(
        self, ref: Ref, index: Any, count: int = 1, *, offset: int = 0, bits: int = 32
    ) -> list[Word]:
        like = jax.ShapeDtypeStruct((count, THREADS), jnp.int32)
        return list(_on_host(partial(_load, count, offset, bits), like, ref[...], self.each(index)))

    def store(
        self, ref: Ref, index: Any, words: Sequence[Word], *, where: Any = None, bits: int = 32
    ) -> None:
        wanted = self.each(True if where is None else where, bool)
        values = jnp.stack(list(map(self.each, words)))
        ref[...] = _on_host(partial(_store, bits), ref, ref[...], self.each(index), wanted, values)

    def load_matrices(self, shared: Ref, index: Word, offset: int) -> list[Word]:
        rows, thread = jnp.stack(self.load(shared, index, 4, offset=offset)), self.index()
        return [rows[thread % 4, (thread & -32) + 8 * i + thread % 32 // 4] for i in range(4)]

    def exchange(self, value: jax.Array, distance: int) -> jax.Array:
        return value[self.index() ^ distance]

    def permute(self, low: Any, high: Any, selector: Any) -> Word:
        nibbles = self.each(selector)[:, None] >> 4 * jnp.arange(4)
        chosen = jnp.where(nibbles & 4, self.each(high)[:, None], self.each(low)[:, None])
        return ((chosen >> 8 * (nibbles & 3) & 255) << 8 * jnp.arange(4)).sum(1)

    def mask_or(self, word: Word, mask: int, rest: Any) -> Word:
        return word & mask | rest

    def pair_fma(self, a: Any, b: Any, c: Any) -> Word:
        exact = _split(a) * _split(self.each(b)) + _split(self.each(c))
        return lax.bitcast_convert_type(exact.astype(jnp.float16), jnp.int32)

    def pair(self, low: jax.Array, high: jax.Array) -> Word:
        both = jnp.clip(jnp.stack([low, high], 1), -65504, 65504)
        return lax.bitcast_convert_type(both.astype(jnp.float16), jnp.int32)

    def mma(
        self, sums: Sequence[jax.Array], a: Sequence[Word], b: Sequence[Word]
    ) -> list[jax.Array]:
        before = jnp.stack(list(sums))
        return list(_on_host(_mma, before, before, jnp.stack(list(a)), jnp.stack(list(b))))

    def to_matrix(self, pairs: Sequence[Word]) -> jax.Array:
        shape = (64, 4 * len(pairs))
        halves = lax.bitcast_convert_type(jnp.stack(list(pairs), 1), jnp.float16)
        return _on_host(
            lambda x: _assemble(mgpu.WGMMA_LAYOUT, shape, x.reshape(THREADS, -1), slice(None)),
            jax.ShapeDtypeStruct(shape, jnp.float16),
            halves,
        )

    def from_matrix(self, sums: jax.Array) -> list[jax.Array]:
        holders = _holders(mgpu.WGMMA_LAYOUT, sums.shape).T
        like = jax.ShapeDtypeStruct(holders.shape, sums.dtype)
        return list(_on_host(lambda x: x.reshape(-1)[holders], like, sums))

    def wgmma(self, sums: Ref, a: jax.Array, b_transposed: Ref) -> None:
        """JAX 0.11 interprets `wgmma` only from shared memory."""

        def through(shared: Ref) -> None:
            shared[...] = a
            plgpu.commit_smem()
            super(Emulated, self).wgmma(sums, shared, b_transposed)
            plgpu.wgmma_wait(0)

        pl.run_scoped(through, plgpu.SMEM(a.shape, a.dtype))
