"""Makes generated code a handler of XLA's foreign function interface (FFI), for a step to call.

The handler is generated too, so no C compiler is needed. It reads XLA's structs at the byte offsets
below, which follow jaxlib's xla/ffi/api/c_api.h.
"""

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp
from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.codegen import I32, I32_BYTES, I64_BYTES, Function, Operand, Value
from llmdeploy.ops.cpu.thread_pool import ThreadPool

_API_VERSION = (0, 3)  # that of the oldest jaxlib that we support; later ones only append fields
# In XLA_FFI_CallFrame.
_FRAME_EXTENSION = 8
_FRAME_ARGS = 40
_FRAME_RESULTS = 80
# In XLA_FFI_Args and XLA_FFI_Rets, which start with their own size.
_LIST_STRUCT_BYTES = 40
_LIST_LENGTH = 16
_LIST_ITEMS = 32
_BUFFER_DATA = 24  # in XLA_FFI_Buffer
_EXTENSION_METADATA = 24  # in XLA_FFI_Metadata_Extension
_METADATA_VERSION = 24  # in XLA_FFI_Metadata: the major version, then the minor one


class Buffers:
    """The addresses of a call's arrays, by name. They lie in a table that every task can read."""

    def __init__(self, table: Value, names: tuple[str, ...]) -> None:
        self.table = table
        self._names = names

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Value:
        return self.table.fn.load(self.table + I64_BYTES * self._names.index(name))


# Emits one task of a parallel loop, given the task's index. It may return the address of the
# weights that it read, from which the thread pool learns what to prefetch.
EmitTask = Callable[[Function, Buffers, Value], Value | None]


@dataclass(frozen=True)
class Handler(jit.Unit):
    """A kernel that XLA can call. A subclass names its outputs and emits its body."""

    threads: int
    inputs: tuple[str, ...]  # the names of the arrays that this call passes, in order

    @property
    @abstractmethod
    def outputs(self) -> tuple[str, ...]:
        """The names of the arrays that it writes, scratch included."""

    @abstractmethod
    def emit_body(self, fn: Function, buffers: Buffers) -> None:
        """Emits what the calling thread does, which is mostly calls of `parallel_for`."""

    def requires(self) -> Iterable[jit.Unit]:
        return (ThreadPool(self.isa),)

    def parallel_for(
        self,
        buffers: Buffers,
        emit_task: EmitTask,
        num_tasks: Operand,
        use_threads: Value | None = None,
    ) -> None:
        """Emits a loop whose tasks run on the thread pool. It ends with a barrier.

        If `use_threads` is given and false at run time, the calling thread does all the tasks.
        """
        fn = buffers.table.fn
        task_symbol = f"{self.symbol}{emit_task.__name__}"
        task_fn = Function(fn.module, task_symbol, arity=2)
        table, task = task_fn.args
        weights_address = emit_task(task_fn, Buffers(table, self.inputs + self.outputs), task)
        task_fn.finish(0 if weights_address is None else weights_address)
        threads = fn.integer(self.threads)
        if use_threads is not None:
            threads = use_threads.select(threads, 1)
        ThreadPool(self.isa).emit_job(
            fn, task_symbol, context=buffers.table, num_tasks=num_tasks, num_threads=threads
        )

    def emit(self, module: ir.Module) -> None:
        fn = Function(module, self.symbol, arity=1)
        (frame,) = fn.args
        extension = fn.load(frame + _FRAME_EXTENSION)
        with fn.when(extension.not_equals(0)):  # XLA only asks for the handler's API version
            version = fn.load(extension + _EXTENSION_METADATA) + _METADATA_VERSION
            for i, number in enumerate(_API_VERSION):
                fn.store(version + I32_BYTES * i, fn.constant(I32, number))
            fn.finish()
        names = self.inputs + self.outputs
        table = fn.stack(I64_BYTES * len(names))
        _copy_addresses(frame, _FRAME_ARGS, table, range(len(self.inputs)))
        _copy_addresses(frame, _FRAME_RESULTS, table, range(len(self.inputs), len(names)))
        self.emit_body(fn, Buffers(table, names))
        fn.finish()

    def __call__(
        self, arrays: Mapping[str, jax.Array], **outputs: jax.ShapeDtypeStruct | str
    ) -> dict[str, jax.Array]:
        """Calls the handler in a traced step.

        Each output is given as its shape, or as the name of an input that it updates in place.
        """
        register(self)
        shapes = []
        aliases = {}
        for i, name in enumerate(self.outputs):
            output = outputs[name]
            if isinstance(output, str):
                aliases[self.inputs.index(output)] = i
                output = jax.ShapeDtypeStruct(arrays[output].shape, arrays[output].dtype)
            shapes.append(output)
        call = jax.ffi.ffi_call(self.symbol, shapes, input_output_aliases=aliases)
        results = call(*(arrays[name] for name in self.inputs))
        return dict(zip(self.outputs, results, strict=True))


def _copy_addresses(frame: Value, list_offset: int, table: Value, entries: range) -> None:
    """Copies the addresses of a call's arguments, or of its results, into entries of `table`."""
    fn = frame.fn
    struct_bytes = fn.load(frame + list_offset)
    length = fn.load(frame + list_offset + _LIST_LENGTH)
    with fn.when(struct_bytes.not_equals(_LIST_STRUCT_BYTES) | length.not_equals(len(entries))):
        fn.call("abort")  # the frame is not laid out as we think, so nothing in it can be trusted
    items = fn.load(frame + list_offset + _LIST_ITEMS)
    for i, entry in enumerate(entries):
        target = table + I64_BYTES * entry
        buffer = fn.load(items + I64_BYTES * i)
        fn.store(target, fn.load(buffer + _BUFFER_DATA))


def scratch(nbytes: int) -> jax.ShapeDtypeStruct:
    """The shape of an output that a handler uses only as working memory."""
    return jax.ShapeDtypeStruct((nbytes,), jnp.uint8)


@cache
def register(handler: Handler) -> None:
    """Compiles a handler, makes it known to XLA, and starts the threads that it needs."""
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(jit.address(handler)))
    jax.ffi.register_ffi_target(handler.symbol, capsule, platform="cpu")
    ThreadPool(handler.isa).start_workers(handler.threads)
