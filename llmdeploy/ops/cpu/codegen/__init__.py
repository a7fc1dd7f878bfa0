"""Writes LLVM IR with Python's operators.

A `Value` stands for a scalar or a vector in the generated code, and each operation on it emits an
instruction into its `Function`. An address is a plain 64-bit integer, counted in bytes.

    fn = Function(module, "double", arity=2)
    array, nbytes = fn.args
    with fn.loop(nbytes, step=8 * F32_BYTES) as offset:
        fn.store(array + offset, fn.load(array + offset, vector(F32, 8)) * 2.0)
    fn.finish()
"""

from llmdeploy.ops.cpu.codegen.function import Function, Variable, Vectors
from llmdeploy.ops.cpu.codegen.values import (
    F16,
    F16_BYTES,
    F32,
    F32_BYTES,
    I8,
    I16,
    I32,
    I32_BYTES,
    I64,
    I64_BYTES,
    VOID,
    Operand,
    Value,
    vector,
)

__all__ = [
    "F16",
    "F16_BYTES",
    "F32",
    "F32_BYTES",
    "I8",
    "I16",
    "I32",
    "I32_BYTES",
    "I64",
    "I64_BYTES",
    "VOID",
    "Function",
    "Operand",
    "Value",
    "Variable",
    "Vectors",
    "vector",
]
