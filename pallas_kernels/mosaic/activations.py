"""A matmul's input: how it is described, read from global memory, and staged in shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.fragments import K_STEP
from pallas_kernels.gpu_sizes import THREADS, WARP_SIZE, WARPS
from pallas_kernels.mosaic.half2 import floats_to_half2
from pallas_kernels.mosaic.loops import LOADS_IN_FLIGHT
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float, as_floats, as_word
from pallas_kernels.operands import RMSNorm

# float16 ends at 65,504, and Gemma's activations reach a million, so activations are divided by
# this before they are rounded. Still larger ones become infinite, which fails the request.
HEADROOM = 64.0

# The words that one token takes for each k-step. The int8 form resembles llama.cpp's Q8_1: 16 words
# of codes, the float32 scales of the two blocks of 32, and then the sums of these blocks.
FLOAT16_K_STEP_WORDS = 32
INT8_CODE_WORDS = 16
INT8_K_STEP_WORDS = INT8_CODE_WORDS + 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Activations:
    """The input norm(values) * scale. The kernels apply the norm and the scale themselves."""

    values: jax.Array  # float32 or float16 [rows, columns], or int32 words of the int8 form
    norm: RMSNorm | None = None
    scale: float = field(default=1.0, metadata={"static": True})

    @classmethod
    def padded(cls, x: jax.Array, norm: RMSNorm | None = None, scale: float = 1.0) -> Activations:
        """Flattens x to rows, and pads them with zeros to whole k-steps, as the weights are."""
        x = x.reshape(-1, x.shape[-1])
        padding = -x.shape[1] % K_STEP
        if not padding:
            return cls(x, norm, scale)
        if norm:  # inside the kernel, the zeros would count towards the mean
            x = norm(x)
        return cls(jnp.pad(x, ((0, 0), (0, padding))), None, scale)

    @property
    def is_int8(self) -> bool:
        return self.values.dtype == jnp.int32

    @property
    def is_plain_float16(self) -> bool:
        """Whether the tensor cores can take the values as they are."""
        return self.values.dtype == jnp.float16 and self.norm is None

    @property
    def k_step_words(self) -> int:
        """The words that a token's k-step takes in shared memory."""
        return INT8_K_STEP_WORDS if self.is_int8 else FLOAT16_K_STEP_WORDS

    @property
    def columns(self) -> int:
        row_length = self.values.shape[1]
        return row_length // INT8_K_STEP_WORDS * K_STEP if self.is_int8 else row_length

    @property
    def float16_scale(self) -> float:
        """The scale that belongs to the values from `RowReader.read_half2`."""
        return self.scale if self.is_plain_float16 else self.scale * HEADROOM


