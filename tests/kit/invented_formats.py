"""Random rows for the format table, and the table's formula one bit at a time."""

import ml_dtypes
import numpy as np

from pallas_kernels.formats import Field, Format, Grid, Number
from pallas_kernels.planes import UNUSED

_DTYPES = {
    "float16": np.float16,
    "float32": np.float32,
    "bfloat16": ml_dtypes.bfloat16,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}


def invented_format(seed):
    """Mostly what a new type might look like, and now and then what no backend takes."""
    rng, used_bits = np.random.default_rng(seed), 0

    def usually(common, rare=()):
        choices = rare if rare and rng.random() < 0.2 else common
        return choices[rng.integers(len(choices))]

    def addresses(count, bits):
        nonlocal used_bits
        used_bits += count * bits
        return used_bits - 1 - rng.permutation(count * bits).reshape(count, bits)

    def number(encoding):
        nonlocal used_bits
        made = Number(used_bits // 8, encoding, usually([1.0], [-1.0, 0.5]))
        used_bits += 8 * made.nbytes
        return made

    def field(count, bits, from_zero):
        if from_zero:
            return Field(addresses(count, bits), zero=usually([0], [1, -1]))
        half, signed = 1 << bits - 1, usually([False], [True])
        zero = half if signed else usually([half], [0, 1, half - 1])
        return Field(addresses(count, bits), zero, usually([1] * 3, [1, 1, 2]), signed)

    block = usually([32, 64, 128, 256], [16, 96, 512])
    encoding = usually(["float16"], [*_DTYPES, "one"])
    parts = {"scale": number(encoding)}
    if has_minimum := usually([False, True]):
        parts["minimum"] = number(usually([encoding], ["float16"]))
    bits, levels = (
        usually([1, 2, 3, 4, 5, 6, 7, 8], [4, 9]),
        usually(["linear"] * 3 + ["table"], ["grid"]),
    )
    if levels == "grid":
        source, run, index_bits = usually([("IQ2_XS", 8, 9), ("IQ3_XXS", 4, 8)])
        parts["grid"] = Grid(source, addresses(block // run, index_bits))
        parts["codes"] = Field(addresses(block, 1))
    elif levels == "table":
        bits, (low, high) = (
            usually([1, 2, 3, 4], [5]),
            usually([(-9, 9), (-128, 128), (0, 256)], [(-300, 300)]),
        )
        parts["table"] = tuple(
            rng.permutation([low, high - 1, *rng.integers(low, high, (1 << bits) - 2)]).tolist()
        )
        parts["codes"] = Field(addresses(block, bits))
    else:
        parts["codes"] = field(block, bits, has_minimum)
    groups = usually([0, 0, 4, 8, 16], [2, 32])
    if groups and block // groups >= usually([16], [4]):
        bits = usually([2, 3, 4, 5, 6, 7, 8])
        parts["group_scales"] = field(groups, bits, has_minimum)
        if has_minimum and usually([True, True, False]):
            parts["group_minimums"] = field(groups, usually([bits], [bits, 4]), True)
    return Format(f"X{seed}", block, -(-used_bits // 8), **parts)


def random_bytes(fmt, count, rng):
    """Blocks of random bits under finite scales of about 1/64."""
    blocks = rng.integers(0, 256, (count, fmt.nbytes), np.uint8)
    for number in (number for number in fmt.numbers if number.nbytes):
        values = (rng.uniform(0.5, 2, (count, 1)) / 64).astype(_DTYPES[number.encoding])
        blocks[:, number.offset : number.offset + number.nbytes] = values.view(np.uint8)
    return blocks


def decode(fmt, blocks):
    """uint8 [count, block bytes] to float64 [count, block], for rows without a derived word."""
    bits = np.unpackbits(blocks, axis=1, bitorder="little").astype(np.int64)

    def unsigned(addresses):
        return ((bits[:, addresses] * (addresses != UNUSED)) << np.arange(addresses.shape[1])).sum(
            2
        )

    def stored(field):
        return unsigned(field.addresses) ^ (1 << field.bits - 1 if field.signed else 0)

    def whole(field):
        if field is None:
            return 1
        return (stored(field) * field.step - field.zero).repeat(fmt.block // field.count, 1)

    def value(number):
        if not number.nbytes:
            return number.factor
        raw = blocks[:, number.offset : number.offset + number.nbytes].copy()
        return raw.view(_DTYPES[number.encoding]).astype(np.float64) * number.factor

    if fmt.grid:
        sizes = fmt.grid.entries[unsigned(fmt.grid.indices)].reshape(len(blocks), -1)
        levels = sizes * (1 - 2 * stored(fmt.codes))
    else:
        levels = np.array(fmt.table)[stored(fmt.codes)] if fmt.table else whole(fmt.codes)
    weights = value(fmt.scale) * whole(fmt.group_scales) * levels
    return weights + value(fmt.minimum) * whole(fmt.group_minimums) if fmt.minimum else weights
