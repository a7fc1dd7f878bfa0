"""Pallas one register at a time: an array of 128 holds one value for each thread of a block.

Arithmetic on such arrays is ordinary jnp. `Threads` adds the instructions that Pallas lacks, and
`emulator.Emulated` has a stand-in for each, so that the same kernels run without a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.mosaic import inline as code
from pallas_kernels.mosaic.hopper import Hopper
from pallas_kernels.mosaic.inline import address, inline, integer, pointer, ptx

Word = jax.Array  # int32 [THREADS]
Ref = Any

_MMA = (
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
    "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"
)
# Thread 0 counts its block in, after the block's stores and before its later loads. `inc` wraps.
_ARRIVE = """{
    .reg .pred first, last; .reg .b32 thread, before;
    bar.sync 0;
    mov.u32 thread, %tid.x; mov.u32 before, 0; setp.eq.u32 first, thread, 0;
    @first atom.acq_rel.gpu.global.inc.u32 before, [$1], $2;
    setp.eq.and.u32 first, before, $2, first;
    bar.red.or.pred last, 0, first;
    selp.b32 $0, 1, 0, last;
}"""


def as_float(word: Word) -> jax.Array:
    return lax.bitcast_convert_type(word, jnp.float32)


def as_word(value: jax.Array) -> Word:
    return lax.bitcast_convert_type(value, jnp.int32)


def _flag(where: Any) -> Any:
    return 1 if where is None else jnp.where(where, 1, 0)


def _only_if(flag: Any, where: Any) -> Any:
    if where is None:
        return nullcontext()
    return utils.when(arith.cmpi(arith.CmpIPredicate.ne, flag, utils.c(0, integer())))


@dataclass(frozen=True)
class Threads:
    """A *pair* is a word that holds two float16 values. Memory is indexed in words."""

    dependent_launch: bool = False  # kernels start before the one before them has ended
    hopper = Hopper()

    def kernel(self, body: Callable[..., None], name: str, **options: Any) -> Callable[..., Any]:
        parameters = plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        )
        return plgpu.kernel(body, compiler_params=parameters, kernel_name=name, **options)

    def wait_for_inputs(self) -> None:
        """Until the kernel before has ended. Only `constant` memory may be touched earlier."""
        if self.dependent_launch:
            recent = cast(Any, plgpu)  # mypy may see JAX 0.10, which lacks these
            recent.griddepcontrol_wait()
            recent.griddepcontrol_launch_dependents()

    def each(self, value: Any, dtype: Any = jnp.int32) -> jax.Array:
        """A scalar or an array, as one value for each thread."""
        return code.each(value, dtype)

    def index(self) -> Word:
        return inline(lambda: [utils.thread_idx()], results=1)[0]

    def sync(self) -> None:
        inline(utils.warpgroup_barrier)

    def limit_reordering(self) -> None:
        """Keeps ptxas from moving work across this point, which it would spend registers on.

        Mosaic cannot set a register limit. ptxas does treat a profiler's event as such a barrier.
        """
        inline(lambda: ptx("pmevent 0;", [], volatile=True))

    def keep_early(self, words: Sequence[Word]) -> None:
        """Keeps LLVM from moving the loads of these words down to their first use."""
        _instruction("", *words, results=0, volatile=True)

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
        """`count` aligned words from index + offset, or with `bits` 16 one half-word.

        `constant` is for weights: it allows `ld.global.nc`, and lets the compiler move the load.
        """

        def emit(memory: Any, at: Any) -> list[Any]:
            kind = ir.VectorType.get((count,), integer(bits))
            source = pointer(memory, at, offset, bits)
            loaded = llvm.load(kind, source, alignment=count * bits // 8, invariant=constant)
            words = [vector.extract(loaded, [], [i]) for i in range(count)]
            return words if bits == 32 else [arith.extui(integer(), word) for word in words]

        return inline(emit, [index], count, reads=[ref])

    def store(
        self, ref: Ref, index: Any, words: Sequence[Word], *, where: Any = None, bits: int = 32
    ) -> None:
        def emit(memory: Any, at: Any, wanted: Any, *values: Any) -> None:
            narrow = [v if bits == 32 else arith.trunci(integer(bits), v) for v in values]
            packed = vector.from_elements(ir.VectorType.get((len(words),), integer(bits)), narrow)
            with _only_if(wanted, where):
                llvm.store(packed, pointer(memory, at, 0, bits), alignment=len(words) * bits // 8)

        inline(emit, [index, _flag(where), *words], writes=[ref])

    def prefetch(self, ref: Ref, index: Any, words: int, where: Any) -> None:
        """Asks for `words` constant words to be brought into L2. sm_90 and later."""

        def emit(memory: Any, at: Any, wanted: Any) -> None:
            text = f"cp.async.bulk.prefetch.L2.global [$0], {4 * words};"
            with _only_if(wanted, where):
                ptx(text, [address(memory, at)], volatile=True)

        inline(emit, [index, _flag(where)], reads=[ref])

    def copy_async(
        self, source: Ref, index: Any, shared: Ref, place: Any, *, offset: int, where: Any = None
    ) -> None:
        """Starts copying four words to shared memory. `offset` moves both ends."""

        def emit(memory: Any, target: Any, at: Any, to: Any, wanted: Any) -> None:
            ends = [address(target, to, offset), address(memory, at, offset)]
            with _only_if(wanted, where):
                ptx("cp.async.cg.shared.global [$0], [$1], 16;", ends, volatile=True)

        inline(emit, [index, place, _flag(where)], reads=[source], writes=[shared])

    def commit_copies(self) -> None:
        """Makes a group of the copies that were started since the last call."""
        inline(lambda: ptx("cp.async.commit_group;", [], volatile=True))

    def wait_for_copies(self, pending: int) -> None:
        """Until at most so many groups are in flight. Other threads' copies also need a `sync`."""
        inline(lambda: ptx(f"cp.async.wait_group {pending};", [], volatile=True))

    def load_matrices(
        self, shared: Ref, index: Word, offset: int, transposed: bool = False
    ) -> list[Word]:
        """Lanes 8i to 8i + 7 point to the rows of matrix i; lane 4r + q gets pair q of row r."""
        shape = "m8n8.x4.trans" if transposed else "m8n8.x4"
        text = f"ldmatrix.sync.aligned.{shape}.shared.b16 {{$0,$1,$2,$3}}, [$4];"

        def emit(memory: Any, at: Any) -> list[Any]:
            return ptx(text, [address(memory, at, offset)], 4, volatile=True)

        return inline(emit, [index], 4, reads=[shared])

    def atomic_add(self, shared: Ref, index: Any, amount: Any) -> Word:
        """Returns what the word held before."""

        def emit(memory: Any, at: Any, value: Any) -> list[Any]:
            text = "atom.shared.add.u32 $0, [$1], $2;"
            return ptx(text, [address(memory, at), value], 1, volatile=True)

        return inline(emit, [index, amount], 1, writes=[shared])[0]

    def arrives_last(self, counters: Ref, index: Any, blocks: Any) -> jax.Array:
        """Whether this block is the last of `blocks` to get here. That one sees all their stores.

        The counter must be zero, and the last block leaves it so.
        """

        def emit(memory: Any, at: Any, last: Any) -> list[Any]:
            return ptx(_ARRIVE, [address(memory, at), last], 1, volatile=True)

        return inline(emit, [index, blocks - 1], 1, reads=[counters], scalar=True)[0] != 0

    def exchange(self, value: jax.Array, distance: int) -> jax.Array:
        """The value of the lane whose number differs by `distance`, as an exclusive or."""
        text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, 0xffffffff;"
        (word,) = _instruction(text, as_word(value), volatile=True)
        return lax.bitcast_convert_type(word, value.dtype)

    def over_lanes(self, value: Any, combine: Callable, lanes: int) -> jax.Array:
        """Reduces over each run of so many lanes, leaving the result in all of them."""
        for bit in range(lanes.bit_length() - 1):
            value = combine(value, self.exchange(value, 1 << bit))
        return value

    def warp_max(self, word: Word) -> Word:
        return _instruction("redux.sync.max.s32 $0, $1, 0xffffffff;", word, volatile=True)[0]

    def permute(self, low: Any, high: Any, selector: Any) -> Word:
        """Byte i is the one of the eight that nibble i of the selector names, from 0 to 7."""
        return _instruction("prmt.b32 $0, $1, $2, $3;", low, high, selector)[0]

    def mask_or(self, word: Word, mask: int, rest: Any) -> Word:
        """word & mask | rest, which ptxas would make two instructions of."""
        return _instruction("lop3.b32 $0, $1, $2, $3, 0xEA;", word, mask, rest)[0]

    def pair_fma(self, a: Any, b: Any, c: Any) -> Word:
        return _instruction("fma.rn.f16x2 $0, $1, $2, $3;", a, b, c)[0]

    def scale_pair(self, pair: Word, half: int, scales: Word, offsets: Word | None = None) -> Word:
        """Both values times one half of `scales`, plus the same half of `offsets`.

        Written like this, the choice of a half costs no instruction and no register.
        """
        words = [scales] if offsets is None else [scales, offsets]
        spread = (
            f"mov.b32 {{h0, h1}}, ${2 + i}; mov.b32 both{i}, {{h{half}, h{half}}};"
            for i in range(len(words))
        )
        last = (
            "mul.rn.f16x2 $0, $1, both0;"
            if offsets is None
            else "fma.rn.f16x2 $0, $1, both0, both1;"
        )
        text = f"{{ .reg .b16 h<2>; .reg .b32 both<2>; {' '.join(spread)} {last} }}"
        return _instruction(text, pair, *words)[0]

    def pair(self, low: jax.Array, high: jax.Array) -> Word:
        """Rounds two float32 values. One past float16's range becomes infinite."""
        return _instruction("cvt.rn.f16x2.f32 $0, $2, $1;", as_word(low), as_word(high))[0]

    def unpair(self, pair: Word) -> list[jax.Array]:
        text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
        return list(map(as_float, _instruction(text, pair, results=2)))

    def mma(
        self, sums: Sequence[jax.Array], a: Sequence[Word], b: Sequence[Word]
    ) -> list[jax.Array]:
        """In each warp, float32 [16, 8] plus [16, 16] times [16, 8], in PTX's fragments."""
        words = _instruction(_MMA, *a, *b, *map(as_word, sums), results=4, volatile=True)
        return list(map(as_float, words))

    def mma_int8(
        self,
        sums: Sequence[jax.Array],
        a: Sequence[Word],
        b: Sequence[Word],
        rows: Sequence[Word],
        columns: Sequence[Word],
    ) -> list[jax.Array]:
        """As `mma`, with 16 or 32 int8 values in the sum, and the bits of float32 factors.

        A thread's results lie in two rows and two columns. Each is scaled by the first two of
        `rows` and of `columns`. If there are two more of each, their products are added too.
        """
        text = _int8_text(len(b), offsets=len(rows) > 2)
        words = [*map(as_word, sums), *a, *b, *rows, *columns]
        return list(map(as_float, _instruction(text, *words, results=4, volatile=True)))


