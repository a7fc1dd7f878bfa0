"""CUDA's programming model inside Pallas: an array of 128 holds one register of each thread.

Arithmetic on such arrays is ordinary jnp. `Threads` adds the instructions that Pallas lacks, and
`emulator.Emulated` overrides each of them, so that the same kernels run without a GPU.

Threads cannot branch apart. Instead, stores and copies take a predicate, `where`, and loads have
their indices clamped into bounds.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import inline_ptx, ptx_snippets
from pallas_kernels.mosaic.hopper import Hopper
from pallas_kernels.mosaic.inline_ptx import Value, address, inline, ptx

Word = jax.Array  # int32 [THREADS]
Ref = Any  # an array in global or shared memory, as a kernel sees it


def as_float(word: Word) -> jax.Array:
    return lax.bitcast_convert_type(word, jnp.float32)


def as_word(value: jax.Array) -> Word:
    return lax.bitcast_convert_type(value, jnp.int32)


def as_floats(words: Sequence[Word]) -> list[jax.Array]:
    return [as_float(word) for word in words]


def as_words(values: Sequence[jax.Array]) -> list[Word]:
    return [as_word(value) for value in values]


@dataclass(frozen=True)
class Threads:
    """The threads of a block, and the instructions that they run."""

    dependent_launch: bool = False  # a kernel may start before the previous one has ended
    hopper = Hopper()

    def kernel(self, body: Callable[..., None], name: str, **options: Any) -> Callable[..., Any]:
        """Makes a JAX function of a kernel's body. The options are those of `plgpu.kernel`."""
        parameters = plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        )
        return plgpu.kernel(body, compiler_params=parameters, kernel_name=name, **options)

    # Thread indices

    def index(self) -> Word:
        """CUDA's threadIdx.x."""
        return inline(lambda: [mgpu.thread_idx()], results=1)[0]

    def warp(self) -> Word:
        return self.index() >> 5

    def lane(self) -> Word:
        return self.index() & 31

    def quad(self) -> Word:
        """PTX's groupID: the thread holds rows `quad` and `quad` + 8 of an `mma` fragment."""
        return self.index() >> 2 & 7

    def lane_in_quad(self) -> Word:
        """PTX's threadID_in_group, which selects the thread's pair of a fragment's columns."""
        return self.index() & 3

    def per_thread(self, value: Any, dtype: Any = jnp.int32) -> jax.Array:
        """Gives each thread a copy of a scalar. A per-thread value is only converted."""
        if inline_ptx.is_per_thread(value, dtype):
            return value
        return inline_ptx.broadcast_to_threads(value, dtype)

    # Ordering

    def syncthreads(self) -> None:
        inline(mgpu.warpgroup_barrier)

    def wait_for_previous_kernel(self) -> None:
        """With dependent launch, only `constant` loads may touch global memory before this."""
        if self.dependent_launch:
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()

    def is_last_block(self, counters: Ref, index: Any, num_blocks: Any) -> jax.Array:
        """Whether this block is the last of `num_blocks` to get here, and so sees all their stores.

        counters[index] must start at zero, and the last block resets it.
        """

        def emit(memref: Value, index: Value, last_count: Value) -> list[Value]:
            operands = [address(memref, index), last_count]
            return ptx(ptx_snippets.IS_LAST_BLOCK, operands, results=1, volatile=True)

        (flag,) = inline(emit, [index, num_blocks - 1], results=1, reads=[counters], uniform=True)
        return flag != 0

    def scheduling_barrier(self) -> None:
        """Keeps ptxas from moving work across this point, which it would spend registers on.

        Mosaic cannot set a register limit, but ptxas treats a profiler event as such a barrier.
        """
        _instruction("pmevent 0;", results=0, volatile=True)

    def pin_loads(self, words: Sequence[Word]) -> None:
        """Keeps LLVM from sinking the loads of these words down to their first use."""
        _instruction("", *words, results=0, volatile=True)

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
        """One aligned load of `count` words at index + offset. `bits=16` loads a half-word.

        `offset` becomes the instruction's immediate, and so needs no register. `constant` is for
        weights: it allows `ld.global.nc`, and lets the compiler move the load.
        """
        emit = partial(
            inline_ptx.load_vector, count=count, offset=offset, bits=bits, invariant=constant
        )
        return inline(emit, [index], results=count, reads=[ref])

    def load_float(self, ref: Ref, index: Any) -> jax.Array:
        return as_float(self.load(ref, index)[0])

    def store(
        self, ref: Ref, index: Any, words: Sequence[Word], *, where: Any = None, bits: int = 32
    ) -> None:
        """One aligned store. With `bits=16` it stores low halves, and `index` counts half-words."""

        def emit(memref: Value, index: Value, flag: Value, *registers: Value) -> None:
            packed = inline_ptx.pack_vector(registers, bits)
            with _predicated(flag, where):
                inline_ptx.store_vector(memref, index, packed, count=len(words), bits=bits)

        inline(emit, [index, _flag(where), *words], writes=[ref])

    def prefetch_l2(self, ref: Ref, index: Any, num_words: int, where: Any) -> None:
        """Asks for constant words to be brought into L2. It needs sm_90 or later."""

        def emit(memref: Value, index: Value, flag: Value) -> None:
            text = f"cp.async.bulk.prefetch.L2.global [$0], {4 * num_words};"
            with _predicated(flag, where):
                ptx(text, [address(memref, index)], volatile=True)

        inline(emit, [index, _flag(where)], reads=[ref])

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
        """Starts copying four words to shared memory. `offset` is added to both indices."""

        def emit(
            source: Value, shared: Value, source_index: Value, shared_index: Value, flag: Value
        ) -> None:
            ends = [address(shared, shared_index, offset), address(source, source_index, offset)]
            with _predicated(flag, where):
                ptx("cp.async.cg.shared.global [$0], [$1], 16;", ends, volatile=True)

        inline(emit, [source_index, shared_index, _flag(where)], reads=[source], writes=[shared])

    def cp_async_commit(self) -> None:
        """Makes a group of the copies that were started since the last call."""
        _instruction("cp.async.commit_group;", results=0, volatile=True)

    def cp_async_wait(self, pending: int) -> None:
        """Leaves at most `pending` groups in flight. Other threads' copies also need a barrier."""
        _instruction(f"cp.async.wait_group {pending};", results=0, volatile=True)

    def ldmatrix(
        self, shared: Ref, index: Word, *, offset: int, transposed: bool = False
    ) -> list[Word]:
        """Loads four 8x8 matrices of 16-bit values, one register for each.

        Lanes 8i to 8i + 7 point to the rows of matrix i. Lane q of quad r gets pair q of row r.
        """
        shape = "m8n8.x4.trans" if transposed else "m8n8.x4"
        text = f"ldmatrix.sync.aligned.{shape}.shared.b16 {{$0,$1,$2,$3}}, [$4];"

        def emit(memref: Value, index: Value) -> list[Value]:
            return ptx(text, [address(memref, index, offset)], results=4, volatile=True)

        return inline(emit, [index], results=4, reads=[shared])

    def atomic_add(self, shared: Ref, index: Any, amount: Any) -> Word:
        """Adds to a word of shared memory, and returns its previous value."""

        def emit(memref: Value, index: Value, amount: Value) -> list[Value]:
            text = "atom.shared.add.u32 $0, [$1], $2;"
            return ptx(text, [address(memref, index), amount], results=1, volatile=True)

        return inline(emit, [index, amount], results=1, writes=[shared])[0]

    # Across the lanes of a warp

    def shuffle_xor(self, value: jax.Array, lane_mask: int) -> jax.Array:
        text = f"shfl.sync.bfly.b32 $0, $1, {lane_mask}, 31, 0xffffffff;"
        (word,) = _instruction(text, as_word(value), volatile=True)
        return lax.bitcast_convert_type(word, value.dtype)

    def reduce_lanes(self, value: Any, combine: Callable, lanes: int) -> jax.Array:
        """Reduces over each run of so many lanes, and leaves the result in all of them."""
        for bit in range(lanes.bit_length() - 1):
            value = combine(value, self.shuffle_xor(value, 1 << bit))
        return value

    def warp_max(self, word: Word) -> Word:
        return _instruction("redux.sync.max.s32 $0, $1, 0xffffffff;", word, volatile=True)[0]

    # Bits and half2 arithmetic

    def byte_perm(self, low: Any, high: Any, selector: Any) -> Word:
        """Nibble i of the selector says which of the eight input bytes becomes byte i."""
        return _instruction("prmt.b32 $0, $1, $2, $3;", low, high, selector)[0]

    def and_or(self, word: Word, mask: int, other: Any) -> Word:
        """(word & mask) | other in one instruction, where ptxas would choose two."""
        return _instruction("lop3.b32 $0, $1, $2, $3, 0xEA;", word, mask, other)[0]

    def select_bits(self, mask: int, if_set: Word, if_clear: Word) -> Word:
        """Takes each bit from one of two words, in one instruction."""
        return _instruction("lop3.b32 $0, $1, $2, $3, 0xE2;", if_set, mask, if_clear)[0]

    def half2_fma(self, a: Any, b: Any, c: Any) -> Word:
        return _instruction("fma.rn.f16x2 $0, $1, $2, $3;", a, b, c)[0]

    def half2_scale(self, pair: Word, half: int, scales: Word, offsets: Word | None = None) -> Word:
        """Both values times half 0 or 1 of `scales`, plus the same half of `offsets`."""
        text = ptx_snippets.half2_scale(half, has_offsets=offsets is not None)
        factors = [scales] if offsets is None else [scales, offsets]
        return _instruction(text, pair, *factors)[0]

    def pack_half2(self, low: jax.Array, high: jax.Array) -> Word:
        """Rounds two float32 values. One past float16's range becomes infinite."""
        return _instruction("cvt.rn.f16x2.f32 $0, $2, $1;", as_word(low), as_word(high))[0]

    def unpack_half2(self, pair: Word) -> list[jax.Array]:
        return as_floats(_instruction(ptx_snippets.UNPACK_HALF2, pair, results=2))

    # Tensor cores

    def mma(
        self, acc: Sequence[jax.Array], a: Sequence[Word], b: Sequence[Word]
    ) -> list[jax.Array]:
        """In each warp, float32 acc [16, 8] plus float16 a [16, 16] times b [16, 8].

        Register 2i + j of `acc` holds row `quad` + 8i, column 2 * `lane_in_quad` + j.
        """
        operands = [*a, *b, *as_words(acc)]
        return as_floats(
            _instruction(ptx_snippets.MMA_FLOAT16, *operands, results=4, volatile=True)
        )

    def mma_int8(
        self,
        acc: Sequence[jax.Array],
        a: Sequence[Word],
        b: Sequence[Word],
        *,
        row_factors: Sequence[Word],
        token_factors: Sequence[Word],
    ) -> list[jax.Array]:
        """Like `mma`, over 16 or 32 int8 values, with the product scaled before it is added.

        A thread's results lie in two rows and two tokens. The factors are the bits of float32
        values, and start with the scales of these. For weights with minimums, the rows' minimums
        and the tokens' sums of activations follow, and their products are added too.
        """
        text = ptx_snippets.mma_int8(len(b), has_minimums=len(row_factors) > 2)
        operands = [*as_words(acc), *a, *b, *row_factors, *token_factors]
        return as_floats(_instruction(text, *operands, results=4, volatile=True))


def _instruction(text: str, *words: Any, results: int = 1, volatile: bool = False) -> list[Word]:
    """An instruction on registers. One that a warp's lanes must run together is `volatile`."""

    def emit(*registers: Value) -> list[Value]:
        return ptx(text, registers, results=results, volatile=volatile)

    return inline(emit, words, results=results)


def _flag(where: Any) -> Any:
    """A predicate as an int32, which is all that `inline` passes on."""
    return 1 if where is None else jnp.where(where, 1, 0)


def _predicated(flag: Value, where: Any) -> AbstractContextManager[Any]:
    return nullcontext() if where is None else inline_ptx.if_nonzero(flag)
