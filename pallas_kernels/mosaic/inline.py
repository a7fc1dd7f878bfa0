"""Writes one thread's code as MLIR and PTX, inside a Pallas kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.gpu_sizes import THREADS

EACH = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
WORD = plgpu.ShapeDtypeStruct((THREADS,), jnp.int32, layout=EACH)
_SCALAR = plgpu.ShapeDtypeStruct((), jnp.int32, layout=plgpu.Layout.WG_SPLAT(()))


def each(value: Any, dtype: Any = jnp.int32) -> jax.Array:
    if getattr(value, "shape", None) == (THREADS,) and value.dtype == dtype:
        return value
    return plgpu.layout_cast(jnp.broadcast_to(jnp.asarray(value, dtype), (THREADS,)), EACH)


def inline(
    emit: Callable,
    words: Sequence[Any] = (),
    results: int = 0,
    *,
    reads: Sequence[Any] = (),
    writes: Sequence[Any] = (),
    scalar: bool = False,
) -> list[jax.Array]:
    """Calls emit(*reads, *writes, *words) with memrefs and int32 values; it returns int32 values.

    With `scalar`, the results are the same in all threads, so the kernel can branch on them.
    """
    asks = "write" in {field.name for field in fields(plgpu.RefType)}  # JAX 0.12 does
    accesses = [False] * len(reads) + [True] * len(writes)
    options: list[dict[str, Any]] = [{"write": write} if asks else {} for write in accesses]
    varying = [word for word in words if not isinstance(word, int)]
    kinds = (*(plgpu.RefType(**own) for own in options), *[EACH] * len(varying))

    @plgpu.inline_mgpu(arg_types=kinds, return_type=[_SCALAR if scalar else WORD] * results)
    def code(_: Any, *args: Any) -> Any:
        refs, arrays = args[: len(accesses)], args[len(accesses) :]
        given = map(own_value, arrays)
        values = [utils.c(w, integer()) if isinstance(w, int) else next(given) for w in words]
        outputs = emit(*refs, *values) or []
        if scalar:
            return [mgpu.FragmentedArray.splat(value, (), is_signed=True) for value in outputs]
        return list(map(one_each, outputs))

    return code(*reads, *writes, *map(each, varying))


def ptx(text: str, inputs: Sequence[Any], results: int = 0, *, volatile: bool = False) -> list[Any]:
    """Operands are $0, $1 and so on: the results first. A `volatile` one is never moved."""
    kind: Any = ir.Type.parse("!llvm.void")
    if results:
        kind = integer() if results == 1 else llvm.StructType.get_literal([integer()] * results)
    constraints = ["=r"] * results + ["l" if x.type == integer(64) else "r" for x in inputs]
    out: Any = llvm.inline_asm(
        kind, list(inputs), text, ",".join(constraints), has_side_effects=volatile
    )
    if results == 1:
        return [out]
    return [llvm.extractvalue(integer(), out, [i]) for i in range(results)]


def integer(bits: int = 32) -> Any:
    return ir.IntegerType.get_signless(bits)


def pointer(memory: Any, index: Any, offset: int = 0, bits: int = 32) -> Any:
    """To element index + offset, of so many bits. The index is unsigned."""
    base = utils.memref_ptr(memory)
    if not utils.is_smem_ref(memory):
        base = llvm.addrspacecast(ir.Type.parse("!llvm.ptr<1>"), base)
    moved = utils.getelementptr(base, [arith.extui(integer(64), index)], integer(bits))
    return utils.getelementptr(moved, [offset], integer(bits))


def address(memory: Any, index: Any, offset: int = 0) -> Any:
    """Of a word, as an operand of `ptx`."""
    kind = integer(32 if utils.is_smem_ref(memory) else 64)
    return llvm.ptrtoint(kind, pointer(memory, index, offset))


def own_value(array: Any) -> Any:
    return vector.extract(array.registers.item(), [], [0])


def one_each(value: Any) -> Any:
    register = vector.broadcast(ir.VectorType.get((1,), integer()), value)
    return mgpu.FragmentedArray(
        _registers=objects([register]), _layout=EACH.to_mgpu(), _is_signed=True
    )


def objects(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))
