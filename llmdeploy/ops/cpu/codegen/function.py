"""A function of generated code: its memory, its calls and its control flow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

from llmdeploy.ops.cpu.codegen.values import (
    F32_BYTES,
    I8,
    I32,
    I32_BYTES,
    I64,
    VOID,
    Operand,
    Value,
    is_float,
    is_vector,
)
from llmdeploy.ops.cpu.sizes import LINE_BYTES

# The arguments of llvm.prefetch.
_INTO_L1 = 3
_INTO_L2 = 2
_DATA_CACHE = 1


class Variable:
    """A value that loops and branches can change. LLVM keeps it in a register if it can."""

    def __init__(self, initial: Value) -> None:
        self._fn = initial.fn
        self._slot = initial.fn.alloca(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._fn, self._fn.builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._fn.builder.store(value.ir, self._slot)

    def add(self, value: Operand) -> None:
        self.set(self.get() + value)


class Vectors:
    """An array of vectors in memory, `stride` bytes apart, which a generated loop can index."""

    def __init__(self, start: Value, ir_type: ir.Type, stride: int) -> None:
        self._start = start
        self._type = ir_type
        self._stride = stride

    @classmethod
    def on_stack(cls, values: Sequence[Value]) -> Vectors:
        """Stores vectors of 32-bit lanes in a new array on the stack."""
        stride = F32_BYTES * values[0].type.count
        array = cls(values[0].fn.stack(len(values) * stride), values[0].type, stride)
        for i, value in enumerate(values):
            array[i] = value
        return array

    def __getitem__(self, index: Operand) -> Value:
        return self._start.fn.load(self._start + index * self._stride, self._type)

    def __setitem__(self, index: Operand, value: Value) -> None:
        self._start.fn.store(self._start + index * self._stride, value)


class Function:
    """A function that is being emitted. It takes `arity` 64-bit integers, and returns one."""

    def __init__(self, module: ir.Module, name: str, arity: int) -> None:
        self.module = module
        self._function = ir.Function(module, ir.FunctionType(I64, [I64] * arity), name)
        entry = self._function.append_basic_block()
        body = self._function.append_basic_block()
        # LLVM turns stack slots into registers only if they are allocated in the entry block.
        self._prologue = ir.IRBuilder(entry)
        self._prologue.position_before(self._prologue.branch(body))
        self.builder = ir.IRBuilder(body)
        self.args = [Value(self, arg) for arg in self._function.args]

    def finish(self, result: Operand = 0) -> None:
        """Emits a return. Every function ends with one, and a `when` block may."""
        self.builder.ret(self.integer(result).ir)

    def constant(self, ir_type: ir.Type, value: Any) -> Value:
        """A constant from a list with a number for each lane, or from one number for all."""
        if not isinstance(value, list):
            if is_float(ir_type):
                value = float(value)
            if is_vector(ir_type):
                value = [value] * ir_type.count
        return Value(self, ir_type(value))

    def integer(self, value: Operand) -> Value:
        """Makes a Python integer an int64 constant, and leaves a `Value` as it is."""
        return value if isinstance(value, Value) else self.constant(I64, value)

    def variable(self, ir_type: ir.Type, initial: float = 0) -> Variable:
        return Variable(self.constant(ir_type, initial))

    def alloca(self, ir_type: ir.Type) -> Any:
        return self._prologue.alloca(ir_type)

    def stack(self, nbytes: int) -> Value:
        """The address of new memory on the stack, aligned to a cache line. Loops reuse it."""
        slot = self.alloca(ir.ArrayType(I8, nbytes))
        slot.align = LINE_BYTES
        return Value(self, self.builder.ptrtoint(slot, I64))

    def address_of(self, name: str) -> Value:
        """The address of a function or a global variable of this module."""
        return Value(self, self.builder.ptrtoint(self.module.globals[name], I64))

    def constant_table(self, name: str, words: list[int]) -> Value:
        """The address of a constant int32 array, which is defined at its first use."""
        if name not in self.module.globals:
            array_type = ir.ArrayType(I32, len(words))
            table = ir.GlobalVariable(self.module, array_type, name)
            table.initializer = array_type(words)
            table.global_constant = True
            table.linkage = "internal"
        return self.address_of(name)

    def pointer(self, address: Value, ir_type: ir.Type = I8) -> Any:
        return self.builder.inttoptr(address.ir, ir_type.as_pointer())

    def load(self, address: Value, ir_type: ir.Type = I64) -> Value:
        return Value(self, self.builder.load(self.pointer(address, ir_type), align=1))

    def load_int32(self, array: Value, index: Operand) -> Value:
        """Loads an element of an int32 array, as an int64."""
        return self.load(array + I32_BYTES * index, I32).to(I64)

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.ir, self.pointer(address, value.type), align=1)

    def prefetch(self, address: Value, *, write: bool = False, into_l1: bool = True) -> None:
        """Asks for a cache line, into L1 or only into L2. Any address is safe."""
        locality = _INTO_L1 if into_l1 else _INTO_L2
        hints = [self.constant(I32, hint) for hint in (int(write), locality, _DATA_CACHE)]
        self.call("llvm.prefetch.p0", Value(self, self.pointer(address)), *hints, returns=VOID)

    def call(self, name: str, *args: Operand, returns: ir.Type = I64) -> Value:
        """Calls a generated function, an LLVM intrinsic or a function of the C library."""
        values = [self.integer(arg).ir for arg in args]
        signature = ir.FunctionType(returns, [value.type for value in values])
        callee = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.builder.call(callee, values))

    def call_indirect(self, address: Value, *args: Value) -> Value:
        callee = self.pointer(address, ir.FunctionType(I64, [I64] * len(args)))
        return Value(self, self.builder.call(callee, [arg.ir for arg in args]))

    def when(self, condition: Value) -> AbstractContextManager[None]:
        """Emits the `with` block as the body of an `if`."""
        return self.builder.if_then(condition.ir)

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Emits the `with` block as the body of a `while`. `condition` emits its test."""
        test, body, after = (self._function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, stop: Operand, *, start: Operand = 0, step: int = 1) -> Iterator[Value]:
        """Emits the `with` block as a loop over range(start, stop, step), and yields its index."""
        counter = Variable(self.integer(start))
        with self.loop_while(lambda: counter.get() < stop):
            yield counter.get()
            counter.add(step)
