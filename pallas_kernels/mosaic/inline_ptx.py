"""Emits one thread's code as MLIR and inline PTX, from inside a Pallas kernel.

This is the only module of the kernels that goes below JAX's public API, so look here first when a
new JAX breaks them. It uses MLIR's LLVM dialect from jaxlib, three pointer helpers from Mosaic's
`utils`, and the low-level constructor of `FragmentedArray`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu.utils import getelementptr, is_smem_ref, memref_ptr
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxlib.mlir.dialects import llvm

from pallas_kernels.gpu_sizes import THREADS

Value = Any  # an MLIR value: an int32 register, or a memref

_ONE_PER_THREAD = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
_WORD = plgpu.ShapeDtypeStruct((THREADS,), jnp.dtype(jnp.int32), layout=_ONE_PER_THREAD)
_UNIFORM_WORD = plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), layout=plgpu.Layout.WG_SPLAT(()))


def broadcast_to_threads(value: Any, dtype: Any) -> jax.Array:
    broadcast = jnp.broadcast_to(jnp.asarray(value, dtype), (THREADS,))
    return plgpu.layout_cast(broadcast, _ONE_PER_THREAD)


def is_per_thread(value: Any, dtype: Any) -> bool:
    return getattr(value, "shape", None) == (THREADS,) and value.dtype == dtype


def inline(
    emit: Callable[..., Sequence[Value] | None],
    words: Sequence[Any] = (),
    *,
    results: int = 0,
    reads: Sequence[Any] = (),
    writes: Sequence[Any] = (),
    uniform: bool = False,
) -> list[jax.Array]:
    """Inserts the code that emit(*reads, *writes, *words) builds, and returns its results.

    `emit` gets a memref for each ref, and one thread's int32 register for each word. With
    `uniform`, the results are scalars that all threads agree on, so the kernel can branch on them.
    """
    ref_types = [plgpu.RefType(write=False) for _ in reads] + [
        plgpu.RefType(write=True) for _ in writes
    ]
    traced_words = [word for word in words if not isinstance(word, int)]

    @plgpu.inline_mgpu(
        arg_types=(*ref_types, *[_ONE_PER_THREAD] * len(traced_words)),
        return_type=[_UNIFORM_WORD if uniform else _WORD] * results,
    )
    def code(_: Any, *args: Any) -> Any:
        memrefs = args[: len(ref_types)]
        registers = map(_to_register, args[len(ref_types) :])
        values = [_constant(word) if isinstance(word, int) else next(registers) for word in words]
        outputs = emit(*memrefs, *values) or []
        if uniform:
            return [mgpu.FragmentedArray.splat(value, (), is_signed=True) for value in outputs]
        return [_from_register(value) for value in outputs]

    operands = [
        word if is_per_thread(word, jnp.int32) else broadcast_to_threads(word, jnp.int32)
        for word in traced_words
    ]
    return code(*reads, *writes, *operands)


def ptx(
    text: str, inputs: Sequence[Value] = (), *, results: int = 0, volatile: bool = False
) -> list[Value]:
    """CUDA's `asm`, for use inside `emit`. Operands are $0, $1 and so on, the results first."""
    result_type: Any
    if results == 0:
        result_type = ir.Type.parse("!llvm.void")
    elif results == 1:
        result_type = _integer()
    else:
        result_type = llvm.StructType.get_literal([_integer()] * results)
    constraints = ["=r"] * results + ["l" if x.type == _integer(64) else "r" for x in inputs]
    output: Any = llvm.inline_asm(
        result_type, list(inputs), text, ",".join(constraints), has_side_effects=volatile
    )
    if results == 1:
        return [output]
    return [llvm.extractvalue(_integer(), output, [i]) for i in range(results)]


def address(memref: Value, index: Value, offset: int = 0) -> Value:
    """The address of word index + offset, as an operand for `ptx`."""
    address_type = _integer(32 if is_smem_ref(memref) else 64)
    return llvm.ptrtoint(address_type, _pointer(memref, index, offset, bits=32))