def _instruction(text: str, *words: Any, results: int = 1, volatile: bool = False) -> list[Word]:
    """One that all lanes of a warp must run together is `volatile`."""
    return inline(lambda *values: ptx(text, values, results, volatile=volatile), words, results)


def _int8_text(b_words: int, offsets: bool) -> str:
    """Converting an integer to a float is slow, so the sum starts at the bits of 1.5 * 2^23.

    It then is a float already, too large by that constant. The first `fma` takes the constant out
    again exactly, since a row's scale has few enough bits.
    """
    factors = 4 if offsets else 2
    numbers = iter(range(4, 99))
    sums, a, b, rows, columns = (
        [f"${next(numbers)}" for _ in range(count)]
        for count in (4, 2 * b_words, b_words, factors, factors)
    )
    lines = [
        ".reg .b32 start, c<4>, excess<2>; mov.b32 start, 0x4B400000;",
        f"mma.sync.aligned.m16n8k{16 * b_words}.row.col.s32.s8.s8.s32 {{c0,c1,c2,c3}}, "
        f"{{{','.join(a)}}}, {{{','.join(b)}}}, {{start,start,start,start}};",
        *(f"mul.rn.f32 excess{row}, {rows[row]}, 0fCB400000;" for row in range(2)),
    ]
    for i in range(4):
        row, column = divmod(i, 2)
        lines.append(f"fma.rn.f32 c{i}, c{i}, {rows[row]}, excess{row};")
        lines.append(f"fma.rn.f32 ${i}, c{i}, {columns[column]}, {sums[i]};")
        if offsets:
            lines.append(f"fma.rn.f32 ${i}, {rows[2 + row]}, {columns[2 + column]}, ${i};")
    return "{ " + " ".join(lines) + " }"
