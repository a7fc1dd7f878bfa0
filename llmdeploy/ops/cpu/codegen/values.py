"""The types and values of generated code, and the arithmetic on them."""

from collections.abc import Callable, Sequence
from functools import reduce

from llvmlite import ir

lazy from llmdeploy.ops.cpu.codegen.function import Function

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F16 = ir.HalfType()
F32 = ir.FloatType()
VOID = ir.VoidType()

F16_BYTES = 2
F32_BYTES = 4
I32_BYTES = 4
I64_BYTES = 8  # and so of an address

# A Python number is known while generating, and becomes a constant.
type Operand = Value | int | float

_LOG2_E = 1.4426950408889634
# The coefficients of 2^x between -0.5 and 0.5, from the highest power down.
_EXP2_SERIES = (1.535336e-4, 1.339887e-3, 9.618437e-3, 5.550332e-2, 0.2402265, 0.6931472, 1.0)
_EXP_IS_ZERO_BELOW = -60.0
_F32_EXPONENT_BIAS = 127
_F32_MANTISSA_BITS = 23


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes)


def is_vector(ir_type: ir.Type) -> bool:
    return isinstance(ir_type, ir.VectorType)


def is_float(ir_type: ir.Type) -> bool:
    return not isinstance(_element_type(ir_type), ir.IntType)


def _element_type(ir_type: ir.Type) -> ir.Type:
    return ir_type.element if is_vector(ir_type) else ir_type


def _element_bits(ir_type: ir.Type) -> int:
    element = _element_type(ir_type)
    if isinstance(element, ir.IntType):
        return element.width
    return 16 if element == F16 else 32


def _intrinsic_suffix(ir_type: ir.Type) -> str:
    """How the name of an LLVM intrinsic spells a type, such as v8f32."""
    lanes = f"v{ir_type.count}" if is_vector(ir_type) else ""
    letter = "f" if is_float(ir_type) else "i"
    return f"{lanes}{letter}{_element_bits(ir_type)}"


def _binary(
    for_integers: str = "", for_floats: str = "", *, reflected: bool = False
) -> Callable[..., Value]:
    """Makes an operator of `Value` from the names of llvmlite's instructions."""

    def emit(self: Value, other: Operand) -> Value:
        left, right = self._broadcast_with(other)
        if reflected:
            left, right = right, left
        builder = self.fn.builder
        if is_float(left.type):  # "contract" lets LLVM fuse a product and a sum into an FMA
            return self._wrap(getattr(builder, for_floats)(left.ir, right.ir, flags=["contract"]))
        return self._wrap(getattr(builder, for_integers)(left.ir, right.ir))

    return emit


def _comparison(symbol: str) -> Callable[..., Value]:
    def emit(self: Value, other: Operand) -> Value:
        left, right = self._broadcast_with(other)
        builder = self.fn.builder
        compare = builder.fcmp_ordered if is_float(left.type) else builder.icmp_signed
        return self._wrap(compare(symbol, left.ir, right.ir))

    return emit


