"""Valid GGUF blocks of random weights, for benchmarks and kernel checks. Imports no JAX."""

import ml_dtypes
import numpy as np

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.formats import Field, Format, Number
from pallas_kernels.planes import UNUSED

_E8M0_BIAS = 127


def random_blocks(
    fmt: Format, count: int, deviation: float, rng: np.random.Generator
) -> np.ndarray:
    """Returns uint8 [count, block bytes], with weights of mean 0 and about that deviation.

    The blocks are random bits, under scales and minimums that are chosen to give those figures.
    """
    if not fmt.codes:
        return _encode(fmt.scale, deviation * rng.standard_normal(count, np.float32))
    random_words = rng.bit_generator.random_raw(ceil_div(count * fmt.nbytes, 8))
    blocks = random_words.view(np.uint8)[: count * fmt.nbytes].reshape(count, fmt.nbytes)
    if fmt.grid:
        levels = np.append(fmt.grid.entries, -fmt.grid.entries)
    elif fmt.table:
        levels = np.array(fmt.table)
    else:
        levels = _possible_values(fmt.codes)
    group_scales = _possible_values(fmt.group_scales)
    group_scale_rms = np.sqrt(np.mean(group_scales**2.0))
    unscaled_deviation = group_scale_rms * levels.std()
    scales = deviation / unscaled_deviation * (0.6 + 0.8 * rng.random(count, np.float32))

    if fmt.group_scales and fmt.group_scales.minifloat:  # these take the place of a block's scale
        typical = scales * group_scale_rms / fmt.scale.factor
        varied = typical[:, None] * rng.uniform(0.5, 1.5, (count, fmt.group_scales.count))
        byte_offsets = fmt.group_scales.addresses[:, 0] // 8
        blocks[:, byte_offsets] = varied.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        return blocks

    mean = levels.mean() * group_scales.mean() / _possible_values(fmt.group_minimums).mean()
    minimums = -mean * scales
    for number, values in zip(fmt.numbers, (scales, minimums), strict=False):
        if number.nbytes:
            _write_number(fmt, blocks, number, values)
    return blocks


def _write_number(fmt: Format, blocks: np.ndarray, number: Number, values: np.ndarray) -> None:
    encoded = _encode(number, values)
    if fmt.derived is None or number.offset < fmt.nbytes:
        blocks[:, number.offset : number.offset + number.nbytes] = encoded
        return
    # The number lies in the derived word, so its bits are spread over the block.
    bits = np.unpackbits(encoded, axis=1, bitorder="little")
    for address, bit in zip(fmt.derived[0].tolist(), bits.T, strict=False):
        byte, shift = divmod(address, 8)
        blocks[:, byte] = (blocks[:, byte] & (0xFF ^ (1 << shift))) | (bit << shift)


def _possible_values(field: Field | None) -> np.ndarray:
    """Every integer that a field can stand for. A missing field counts as 1."""
    if not field:
        return np.ones(1)
    stored_bits = (field.addresses[0] != UNUSED).sum()
    return np.arange(1 << stored_bits) * field.step - field.zero


def _encode(number: Number, values: np.ndarray) -> np.ndarray:
    """Returns the bytes that store each value, as uint8 [values, number.nbytes]."""
    values = values / number.factor
    if number.encoding == "e8m0":
        encoded = (np.rint(np.log2(np.abs(values))) + _E8M0_BIAS).astype(np.uint8)
    elif number.encoding == "bfloat16":
        encoded = values.astype(ml_dtypes.bfloat16)
    else:
        encoded = values.astype(number.encoding)
    return encoded.view(np.uint8).reshape(len(values), number.nbytes)
