"""Generated code as an XLA FFI handler. Offsets follow jaxlib's xla/ffi/api/c_api.h."""

from __future__ import annotations

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp
from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.code import I32, Function, Operand, Value
from llmdeploy.ops.cpu.pool import Pool

_API_VERSION = (0, 3)  # the oldest jaxlib that we support; later ones only append fields
_EXTENSION, _ARGS, _RESULTS = 8, 40, 80  # within XLA_FFI_CallFrame
_LIST_STRUCT_BYTES, _LIST_SIZE, _LIST_ITEMS = 40, 16, 32  # XLA_FFI_Args and XLA_FFI_Rets
_BUFFER_DATA, _METADATA, _VERSION_NUMBERS = 24, 24, 24


class Buffers:
    """A call's arrays by name, as a table of addresses that every task can read."""

    def __init__(self, table: Value, names: tuple[str, ...]) -> None:
        self.table, self._names = table, names

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Value:
        return self.table.f.load(self.table + 8 * self._names.index(name))


Task = Callable[[Function, Buffers, Value], Value | None]  # it may return what it streamed from


@dataclass(frozen=True)
class Handler(jit.Unit):
    threads: int
    inputs: tuple[str, ...]

    @property
    @abstractmethod
    def outputs(self) -> tuple[str, ...]: ...

    @abstractmethod
    def run(self, f: Function, buffers: Buffers) -> None: ...

    def requires(self) -> Iterable[jit.Unit]:
        return (Pool(self.isa),)

    def parallel(self, buffers: Buffers, task: Task, count: Operand, shared: Value | None) -> None:
        """Emits task(f, buffers, i) for i below `count`; on one thread if `shared` is false."""
        f, name = buffers.table.f, f"{self.symbol}{task.__name__}"
        body = Function(f.module, name, 2)
        hint = task(body, Buffers(body.args[0], self.inputs + self.outputs), body.args[1])
        body.finish(0 if hint is None else hint)
        threads = f.integer(self.threads)
        threads = threads if shared is None else shared.choose(threads, 1)
        Pool(self.isa).run(f, name, buffers.table, count, threads)

    def emit(self, module: ir.Module) -> None:
        f = Function(module, self.symbol, 1)
        (frame,) = f.args
        extension = f.load(frame + _EXTENSION)
        with f.when(extension.differs(0)):  # XLA asks which API we speak
            numbers = f.load(extension + _METADATA) + _VERSION_NUMBERS
            for i, number in enumerate(_API_VERSION):
                f.store(numbers + 4 * i, f.constant(I32, number))
            f.finish()
        table = f.stack(8 * len(self.inputs + self.outputs))
        for at, names, first in (
            (_ARGS, self.inputs, 0),
            (_RESULTS, self.outputs, len(self.inputs)),
        ):
            sizes = f.load(frame + at), f.load(frame + at + _LIST_SIZE)
            with f.when(sizes[0].differs(_LIST_STRUCT_BYTES) | sizes[1].differs(len(names))):
                f.call("abort")  # the frame is not laid out as we think: compute nothing from it
            items = f.load(frame + at + _LIST_ITEMS)
            for i in range(len(names)):
                f.store(table + 8 * (first + i), f.load(f.load(items + 8 * i) + _BUFFER_DATA))
        self.run(f, Buffers(table, self.inputs + self.outputs))
        f.finish()

    def __call__(
        self, arrays: Mapping[str, jax.Array], **outputs: jax.ShapeDtypeStruct | str
    ) -> dict[str, jax.Array]:
        """Calls the handler in a traced step. An output given as an input's name overwrites it."""
        register(self)
        shapes, aliases = [], {}
        for i, name in enumerate(self.outputs):
            output = outputs[name]
            if isinstance(output, str):
                aliases[self.inputs.index(output)] = i
                output = jax.ShapeDtypeStruct(arrays[output].shape, arrays[output].dtype)
            shapes.append(output)
        call = jax.ffi.ffi_call(self.symbol, shapes, input_output_aliases=aliases)
        return dict(zip(self.outputs, call(*(arrays[name] for name in self.inputs)), strict=True))


def scratch(nbytes: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((nbytes,), jnp.uint8)


@cache
def register(handler: Handler) -> None:
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(jit.address(handler)))
    jax.ffi.register_ffi_target(handler.symbol, capsule, platform="cpu")
    Pool(handler.isa).start(handler.threads)
