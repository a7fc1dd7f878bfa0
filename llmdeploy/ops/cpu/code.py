"""Writes LLVM code with Python operators. Addresses are plain 64-bit integers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from typing import Any, TypeAlias

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
VOID = ir.VoidType()
LINE_BYTES = 64
Operand: TypeAlias = "Value | int | float"


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes)


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _is_float(kind: ir.Type) -> bool:
    return not isinstance(_element(kind), ir.IntType)


def _bits(kind: ir.Type) -> int:
    element = _element(kind)
    return element.width if isinstance(element, ir.IntType) else 16 if element == F16 else 32


def _suffix(kind: ir.Type) -> str:
    lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return f"{lanes}{'f' if _is_float(kind) else 'i'}{_bits(kind)}"


def _operator(integer: str, floating: str = "", swap: bool = False) -> Callable[..., Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = (value.ir for value in self.paired(other)[:: -1 if swap else 1])
        if _is_float(left.type):
            return self.wrap(getattr(self.f.builder, floating)(left, right, flags=["contract"]))
        return self.wrap(getattr(self.f.builder, integer)(left, right))

    return apply


def _comparison(sign: str) -> Callable[..., Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = self.paired(other)
        builder = self.f.builder
        compare = builder.fcmp_ordered if _is_float(left.type) else builder.icmp_signed
        return self.wrap(compare(sign, left.ir, right.ir))

    return apply


class Value:
    """A scalar or a vector. Integers are signed, except to `>>`; scalars broadcast."""

    def __init__(self, f: Function, value: ir.Value) -> None:
        self.f, self.ir, self.type = f, value, value.type

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, signed_shift = _operator("shl"), _operator("lshr"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known while generating")

    def wrap(self, value: ir.Value) -> Value:
        return Value(self.f, value)

    def paired(self, other: Operand) -> tuple[Value, Value]:
        other = other if isinstance(other, Value) else self.f.constant(self.type, other)
        if isinstance(self.type, ir.VectorType) and not isinstance(other.type, ir.VectorType):
            return self, other.splat(self.type.count)
        if isinstance(other.type, ir.VectorType) and not isinstance(self.type, ir.VectorType):
            return self.splat(other.type.count), other
        return self, other

    def _of(self, element: ir.Type) -> ir.Type:
        is_vector = isinstance(self.type, ir.VectorType)
        return vector(element, self.type.count) if is_vector else element

    def to(self, element: ir.Type, *, unsigned: bool = False) -> Value:
        """Converts each lane. Floats become integers by rounding to the nearest."""
        builder, kind, value = self.f.builder, self._of(element), self.ir
        if kind == self.type:
            return self
        wider = _bits(kind) > _bits(self.type)
        if _is_float(self.type) and _is_float(kind):
            convert = builder.fpext if wider else builder.fptrunc
        elif _is_float(self.type):
            convert, value = builder.fptosi, self.apply("rint").ir
        elif _is_float(kind):
            convert = builder.sitofp
        else:
            convert = (builder.zext if unsigned else builder.sext) if wider else builder.trunc
        return self.wrap(convert(value, kind))

    def view(self, element: ir.Type) -> Value:
        """The same bits as lanes of another type."""
        if isinstance(self.type, ir.VectorType):
            element = vector(element, self.type.count * _bits(self.type) // _bits(element))
        return self.wrap(self.f.builder.bitcast(self.ir, element))

    def splat(self, lanes: int) -> Value:
        single = self.f.builder.insert_element(vector(self.type, 1)(None), self.ir, I32(0))
        return self.wrap(single).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        second, mask = self if other is None else other, vector(I32, len(lanes))(list(lanes))
        return self.wrap(self.f.builder.shuffle_vector(self.ir, second.ir, mask))

    def lane(self, index: int) -> Value:
        return self.wrap(self.f.builder.extract_element(self.ir, I32(index)))

    def apply(self, intrinsic: str) -> Value:
        return self.f.call(f"llvm.{intrinsic}.{_suffix(self.type)}", self, returns=self.type)

    def choose(self, yes: Value, no: Operand) -> Value:
        yes, no = yes.paired(no)
        return self.wrap(self.f.builder.select(self.ir, yes.ir, no.ir))

    def at_least(self, floor: Operand) -> Value:
        """NaN in `self` stays NaN, here and in `at_most`."""
        value, floor = self.paired(floor)
        return (floor > value).choose(floor, value)

    def at_most(self, ceiling: Operand) -> Value:
        value, ceiling = self.paired(ceiling)
        return (ceiling < value).choose(ceiling, value)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduces the lanes to a scalar."""
        value, count = self, self.type.count
        if count & count - 1:  # first down to the largest power of two that divides the lanes
            size = count & -count
            value = reduce(
                combine, (self.shuffle(range(i, i + size)) for i in range(0, count, size))
            )
        while (half := value.type.count // 2) >= 1:
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value.lane(0)

    def sum(self) -> Value:
        return self.fold(Value.__add__)

    def exp(self) -> Value:
        """Good to 2e-7, relative. Exactly 0 far below zero, so that nothing turns subnormal."""
        power = (self * 1.4426950408889634).at_least(-126.0).at_most(126.0)
        whole = power.apply("rint")
        rest, series = power - whole, self.f.constant(self.type, 1.535336e-4)
        for term in (1.339887e-3, 9.618437e-3, 5.550332e-2, 0.2402265, 0.6931472, 1.0):
            series = series * rest + term
        exponent = self.wrap(self.f.builder.fptosi(whole.ir, self._of(I32)))
        scaled = series * ((exponent + 127) << 23).view(F32)
        return (self < -60.0).choose(self.f.constant(self.type, 0.0), scaled)


class Variable:
    """A mutable value, which LLVM keeps in a register if it can."""

    def __init__(self, initial: Value) -> None:
        self._f, self._slot = initial.f, initial.f.reserve(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._f, self._f.builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._f.builder.store(value.ir, self._slot)

    def add(self, value: Operand) -> None:
        self.set(self.get() + value)


class Vectors:
    """Vectors in memory, so that a loop can index them."""

    def __init__(self, start: Value, kind: ir.Type, stride: int) -> None:
        self._start, self._type, self._stride = start, kind, stride

    @classmethod
    def spilled(cls, values: Sequence[Value]) -> Vectors:
        stride = 4 * values[0].type.count
        held = cls(values[0].f.stack(len(values) * stride), values[0].type, stride)
        for i, value in enumerate(values):
            held[i] = value
        return held

    def __getitem__(self, index: Operand) -> Value:
        return self._start.f.load(self._start + index * self._stride, self._type)

    def __setitem__(self, index: Operand, value: Value) -> None:
        self._start.f.store(self._start + index * self._stride, value)


class Function:
    """A function being written. It takes and returns 64-bit integers."""

    def __init__(self, module: ir.Module, name: str, arity: int) -> None:
        self.module = module
        self._function = ir.Function(module, ir.FunctionType(I64, [I64] * arity), name)
        entry, body = (self._function.append_basic_block() for _ in range(2))
        self._prologue, self.builder = ir.IRBuilder(entry), ir.IRBuilder(body)
        self._prologue.position_before(self._prologue.branch(body))
        self.args = [Value(self, arg) for arg in self._function.args]

    def finish(self, result: Operand = 0) -> None:
        self.builder.ret(self.integer(result).ir)

    def constant(self, kind: ir.Type, value: Any) -> Value:
        if not isinstance(value, list):
            value = float(value) if _is_float(kind) else value
            value = [value] * kind.count if isinstance(kind, ir.VectorType) else value
        return Value(self, kind(value))

    def integer(self, value: Operand) -> Value:
        return value if isinstance(value, Value) else self.constant(I64, value)

    def variable(self, kind: ir.Type, value: float = 0) -> Variable:
        return Variable(self.constant(kind, value))

    def reserve(self, kind: ir.Type) -> Any:
        return self._prologue.alloca(kind)

    def stack(self, nbytes: int) -> Value:
        slot = self.reserve(ir.ArrayType(I8, nbytes))
        slot.align = LINE_BYTES
        return Value(self, self.builder.ptrtoint(slot, I64))

    def address_of(self, name: str) -> Value:
        return Value(self, self.builder.ptrtoint(self.module.globals[name], I64))

    def table(self, name: str, words: list[int]) -> Value:
        """The address of constant int32 values."""
        if name not in self.module.globals:
            kind = ir.ArrayType(I32, len(words))
            data = ir.GlobalVariable(self.module, kind, name)
            data.initializer, data.global_constant, data.linkage = kind(words), True, "internal"
        return self.address_of(name)

    def pointer(self, address: Value, kind: ir.Type = I8) -> Any:
        return self.builder.inttoptr(address.ir, kind.as_pointer())

    def load(self, address: Value, kind: ir.Type = I64) -> Value:
        return Value(self, self.builder.load(self.pointer(address, kind), align=1))

    def index(self, array: Value, i: Operand) -> Value:
        """Element i of an int32 array, widened."""
        return self.load(array + 4 * i, I32).to(I64)

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.ir, self.pointer(address, value.type), align=1)

    def prefetch(self, address: Value, *, write: bool = False, soon: bool = True) -> None:
        hints = (self.constant(I32, hint) for hint in (int(write), 3 if soon else 2, 1))
        self.call("llvm.prefetch.p0", Value(self, self.pointer(address)), *hints, returns=VOID)

    def call(self, name: str, *args: Operand, returns: ir.Type = I64) -> Value:
        values = [self.integer(arg).ir for arg in args]
        kind = ir.FunctionType(returns, [value.type for value in values])
        callee = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return Value(self, self.builder.call(callee, values))

    def call_at(self, address: Value, *args: Value) -> Value:
        callee = self.pointer(address, ir.FunctionType(I64, [I64] * len(args)))
        return Value(self, self.builder.call(callee, [arg.ir for arg in args]))

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.ir)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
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
        counter = Variable(self.integer(start))
        with self.repeat_while(lambda: counter.get() < stop):
            yield counter.get()
            counter.add(step)