class RowReader:
    """Reads one row of activations inside a kernel, in vectors of eight values, and norms them."""

    def __init__(
        self, threads: Threads, x: Activations, row: Any, *, scratch: Ref, scratch_slot: Any
    ) -> None:
        """Computes the row's RMS if it has a norm, so the whole block must call this together.

        The warps exchange their sums in shared memory. Each row needs its own slot of WARPS words.
        """
        self._threads = threads
        self._x = x
        self._row = row
        self._num_vectors = x.columns // 8
        self._inverse_rms: Any = 1.0
        if x.norm:
            warp_sum = threads.reduce_lanes(self._sum_of_squares(), jnp.add, WARP_SIZE)
            is_first_lane = threads.lane() == 0
            index = WARPS * scratch_slot + threads.warp()
            threads.store(scratch, index, [as_word(warp_sum)], where=is_first_lane)
            threads.syncthreads()
            warp_sums = threads.load(scratch, WARPS * scratch_slot, WARPS)
            row_sum: Any = sum(as_float(word) for word in warp_sums)
            self._inverse_rms = lax.rsqrt(row_sum * (1 / x.columns) + x.norm.epsilon)

    def read_floats(self, vector: Word, multiplier: float = 1.0) -> list[jax.Array]:
        """Eight normed values times `multiplier`. Past the row's end they are zeros."""
        values = self._load_floats(self._x.values, self._row, vector)
        scale = self._inverse_rms * multiplier
        if not self._x.norm:
            return [value * scale for value in values]
        weights = self._load_floats(self._x.norm.weight, 0, vector)
        return [value * scale * weight for value, weight in zip(values, weights, strict=True)]

    def read_half2(self, vector: Word) -> list[Word]:
        """Eight normed values as four pairs. See `Activations.float16_scale`."""
        if self._x.is_plain_float16:
            return self._load_words(self._x.values, self._row, vector)
        return floats_to_half2(self._threads, self.read_floats(vector, 1 / HEADROOM))

    def _sum_of_squares(self) -> jax.Array:
        """Each thread's share of the row's sum."""
        threads = self._threads
        unroll = min(LOADS_IN_FLIGHT, ceil_div(self._num_vectors, THREADS))

        def add_squares(iteration: jax.Array, total: jax.Array) -> jax.Array:
            for i in range(unroll):
                vector = (iteration * unroll + i) * THREADS + threads.index()
                for value in self._load_floats(self._x.values, self._row, vector):
                    total += value * value
            return total

        iterations = ceil_div(self._num_vectors, unroll * THREADS)
        return lax.fori_loop(0, iterations, add_squares, threads.per_thread(0, jnp.float32))

    def _load_words(self, ref: Ref, row: Any, vector: Word) -> list[Word]:
        vector_words = 2 * ref.dtype.itemsize
        row_start = row * self._num_vectors
        index = (row_start + jnp.minimum(vector, self._num_vectors - 1)) * vector_words
        words = []
        for offset in range(0, vector_words, 4):
            words += self._threads.load(ref, index, 4, offset=offset)
        return [jnp.where(vector < self._num_vectors, word, 0) for word in words]

    def _load_floats(self, ref: Ref, row: Any, vector: Word) -> list[jax.Array]:
        words = self._load_words(ref, row, vector)
        if ref.dtype == jnp.float16:
            return [value for word in words for value in self._threads.unpack_half2(word)]
        return as_floats(words)


@dataclass(frozen=True)
class SharedActivations:
    """A [tokens, row_words] tile of activations in shared memory, read as `mma` B fragments."""

    threads: Threads
    shared: Ref
    num_tokens: int
    row_words: int
    start: Any = 0  # the tile's first word in `shared`

    @staticmethod
    def row_stride(row_words: int) -> int:
        """Pads a row to an odd number of vectors, so that `ldmatrix` has no bank conflicts."""
        return row_words | 4

    def write(self, token: Any, vector: Word, words: Sequence[Word], where: Any) -> None:
        index = self.start + token * self.row_stride(self.row_words) + 4 * vector
        self.threads.store(self.shared, index, words, where=where)

    def b_fragments(self, *, first_token: int, word: Any, offsets: Sequence[int]) -> list[Word]:
        """Four registers for each offset, which hold eight tokens' 16 words from word + offset on.

        In a tile of fewer than eight tokens, the last one is repeated.
        """
        thread = self.threads.index()
        stride = self.row_stride(self.row_words)
        # Each eight lanes point to the rows of one of `ldmatrix`'s four matrices.
        token = jnp.minimum(thread & 7, self.num_tokens - 1)
        index = self.start + token * stride + word + (thread >> 3 & 3) * 4
        registers = []
        for offset in offsets:
            registers += self.threads.ldmatrix(
                self.shared, index, offset=first_token * stride + offset
            )
        return registers

    def slice_fragments(self, *, word: Any, slice_words: int) -> list[Word]:
        """B fragments in which eight slices of the first token stand in for eight tokens.

        The slices follow one another from `word` on. Each eight of their words fill two registers.
        """
        thread = self.threads.index()
        vector = thread >> 3 & (slice_words // 4 - 1)
        index = self.start + word + (thread & 7) * slice_words + 4 * vector
        return self.threads.ldmatrix(self.shared, index, offset=0)

    def int8_factors(self, *, first_token: int, word: int) -> list[list[Word]]:
        """The scales and sums of the k-step at `word`, for each of the thread's two tokens."""
        stride = self.row_stride(self.row_words)
        index = self.start + self.threads.lane_in_quad() * 2 * stride
        offsets = [(first_token + i) * stride + word + INT8_CODE_WORDS for i in range(2)]
        return [self.threads.load(self.shared, index, 4, offset=offset) for offset in offsets]
