"""Generates the code that chooses a block's scales, and rounds its weights to levels.

A weight is approximated as `scale * level + minimum`, where the level is a small integer.

- A type with one scale for a block, such as Q4_0 or Q8_0, takes the scale from the extreme weights.
- A K-quant has a scale for each group of a block. It tries a range of scales for each group, and
  refits each by weighted least squares. Then it quantizes the groups' scales and minimums in turn,
  as integer multiples of the block's.

Every `Value` here is a vector with one block in each lane.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llmdeploy.ops.cpu.codegen import F16, F32, Function, Operand, Value, Variable, Vectors, vector
from pallas_kernels.formats import Field, Format

LANES = 16
VECTOR_BYTES = 4 * LANES
# The candidate scales stretch or shrink the range of levels by up to one level, in these steps.
_NUM_CANDIDATE_SCALES = 21
_STRETCH_STEP = 0.1
_NUM_NEIGHBOURS = 3  # A group's multiplier is the nearest integer, or one more, or one less.
_SMALLEST_DIVISOR = 1e-36


class ScaleAndMinimum(NamedTuple):
    scale: Value
    minimum: Value


@dataclass(frozen=True)
class QuantizedBlock:
    """All that a block stores, as floats that are not packed yet."""

    scale: Value
    minimum: Value
    levels: Vectors
    # A K-quant has two arrays here: each group's multiple of `scale`, and that of `minimum`.
    group_multipliers: tuple[Vectors, ...] = ()


def vectors_at(address: Value) -> Vectors:
    """Returns the array of float32 vectors that starts at an address."""
    return Vectors(address, vector(F32, LANES), VECTOR_BYTES)


class ScaleSearch:
    """Its methods append code to `function`, which works on the block in `weights`."""

    def __init__(self, function: Function, fmt: Format, weights: Vectors) -> None:
        assert fmt.codes
        self._function = function
        self._format = fmt
        self._codes = fmt.codes
        self._weights = weights
        self._num_groups = fmt.block // fmt.group
        self._zero = function.constant(vector(F32, LANES), 0)
        self._importances = self._allocate(fmt.block)
        self._levels = self._allocate(fmt.block)

    def quantize_block(self) -> QuantizedBlock:
        if self._format.group_scales:
            return self._quantize_groups()
        fit = self._min_max_fit(group=0, stretch=0.0)  # The whole block is one group.
        self._store_levels(group=0, fit=fit)
        return QuantizedBlock(fit.scale, fit.minimum, self._levels)

    def _quantize_groups(self) -> QuantizedBlock:
        # Each list here has an item for the scales and then one for the minimums.
        ideal_values = [self._allocate(self._num_groups) for _ in range(2)]
        extremes = [Variable(self._zero) for _ in range(2)]
        with self._function.loop(self._num_groups) as group:
            fit = self._search_group(group)
            for values, extreme, value in zip(ideal_values, extremes, fit, strict=True):
                values[group] = value
                is_larger = value.apply("fabs") > extreme.get().apply("fabs")
                extreme.set(is_larger.select(value, extreme.get()))

        # The group with the extreme value gets the multiplier of the largest magnitude.
        block_values = [self._zero, self._zero]
        for index, field in enumerate(self._format.group_fields):
            extreme_multiplier = _lowest_level(field) or _highest_level(field)
            block_value = extremes[index].get() / float(extreme_multiplier)
            block_values[index] = block_value.to(F16).to(F32)  # The file stores it as float16.
        block = ScaleAndMinimum(*block_values)

        scale_multipliers = self._allocate(self._num_groups)
        minimum_multipliers = self._allocate(self._num_groups)
        with self._function.loop(self._num_groups) as group:
            multipliers = self._search_multipliers(group, ideal_values, block)
            scale_multipliers[group] = multipliers.scale
            minimum_multipliers[group] = multipliers.minimum
            self._store_levels(group, _multiply(multipliers, block))
        return QuantizedBlock(
            scale=block.scale,
            minimum=block.minimum,
            levels=self._levels,
            group_multipliers=(scale_multipliers, minimum_multipliers),
        )

    def _search_group(self, group: Value) -> ScaleAndMinimum:
        """Returns the best scale and minimum for a group, as if any float could be stored."""
        self._store_importances(group)
        first_fit = self._min_max_fit(group, stretch=0.0)
        best = _BestCandidate(self._weighted_error(group, first_fit), first_fit)
        with self._function.loop(_NUM_CANDIDATE_SCALES) as candidate:
            stretch = (candidate - _NUM_CANDIDATE_SCALES // 2).to(F32) * _STRETCH_STEP
            fit = self._least_squares_fit(group, self._min_max_fit(group, stretch))
            best.update(self._weighted_error(group, fit), fit)
        return best.get()

    def _search_multipliers(
        self, group: Value, ideal_values: list[Vectors], block: ScaleAndMinimum
    ) -> ScaleAndMinimum:
        """Returns the integers by which a group multiplies the block's scale and minimum.

        Rounding each on its own is not always best, so all pairs of their neighbours are tried.
        """
        fields = self._format.group_fields
        infinity = self._function.constant(self._zero.type, np.inf)
        best = _BestCandidate(infinity, ScaleAndMinimum(self._zero, self._zero))
        with self._function.loop(_NUM_NEIGHBOURS ** len(fields)) as candidate:
            integers = [self._zero, self._zero]
            for index, field in enumerate(fields):
                # The candidate's digit 0, 1 or 2 in base 3 gives an offset of 0, +1 or -1.
                shifted = candidate // _NUM_NEIGHBOURS**index
                offset = ((shifted + 1) % _NUM_NEIGHBOURS - 1).to(F32)
                ratio = ideal_values[index][group] * _reciprocal_or_zero(block[index])
                integers[index] = _nearest_level(ratio + offset, field)
            multipliers = ScaleAndMinimum(*integers)
            best.update(self._weighted_error(group, _multiply(multipliers, block)), multipliers)
        return best.get()

    def _min_max_fit(self, group: Operand, stretch: Operand) -> ScaleAndMinimum:
        """Returns the fit whose levels, with `stretch` more of them, just span the group."""
        first_index = group * self._format.group
        lowest = Variable(self._weights[first_index])
        highest = Variable(self._weights[first_index])
        with self._loop_over(group) as i:
            lowest.set(lowest.get().at_most(self._weights[i]))
            highest.set(highest.get().at_least(self._weights[i]))
        highest_level = float(_highest_level(self._codes))
        if self._format.minimum:
            minimum = lowest.get()
            if self._format.group_minimums:
                minimum = minimum.at_most(0.0)  # A K-quant cannot store a positive one.
            return ScaleAndMinimum((highest.get() - minimum) / (stretch + highest_level), minimum)
        if self._codes.signed:
            max_magnitude = highest.get().at_least(0.0 - lowest.get())
            return ScaleAndMinimum(max_magnitude / highest_level, self._zero)
        # Levels such as -8 to 7 reach further below zero than above. So the weight of the largest
        # magnitude gets the lowest level, and the scale's sign makes that work for either sign.
        extreme = (highest.get() + lowest.get() > 0.0).select(highest.get(), lowest.get())
        return ScaleAndMinimum(extreme / (-float(self._codes.zero) - stretch), self._zero)

    def _least_squares_fit(self, group: Value, fit: ScaleAndMinimum) -> ScaleAndMinimum:
        """Keeps the levels that `fit` gives, and returns the best scale and minimum for them.

        The minimum is never positive. Below, w is an importance, x a weight and q its level.
        """
        to_level = self._level_function(fit)
        sums = [Variable(self._zero) for _ in range(5)]
        with self._loop_over(group) as i:
            w = self._importances[i]
            x = self._weights[i]
            q = to_level(self._weights[i])
            for total, term in zip(sums, (w, w * q, w * x, w * q * q, w * q * x), strict=True):
                total.add(term)
        sum_w, sum_q, sum_x, sum_qq, sum_qx = (total.get() for total in sums)
        minimum = self._zero
        if self._format.minimum:
            numerator = sum_qq * sum_x - sum_q * sum_qx
            determinant = sum_w * sum_qq - sum_q * sum_q
            minimum = (numerator * _reciprocal_or_zero(determinant)).at_most(0.0)
        return ScaleAndMinimum((sum_qx - minimum * sum_q) * _reciprocal_or_zero(sum_qq), minimum)

    def _store_importances(self, group: Value) -> None:
        """Sets how much each weight's error counts. Errors in large weights count more."""
        sum_of_squares = Variable(self._zero)
        with self._loop_over(group) as i:
            sum_of_squares.add(self._weights[i] * self._weights[i])
        rms = (sum_of_squares.get() / float(self._format.group)).apply("sqrt")
        with self._loop_over(group) as i:
            magnitude = self._weights[i].apply("fabs")
            if self._format.minimum:
                self._importances[i] = rms + magnitude
            else:
                self._importances[i] = magnitude * magnitude

    def _weighted_error(self, group: Value, fit: ScaleAndMinimum) -> Value:
        to_level = self._level_function(fit)
        total = Variable(self._zero)
        with self._loop_over(group) as i:
            error = fit.scale * to_level(self._weights[i]) + fit.minimum - self._weights[i]
            total.add(self._importances[i] * error * error)
        return total.get()

    def _store_levels(self, group: Operand, fit: ScaleAndMinimum) -> None:
        to_level = self._level_function(fit)
        with self._loop_over(group) as i:
            self._levels[i] = to_level(self._weights[i])

    def _level_function(self, fit: ScaleAndMinimum) -> Callable[[Value], Value]:
        """Returns a function from a weight to its level. Its one division comes before any loop."""
        inverse_scale = _reciprocal_or_zero(fit.scale)
        return lambda weight: _nearest_level((weight - fit.minimum) * inverse_scale, self._codes)

    @contextmanager
    def _loop_over(self, group: Operand) -> Iterator[Value]:
        """Generates a loop over the indices of a group's weights."""
        group_size = self._format.group
        with self._function.loop((group + 1) * group_size, start=group * group_size) as index:
            yield index

    def _allocate(self, num_vectors: int) -> Vectors:
        return vectors_at(self._function.stack(num_vectors * VECTOR_BYTES))


