"""Random weight types that no GGUF file has, and a dequantizer that works one bit at a time."""

import ml_dtypes
import numpy as np

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.formats import Field, Format, Grid, Number
from pallas_kernels.planes import UNUSED

_DTYPES = {
    "float16": np.float16,
    "float32": np.float32,
    "bfloat16": ml_dtypes.bfloat16,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}
_CHANCE_OF_RARE = 0.2


class _BlockBuilder:
    """Makes random parts of a block, one after another."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.used_bits = 0

    def pick(self, common, rare=()):
        choices = rare if rare and self.rng.random() < _CHANCE_OF_RARE else common
        return choices[self.rng.integers(len(choices))]

    def addresses(self, count, bits):
        """The block's next bits, shuffled."""
        self.used_bits += count * bits
        return self.used_bits - 1 - self.rng.permutation(count * bits).reshape(count, bits)

    def number(self, encoding):
        number = Number(self.used_bits // 8, encoding, factor=self.pick([1.0], rare=[-1.0, 0.5]))
        self.used_bits += 8 * number.nbytes
        return number

    def field(self, count, bits, from_zero):
        """The values usually start at 0 if `from_zero`, and are otherwise centred on it."""
        if from_zero:
            return Field(self.addresses(count, bits), zero=self.pick([0], rare=[1, -1]))
        middle = 1 << (bits - 1)
        signed = self.pick([False], rare=[True])
        zero = middle if signed else self.pick([middle], rare=[0, 1, middle - 1])
        addresses = self.addresses(count, bits)
        return Field(addresses, zero, step=self.pick([1, 1, 1], rare=[1, 1, 2]), signed=signed)


def invented_format(seed):
    """Mostly returns what a new type might look like, and now and then what no backend takes."""
    builder = _BlockBuilder(seed)
    pick = builder.pick
    block = pick([32, 64, 128, 256], rare=[16, 96, 512])
    encoding = pick(["float16"], rare=[*_DTYPES, "one"])
    parts = {"scale": builder.number(encoding)}
    has_minimum = pick([False, True])
    if has_minimum:
        parts["minimum"] = builder.number(pick([encoding], rare=["float16"]))

    code_bits = pick([1, 2, 3, 4, 5, 6, 7, 8], rare=[4, 9])
    level_kind = pick(["linear", "linear", "linear", "table"], rare=["grid"])
    if level_kind == "grid":
        source, entry_size, index_bits = pick([("IQ2_XS", 8, 9), ("IQ3_XXS", 4, 8)])
        parts["grid"] = Grid(source, builder.addresses(block // entry_size, index_bits))
        parts["codes"] = Field(builder.addresses(block, 1))
    elif level_kind == "table":
        code_bits = pick([1, 2, 3, 4], rare=[5])
        low, high = pick([(-9, 9), (-128, 128), (0, 256)], rare=[(-300, 300)])
        levels = [low, high - 1, *builder.rng.integers(low, high, (1 << code_bits) - 2)]
        parts["table"] = tuple(builder.rng.permutation(levels).tolist())
        parts["codes"] = Field(builder.addresses(block, code_bits))
    else:
        parts["codes"] = builder.field(block, code_bits, from_zero=has_minimum)

    groups = pick([0, 0, 4, 8, 16], rare=[2, 32])
    if groups and block // groups >= pick([16], rare=[4]):
        scale_bits = pick([2, 3, 4, 5, 6, 7, 8])
        parts["group_scales"] = builder.field(groups, scale_bits, from_zero=has_minimum)
        if has_minimum and pick([True, True, False]):
            minimum_bits = pick([scale_bits], rare=[scale_bits, 4])
            parts["group_minimums"] = builder.field(groups, minimum_bits, from_zero=True)
    return Format(f"X{seed}", block, ceil_div(builder.used_bits, 8), **parts)


def random_bytes(fmt, count, rng):
    """Blocks of random bits, with finite scales and minimums of about 1/64."""
    blocks = rng.integers(0, 256, (count, fmt.nbytes), np.uint8)
    for number in fmt.numbers:
        if number.nbytes:
            values = (rng.uniform(0.5, 2, (count, 1)) / 64).astype(_DTYPES[number.encoding])
            blocks[:, number.offset : number.offset + number.nbytes] = values.view(np.uint8)
    return blocks


def dequantize_bit_by_bit(fmt, blocks):
    """Turns uint8 [count, block bytes] into float64 [count, block]. It ignores a derived word."""
    bits = np.unpackbits(blocks, axis=1, bitorder="little").astype(np.int64)

    def read_unsigned(addresses):
        value_bits = np.where(addresses == UNUSED, 0, bits[:, addresses])
        return (value_bits << np.arange(addresses.shape[1])).sum(2)

    def read_stored(field):
        sign_bit = 1 << (field.bits - 1) if field.signed else 0
        return read_unsigned(field.addresses) ^ sign_bit

    def read_for_each_weight(field):
        if field is None:
            return 1
        return (read_stored(field) * field.step - field.zero).repeat(fmt.block // field.count, 1)

    def read_number(number):
        if not number.nbytes:
            return number.factor
        raw = blocks[:, number.offset : number.offset + number.nbytes].copy()
        return raw.view(_DTYPES[number.encoding]).astype(np.float64) * number.factor

    if fmt.grid:
        magnitudes = fmt.grid.entries[read_unsigned(fmt.grid.indices)].reshape(len(blocks), -1)
        levels = magnitudes * (1 - 2 * read_stored(fmt.codes))
    elif fmt.table:
        levels = np.array(fmt.table)[read_stored(fmt.codes)]
    else:
        levels = read_for_each_weight(fmt.codes)
    weights = read_number(fmt.scale) * read_for_each_weight(fmt.group_scales) * levels
    if fmt.minimum:
        weights = weights + read_number(fmt.minimum) * read_for_each_weight(fmt.group_minimums)
    return weights
