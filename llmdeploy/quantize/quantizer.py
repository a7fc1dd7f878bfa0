"""Rounds weights to any format of plain codes, in vector code generated from its description.

A vector holds the same weight of many blocks, so the search needs no work across lanes. Types with
group scales try a range of step sizes for each group, and refit each by weighted least squares.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.code import (
    F16,
    F32,
    I16,
    I32,
    Function,
    Operand,
    Value,
    Variable,
    Vectors,
    vector,
)
from llmdeploy.ops.cpu.isa import INSTRUCTION_SETS
from llmdeploy.spec.machine import instruction_sets
from pallas_kernels.format_limits import require_support
from pallas_kernels.formats import Field, Format

_LANES = 16
_ROW = 4 * _LANES  # bytes of a vector
_TRIES, _TRY_STEP = 21, 0.1  # the codes' range is stretched by up to one code either way


def quantize(values: np.ndarray, fmt: Format) -> np.ndarray:
    """Finite float32 [rows, columns] to GGUF bytes [rows, row bytes]."""
    require_support(fmt, "quantizer")
    blocks = values.reshape(-1, fmt.block)
    padded = (
        np.pad(blocks, ((0, -len(blocks) % _LANES), (0, 0))) if len(blocks) % _LANES else blocks
    )
    source = np.ascontiguousarray(padded.reshape(-1, _LANES, fmt.block).swapaxes(1, 2), np.float32)
    words = np.empty((len(source), -(-fmt.nbytes // 4), _LANES), np.uint32)
    _compiled(fmt)(source.ctypes.data, words.ctypes.data, len(source))
    packed = np.ascontiguousarray(words.swapaxes(1, 2)).view(np.uint8).reshape(len(padded), -1)
    return packed[: len(blocks), : fmt.nbytes].reshape(len(values), -1)


@cache
def _compiled(fmt: Format) -> Callable[[int, int, int], int]:
    unit = Quantizer(INSTRUCTION_SETS[instruction_sets()[0]], fmt)
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(jit.address(unit))


def _rows(start: Value) -> Vectors:
    return Vectors(start, vector(F32, _LANES), _ROW)


@dataclass(frozen=True)
class Quantizer(jit.Unit):
    """symbol(source, target, count) turns [count, block, lane] floats into [count, word, lane]."""

    format: Format

    def emit(self, module: ir.Module) -> None:
        f, fmt = Function(module, self.symbol, 3), self.format
        source, target, count = f.args
        with f.loop(count) as i:
            weights, words = source + i * (fmt.block * _ROW), -(-fmt.nbytes // 4)
            _Block(f, fmt, _rows(weights)).write(_rows(target + i * (words * _ROW)), words)
        f.finish()


Line = tuple[Value, Value]  # a weight is step * level + offset


class _Block:
    def __init__(self, f: Function, fmt: Format, x: Vectors) -> None:
        assert fmt.codes
        self._f, self._format, self._x, self._codes = f, fmt, x, fmt.codes
        self._groups, self._zero = fmt.block // fmt.group, f.constant(vector(F32, _LANES), 0)
        self._importance = self._array(fmt.block)

    def _array(self, count: int) -> Vectors:
        return _rows(self._f.stack(count * _ROW))

    @contextmanager
    def _members(self, group: Operand) -> Iterator[Value]:
        size = self._format.group
        with self._f.loop((group + 1) * size, start=group * size) as i:
            yield i

    def write(self, out: Vectors, words: int) -> None:
        fmt, f, levels = self._format, self._f, self._array(self._format.block)
        fields: list[tuple[Field, Vectors]] = [(self._codes, levels)]
        if fmt.group_scales:
            numbers, multiples = self._fit_groups(levels)
            fields += zip(fmt.group_fields, multiples, strict=False)
        else:
            line = self._spanning(0, 0.0)
            self._round(levels, 0, line)
            numbers = list(line)
        parts: dict[int, list[Value]] = defaultdict(list)
        for number, value in zip(fmt.numbers, numbers, strict=False):
            bits = (value * number.factor).to(F16).view(I16).to(I32, unsigned=True)
            parts[number.offset // 4].append(bits << 8 * (number.offset % 4))
        for field, values in fields:
            for i, addresses in enumerate(field.addresses.tolist()):
                stored = values[i].to(I32) + (0 if field.signed else field.zero)
                for bit, address, length in _runs(addresses):
                    parts[address // 32].append((stored >> bit & (1 << length) - 1) << address % 32)
        for word in range(words):
            out[word] = sum(parts[word], f.constant(vector(I32, _LANES), 0))

    def _spanning(self, group: Operand, stretch: Operand) -> Line:
        """The line whose codes, so many more or fewer, just span a group."""
        low, high = (Variable(self._x[group * self._format.group]) for _ in range(2))
        with self._members(group) as i:
            low.set(low.get().at_most(self._x[i]))
            high.set(high.get().at_least(self._x[i]))
        if self._format.minimum:
            least = low.get().at_most(0.0) if self._format.group_minimums else low.get()
            return (high.get() - least) / (stretch + float(_limits(self._codes)[1])), least
        if self._codes.signed:
            largest = float(_limits(self._codes)[1])
            return high.get().at_least(0.0 - low.get()) / largest, self._zero
        # The weight of the largest size takes the lowest code, which as a rule has no opposite.
        extreme = (high.get() + low.get() > 0.0).choose(high.get(), low.get())
        return extreme / (-float(self._codes.zero) - stretch), self._zero

    def _levels(self, line: Line) -> Callable[[Value], Value]:
        inverse = _inverse(line[0])
        return lambda x: _nearest((x - line[1]) * inverse, self._codes)

    def _round(self, levels: Vectors, group: Operand, line: Line) -> None:
        level = self._levels(line)
        with self._members(group) as i:
            levels[i] = level(self._x[i])

    def _error(self, group: Value, line: Line) -> Value:
        level, total = self._levels(line), Variable(self._zero)
        with self._members(group) as i:
            difference = line[0] * level(self._x[i]) + line[1] - self._x[i]
            total.add(self._importance[i] * difference * difference)
        return total.get()

    def _refit(self, group: Value, line: Line) -> Line:
        """The best line through the levels that `line` gives. Offsets are never positive."""
        level, sums = self._levels(line), [Variable(self._zero) for _ in range(5)]
        with self._members(group) as i:
            w, x, q = self._importance[i], self._x[i], level(self._x[i])
            for total, term in zip(sums, (w, w * q, w * x, w * q * q, w * q * x), strict=True):
                total.add(term)
        one, q, x, qq, qx = (total.get() for total in sums)
        offset = self._zero
        if self._format.minimum:
            offset = ((qq * x - q * qx) * _inverse(one * qq - q * q)).at_most(0.0)
        return (qx - offset * q) * _inverse(qq), offset

    def _weigh(self, group: Value) -> None:
        """Errors in large weights matter more."""
        squares = Variable(self._zero)
        with self._members(group) as i:
            squares.add(self._x[i] * self._x[i])
        typical = (squares.get() / float(self._format.group)).apply("sqrt")
        with self._members(group) as i:
            size = self._x[i].apply("fabs")
            self._importance[i] = typical + size if self._format.minimum else size * size

    def _fit_groups(self, levels: Vectors) -> tuple[list[Value], list[Vectors]]:
        """The block's two numbers, and the whole multiples of them that each group takes."""
        f, fields = self._f, self._format.group_fields
        ideal = [self._array(self._groups) for _ in range(2)]
        extremes = [Variable(self._zero) for _ in range(2)]
        with f.loop(self._groups) as group:
            self._weigh(group)
            first = self._spanning(group, 0.0)
            best = _Best(self._error(group, first), first)
            with f.loop(_TRIES) as n:
                line = self._refit(
                    group, self._spanning(group, (n - _TRIES // 2).to(F32) * _TRY_STEP)
                )
                best.offer(self._error(group, line), line)
            for values, extreme, value in zip(ideal, extremes, best.get(), strict=True):
                values[group] = value
                larger = value.apply("fabs") > extreme.get().apply("fabs")
                extreme.set(larger.choose(value, extreme.get()))
        numbers = [self._zero] * 2
        for i, field in enumerate(fields):
            widest = float(-field.zero or _limits(field)[1])
            numbers[i] = (extremes[i].get() / widest).to(F16).to(F32)
        multiples = [self._array(self._groups) for _ in range(2)]
        with f.loop(self._groups) as group:
            # Rounding the two apart is not always best, so their neighbours are tried too.
            best = _Best(f.constant(self._zero.type, np.inf), (self._zero, self._zero))
            with f.loop(3 ** len(fields)) as n:
                whole = [self._zero] * 2
                for i, field in enumerate(fields):
                    nudge = ((n // 3**i + 1) % 3 - 1).to(F32)
                    whole[i] = _nearest(ideal[i][group] * _inverse(numbers[i]) + nudge, field)
                line = whole[0] * numbers[0], whole[1] * numbers[1]
                best.offer(self._error(group, line), (whole[0], whole[1]))
            multiples[0][group], multiples[1][group] = scale, minimum = best.get()
            self._round(levels, group, (scale * numbers[0], minimum * numbers[1]))
        return numbers, multiples


class _Best:
    """For each lane, the pair of values with the least error so far."""

    def __init__(self, error: Value, values: Line) -> None:
        self._kept = [Variable(value) for value in (error, *values)]

    def offer(self, error: Value, values: Line) -> None:
        better = error < self._kept[0].get()
        for kept, value in zip(self._kept, (error, *values), strict=True):
            kept.set(better.choose(value, kept.get()))

    def get(self) -> Line:
        return self._kept[1].get(), self._kept[2].get()


def _limits(field: Field) -> tuple[int, int]:
    return -field.zero, (1 << field.bits) - 1 - field.zero


def _nearest(value: Value, field: Field) -> Value:
    low, high = _limits(field)
    return value.apply("rint").at_least(float(low)).at_most(float(high))


def _inverse(value: Value) -> Value:
    return (value.apply("fabs") > 1e-36).choose(1.0 / value, 0.0)


def _runs(addresses: list[int]) -> Iterator[tuple[int, int, int]]:
    """(first bit, its address, length) of each run of bits that stays together within a word."""
    start = 0
    for end in range(1, len(addresses) + 1):
        if (
            end == len(addresses)
            or addresses[end] != addresses[end - 1] + 1
            or addresses[end] % 32 == 0
        ):
            yield start, addresses[start], end - start
            start = end