class _BestCandidate:
    """Keeps, for each lane, the candidate with the least error so far."""

    def __init__(self, error: Value, candidate: ScaleAndMinimum) -> None:
        self._error = Variable(error)
        self._scale = Variable(candidate.scale)
        self._minimum = Variable(candidate.minimum)

    def update(self, error: Value, candidate: ScaleAndMinimum) -> None:
        is_better = error < self._error.get()
        self._error.set(is_better.select(error, self._error.get()))
        self._scale.set(is_better.select(candidate.scale, self._scale.get()))
        self._minimum.set(is_better.select(candidate.minimum, self._minimum.get()))

    def get(self) -> ScaleAndMinimum:
        return ScaleAndMinimum(self._scale.get(), self._minimum.get())


def _multiply(multipliers: ScaleAndMinimum, block: ScaleAndMinimum) -> ScaleAndMinimum:
    return ScaleAndMinimum(multipliers.scale * block.scale, multipliers.minimum * block.minimum)


def _lowest_level(field: Field) -> int:
    return -field.zero


def _highest_level(field: Field) -> int:
    return (1 << field.bits) - 1 - field.zero


def _nearest_level(value: Value, field: Field) -> Value:
    rounded = value.apply("rint")
    return rounded.at_least(float(_lowest_level(field))).at_most(float(_highest_level(field)))


def _reciprocal_or_zero(value: Value) -> Value:
    return (value.apply("fabs") > _SMALLEST_DIVISOR).select(1.0 / value, 0.0)