class Value:
    """A scalar or a vector in generated code. A scalar is broadcast where it meets a vector.

    Integers are signed, except that `>>` shifts in zeros. `//` and `%` round towards zero, as in
    C. Every comparison with a NaN is false.
    """

    def __init__(self, fn: Function, value: ir.Value) -> None:
        self.fn = fn
        self.ir = value
        self.type = value.type

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__ = _binary("sub", "fsub")
    __rsub__ = _binary("sub", "fsub", reflected=True)
    __truediv__ = _binary(for_floats="fdiv")
    __rtruediv__ = _binary(for_floats="fdiv", reflected=True)
    __floordiv__ = _binary("sdiv")
    __mod__ = _binary("srem")
    __and__ = _binary("and_")
    __or__ = _binary("or_")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("lshr")
    shift_right_signed = _binary("ashr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    not_equals = _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known while generating")

    def to(self, element: ir.Type, *, unsigned: bool = False) -> Value:
        """Converts each lane to another type. Floats become integers by rounding to the nearest."""
        builder = self.fn.builder
        target = self._with_element(element)
        if target == self.type:
            return self
        source = self.ir
        is_wider = _element_bits(target) > _element_bits(self.type)
        if is_float(self.type) and is_float(target):
            convert = builder.fpext if is_wider else builder.fptrunc
        elif is_float(self.type):
            convert = builder.fptosi
            source = self.apply("rint").ir
        elif is_float(target):
            convert = builder.sitofp
        elif is_wider:
            convert = builder.zext if unsigned else builder.sext
        else:
            convert = builder.trunc
        return self._wrap(convert(source, target))

    def view(self, element: ir.Type) -> Value:
        """Reinterprets the same bits as lanes of another type."""
        target = element
        if is_vector(self.type):
            total_bits = self.type.count * _element_bits(self.type)
            target = vector(element, total_bits // _element_bits(element))
        return self._wrap(self.fn.builder.bitcast(self.ir, target))

    def splat(self, lanes: int) -> Value:
        """A vector with this scalar in every lane."""
        single = self.fn.builder.insert_element(vector(self.type, 1)(None), self.ir, I32(0))
        return self._wrap(single).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """A vector of the given lanes. Those of `other` are numbered after this vector's."""
        second = self if other is None else other
        mask = vector(I32, len(lanes))(list(lanes))
        return self._wrap(self.fn.builder.shuffle_vector(self.ir, second.ir, mask))

    def lane(self, index: int) -> Value:
        return self._wrap(self.fn.builder.extract_element(self.ir, I32(index)))

    def apply(self, intrinsic: str) -> Value:
        """Calls an LLVM intrinsic of one argument, such as "sqrt", on each lane."""
        name = f"llvm.{intrinsic}.{_intrinsic_suffix(self.type)}"
        return self.fn.call(name, self, returns=self.type)

    def select(self, if_true: Value, if_false: Operand) -> Value:
        """Selects by this condition in each lane, without a branch."""
        if_true, if_false = if_true._broadcast_with(if_false)
        return self._wrap(self.fn.builder.select(self.ir, if_true.ir, if_false.ir))

    def at_least(self, floor: Operand) -> Value:
        """The maximum of the two. A NaN in `self` stays, and one in `floor` is dropped."""
        value, floor = self._broadcast_with(floor)
        return (floor > value).select(floor, value)

    def at_most(self, ceiling: Operand) -> Value:
        """The minimum of the two. A NaN in `self` stays, and one in `ceiling` is dropped."""
        value, ceiling = self._broadcast_with(ceiling)
        return (ceiling < value).select(ceiling, value)

    def reduce_lanes(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combines the lanes into a scalar, by halving the vector again and again."""
        value = self
        lanes = self.type.count
        power_of_two = lanes & -lanes  # the largest that divides the lanes
        if power_of_two != lanes:
            starts = range(0, lanes, power_of_two)
            value = reduce(combine, (self.shuffle(range(i, i + power_of_two)) for i in starts))
        while value.type.count > 1:
            half = value.type.count // 2
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value.lane(0)

    def sum(self) -> Value:
        return self.reduce_lanes(Value.__add__)

    def exp(self) -> Value:
        """e^x within 2e-7, relative. It is 0 far below zero, so that nothing turns subnormal."""
        max_exponent = float(_F32_EXPONENT_BIAS - 1)
        power = (self * _LOG2_E).at_least(-max_exponent).at_most(max_exponent)
        whole = power.apply("rint")
        fraction = power - whole
        series = self.fn.constant(self.type, _EXP2_SERIES[0])
        for coefficient in _EXP2_SERIES[1:]:
            series = series * fraction + coefficient
        exponent = self._wrap(self.fn.builder.fptosi(whole.ir, self._with_element(I32)))
        result = series * ((exponent + _F32_EXPONENT_BIAS) << _F32_MANTISSA_BITS).view(F32)
        return (self < _EXP_IS_ZERO_BELOW).select(self.fn.constant(self.type, 0.0), result)

    def _wrap(self, value: ir.Value) -> Value:
        return Value(self.fn, value)

    def _broadcast_with(self, other: Operand) -> tuple[Value, Value]:
        """Both operands as values with the same number of lanes."""
        if not isinstance(other, Value):
            other = self.fn.constant(self.type, other)
        if is_vector(self.type) and not is_vector(other.type):
            return self, other.splat(self.type.count)
        if is_vector(other.type) and not is_vector(self.type):
            return self.splat(other.type.count), other
        return self, other

    def _with_element(self, element: ir.Type) -> ir.Type:
        """The type with as many lanes as this value, of another element type."""
        return vector(element, self.type.count) if is_vector(self.type) else element