def if_nonzero(flag: Value) -> AbstractContextManager[Any]:
    """The code that is emitted inside this context runs only in threads whose flag is set."""
    return mgpu.when(arith.cmpi(arith.CmpIPredicate.ne, flag, _constant(0)))


def load_vector(
    memref: Value, index: Value, *, count: int, offset: int, bits: int, invariant: bool
) -> list[Value]:
    """One aligned load of `count` elements, each zero-extended to a word."""
    vector_type = ir.VectorType.get((count,), _integer(bits))
    source = _pointer(memref, index, offset, bits)
    loaded = llvm.load(vector_type, source, alignment=count * bits // 8, invariant=invariant)
    elements = [vector.extract(loaded, [], [i]) for i in range(count)]
    if bits == 32:
        return elements
    return [arith.extui(_integer(), element) for element in elements]


def pack_vector(words: Sequence[Value], bits: int) -> Value:
    """A vector of the low `bits` of each word, for `store_vector`."""
    if bits != 32:
        words = [arith.trunci(_integer(bits), word) for word in words]
    return vector.from_elements(ir.VectorType.get((len(words),), _integer(bits)), list(words))


def store_vector(memref: Value, index: Value, packed: Value, *, count: int, bits: int) -> None:
    llvm.store(packed, _pointer(memref, index, 0, bits), alignment=count * bits // 8)


def wgmma_operand(pairs: Sequence[jax.Array]) -> jax.Array:
    """Views each warp's `mma` A fragments as the float16 [64, columns] operand of a `wgmma`."""
    shape = (64, 4 * len(pairs))
    result_type = plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.float16), layout=plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=(_ONE_PER_THREAD,) * len(pairs), return_type=result_type)
    def gather(_: Any, *arrays: Any) -> Any:
        half2 = ir.VectorType.get((2,), ir.F16Type.get())
        registers = [vector.bitcast(half2, array.registers.item()) for array in arrays]
        layout = mgpu.WGMMA_LAYOUT
        return _fragmented_array(registers, layout.registers_shape(shape), layout, is_signed=None)

    return gather(*pairs)


def accumulator_words(accumulator: jax.Array) -> list[jax.Array]:
    """The bits of each register of a float32 `wgmma` accumulator."""
    result_types = [_WORD] * (accumulator.size // THREADS)

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result_types)
    def scatter(_: Any, array: Any) -> Any:
        return [
            _from_register(arith.bitcast(_integer(), vector.extract(two_floats, [], [i])))
            for two_floats in array.registers.flat
            for i in range(2)
        ]

    return scatter(accumulator)


def _integer(bits: int = 32) -> Any:
    return ir.IntegerType.get_signless(bits)


def _constant(value: int) -> Value:
    return mgpu.c(value, _integer())


def _pointer(memref: Value, index: Value, offset: int, bits: int) -> Value:
    """Points to element index + offset, where elements have `bits` and the index is unsigned."""
    base = memref_ptr(memref)
    if not is_smem_ref(memref):
        base = llvm.addrspacecast(ir.Type.parse("!llvm.ptr<1>"), base)  # global memory
    indexed = getelementptr(base, [arith.extui(_integer(64), index)], _integer(bits))
    return getelementptr(indexed, [offset], _integer(bits))


def _to_register(array: Any) -> Value:
    return vector.extract(array.registers.item(), [], [0])


def _from_register(value: Value) -> Any:
    register = vector.broadcast(ir.VectorType.get((1,), _integer()), value)
    return _fragmented_array([register], (1,), _ONE_PER_THREAD.to_mgpu(), is_signed=True)


def _fragmented_array(
    registers: list[Value], shape: tuple[int, ...], layout: Any, *, is_signed: bool | None
) -> Any:
    array = np.fromiter(registers, object, len(registers)).reshape(shape)
    return mgpu.FragmentedArray(_registers=array, _layout=layout, _is_signed=is_signed)
