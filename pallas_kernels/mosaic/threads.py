"""Pallas one register at a time: an array of 128 holds one value for each thread of a block.

Arithmetic on such arrays is ordinary jnp. `Threads` adds the few instructions that Pallas lacks,
as inline Mosaic code, and `emulation.Emulated` has a stand-in for each, for the interpreter.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

THREADS, WARPS = 128, 4
Word = jax.Array  # int32 [THREADS]
Ref = Any
_EACH = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
_WORD = plgpu.ShapeDtypeStruct((THREADS,), jnp.int32, layout=_EACH)
_MMA = (
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
    "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"
)


def as_float(word: Word) -> jax.Array:
    return lax.bitcast_convert_type(word, jnp.float32)


def as_word(value: jax.Array) -> Word:
    return lax.bitcast_convert_type(value, jnp.int32)


@dataclass(frozen=True)
class Threads:
    """A *pair* is a word that holds two float16 values."""

    def kernel(self, body: Callable[..., None], name: str, **options: Any) -> Callable[..., Any]:
        parameters = plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        )
        return plgpu.kernel(body, compiler_params=parameters, kernel_name=name, **options)

    def each(self, value: Any, dtype: Any = jnp.int32) -> jax.Array:
        """A scalar or an array, as one value for each thread."""
        return plgpu.layout_cast(jnp.broadcast_to(jnp.asarray(value, dtype), (THREADS,)), _EACH)

    def index(self) -> Word:
        return self._inline(lambda: [utils.thread_idx()], [], 1)[0]

    def sync(self) -> None:
        self._inline(lambda: utils.warpgroup_barrier() or [], [], 0)

    def load(
        self, ref: Ref, index: Any, count: int = 1, *, offset: int = 0, bits: int = 32
    ) -> list[Word]:
        """`count` aligned words from word index + offset, or with `bits` 16 one half-word.

        The index is unsigned. Global memory must not have been written earlier in the kernel.
        """

        def emit(memory: Any, at: Any) -> list[Any]:
            kind = ir.VectorType.get((count,), ir.IntegerType.get_signless(bits))
            address, constant = _address(memory, at, offset, bits), not utils.is_smem_ref(memory)
            loaded = llvm.load(kind, address, alignment=count * bits // 8, invariant=constant)
            words = [vector.extract(loaded, [], [i]) for i in range(count)]
            return words if bits == 32 else [arith.extui(_int(), word) for word in words]

        return self._inline(emit, [index], count, ref)

    def store(
        self, ref: Ref, index: Any, words: Sequence[Word], *, where: Any = None, bits: int = 32
    ) -> None:
        def emit(memory: Any, at: Any, wanted: Any, *values: Any) -> list[Any]:
            narrow = [v if bits == 32 else arith.trunci(_int(bits), v) for v in values]
            packed = vector.from_elements(ir.VectorType.get((len(words),), _int(bits)), narrow)
            guard = arith.cmpi(arith.CmpIPredicate.ne, wanted, utils.c(0, _int()))
            with nullcontext() if where is None else utils.when(guard):
                llvm.store(packed, _address(memory, at, 0, bits), alignment=len(words) * bits // 8)
            return []

        wanted = 1 if where is None else jnp.where(where, 1, 0)
        self._inline(emit, [index, wanted, *words], 0, ref, writes=True)

    def load_matrices(self, shared: Ref, index: Word, offset: int) -> list[Word]:
        """Lanes 8i to 8i + 7 point to the rows of matrix i; lane 4r + q gets word q of row r."""

        def emit(memory: Any, at: Any) -> list[Any]:
            address = llvm.ptrtoint(_int(), _address(memory, at, offset, 32))
            text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0,$1,$2,$3}, [$4];"
            return _assembly(text, [address], 4, volatile=True)

        return self._inline(emit, [index], 4, shared)

    def exchange(self, value: jax.Array, distance: int) -> jax.Array:
        """The value of the lane whose number differs by `distance`, as an exclusive or."""
        text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, 0xffffffff;"
        (word,) = self._inline(lambda x: _assembly(text, [x], 1, True), [as_word(value)], 1)
        return lax.bitcast_convert_type(word, value.dtype)

    def over_lanes(self, value: Any, combine: Callable, lanes: int) -> jax.Array:
        """Reduces over each run of so many lanes, leaving the result in all of them."""
        for bit in range(lanes.bit_length() - 1):
            value = combine(value, self.exchange(value, 1 << bit))
        return value

    def permute(self, low: Any, high: Any, selector: Any) -> Word:
        """Byte i is the one of the eight that nibble i of the selector names, from 0 to 7."""
        return self._ptx("prmt.b32 $0, $1, $2, $3;", low, high, selector)[0]

    def mask_or(self, word: Word, mask: int, rest: Any) -> Word:
        """word & mask | rest, which ptxas would make two instructions of."""
        return self._ptx("lop3.b32 $0, $1, $2, $3, 0xEA;", word, mask, rest)[0]

    def pair_fma(self, a: Any, b: Any, c: Any) -> Word:
        return self._ptx("fma.rn.f16x2 $0, $1, $2, $3;", a, b, c)[0]

    def pair(self, low: jax.Array, high: jax.Array) -> Word:
        """Rounds two float32 values to the nearest finite float16 ones."""
        return self._ptx("cvt.rn.satfinite.f16x2.f32 $0, $2, $1;", as_word(low), as_word(high))[0]

    def mma(
        self, sums: Sequence[jax.Array], a: Sequence[Word], b: Sequence[Word]
    ) -> list[jax.Array]:
        """In each warp, float32 [16, 8] plus [16, 16] times [16, 8], in PTX's fragments."""
        words = [*a, *b, *map(as_word, sums)]
        return [as_float(w) for w in self._inline(lambda *x: _assembly(_MMA, x, 4, True), words, 4)]

    def to_matrix(self, pairs: Sequence[Word]) -> jax.Array:
        """The float16 [64, n] of each warp's `mma` operands, four pairs for each 16 columns."""
        shape, layout = (64, 4 * len(pairs)), mgpu.WGMMA_LAYOUT
        result = plgpu.ShapeDtypeStruct(shape, jnp.float16, layout=plgpu.Layout.WGMMA)

        @plgpu.inline_mgpu(arg_types=(_EACH,) * len(pairs), return_type=result)
        def gather(_: Any, *arrays: Any) -> Any:
            halves = ir.VectorType.get((2,), ir.F16Type.get())
            registers = _objects([vector.bitcast(halves, x.registers.item()) for x in arrays])
            shaped = registers.reshape(layout.registers_shape(shape))
            return mgpu.FragmentedArray(_registers=shaped, _layout=layout, _is_signed=None)

        return gather(*map(self.each, pairs))

    def from_matrix(self, sums: jax.Array) -> list[jax.Array]:
        """The registers of a float32 [64, n]: those of an `mma` result for each 8 columns."""

        @plgpu.inline_mgpu(
            arg_types=(plgpu.Layout.WGMMA,), return_type=[_WORD] * (sums.size // THREADS)
        )
        def scatter(_: Any, array: Any) -> Any:
            values = (vector.extract(r, [], [i]) for r in array.registers.flat for i in range(2))
            return [_one_each(arith.bitcast(_int(), value)) for value in values]

        return list(map(as_float, scatter(sums)))

    def wgmma(self, sums: Ref, a: jax.Array, b_transposed: Ref) -> None:
        plgpu.wgmma(sums, a, b_transposed.transpose((1, 0)))

    def _ptx(self, text: str, *words: Any) -> list[Word]:
        return self._inline(lambda *values: _assembly(text, values, 1), words, 1)

    def _inline(
        self,
        emit: Callable,
        words: Sequence[Any],
        results: int,
        ref: Ref = None,
        writes: bool = False,
    ) -> list[Word]:
        """Calls emit([memory,] *int32 scalars) to write the code of one thread."""
        refs = [] if ref is None else [ref]
        known = {field.name for field in fields(plgpu.RefType)}  # JAX 0.12 asks what is written
        access: dict[str, Any] = {"write": writes} if "write" in known else {}
        varying = [word for word in words if not isinstance(word, int)]
        kinds = (*[plgpu.RefType(**access)] * len(refs), *[_EACH] * len(varying))

        @plgpu.inline_mgpu(arg_types=kinds, return_type=[_WORD] * results)
        def inline(_: Any, *args: Any) -> Any:
            given = (vector.extract(x.registers.item(), [], [0]) for x in args[len(refs) :])
            values = [utils.c(w, _int()) if isinstance(w, int) else next(given) for w in words]
            return list(map(_one_each, emit(*args[: len(refs)], *values)))

        return inline(*refs, *map(self.each, varying))


def _int(bits: int = 32) -> Any:
    return ir.IntegerType.get_signless(bits)


def _objects(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def _one_each(value: Any) -> Any:
    registers = _objects([vector.broadcast(ir.VectorType.get((1,), _int()), value)])
    return mgpu.FragmentedArray(_registers=registers, _layout=_EACH.to_mgpu(), _is_signed=True)


def _address(memory: Any, index: Any, offset: int, bits: int) -> Any:
    base = utils.memref_ptr(memory)
    if not utils.is_smem_ref(memory):
        base = llvm.addrspacecast(ir.Type.parse("!llvm.ptr<1>"), base)
    moved = utils.getelementptr(base, [arith.extui(_int(64), index)], _int(bits))
    return utils.getelementptr(moved, [offset], _int(bits))


def _assembly(text: str, inputs: Sequence[Any], results: int, volatile: bool = False) -> list[Any]:
    """An instruction that all lanes must run together is `volatile`, so that none is moved."""
    kind = _int() if results == 1 else llvm.StructType.get_literal([_int()] * results)
    constraints = ",".join(["=r"] * results + ["r"] * len(inputs))
    out: Any = llvm.inline_asm(kind, list(inputs), text, constraints, has_side_effects=volatile)
    return [out] if results == 1 else [llvm.extractvalue(_int(), out, [i]) for i in range(results)]
