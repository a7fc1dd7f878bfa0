"""Valid GGUF blocks of random weights, for benchmarks and kernel checks. Imports no JAX."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from pallas_kernels.formats import Field, Format, Number
from pallas_kernels.planes import UNUSED


def random_blocks(
    fmt: Format, count: int, deviation: float, rng: np.random.Generator
) -> np.ndarray:
    """uint8 [count, block bytes] whose weights centre on zero with about that deviation."""
    if not fmt.codes:
        return _encode(fmt.scale, deviation * rng.standard_normal(count, np.float32))
    noise = rng.bit_generator.random_raw(-(-count * fmt.nbytes // 8))
    blocks = noise.view(np.uint8)[: count * fmt.nbytes].reshape(count, fmt.nbytes)
    levels = np.array(fmt.table) if fmt.table else _levels(fmt.codes)
    if fmt.grid:
        levels = np.append(fmt.grid.entries, -fmt.grid.entries)
    group_scales = _levels(fmt.group_scales)
    spread = np.sqrt(np.mean(group_scales**2.0)) * levels.std()
    scales = deviation / spread * (0.6 + 0.8 * rng.random(count, np.float32))
    if fmt.group_scales and fmt.group_scales.minifloat:
        wanted = scales * np.sqrt(np.mean(group_scales**2.0)) / fmt.scale.factor
        varied = wanted[:, None] * rng.uniform(0.5, 1.5, (count, fmt.group_scales.count))
        blocks[:, fmt.group_scales.addresses[:, 0] // 8] = varied.astype(
            ml_dtypes.float8_e4m3fn
        ).view("u1")
        return blocks
    centre = levels.mean() * group_scales.mean() / _levels(fmt.group_minimums).mean()
    for number, values in zip(fmt.numbers, (scales, -centre * scales), strict=False):
        if not number.nbytes:
            continue
        encoded = _encode(number, values)
        if fmt.derived is None or number.offset < fmt.nbytes:
            blocks[:, number.offset : number.offset + number.nbytes] = encoded
        else:  # its bits are strewn over the block
            bits = np.unpackbits(encoded, axis=1, bitorder="little")
            for place, bit in zip(fmt.derived[0].tolist(), bits.T, strict=False):
                blocks[:, place // 8] = (
                    blocks[:, place // 8] & (255 ^ 1 << place % 8) | bit << place % 8
                )
    return blocks


def _levels(field: Field | None) -> np.ndarray:
    if not field:
        return np.ones(1)
    return np.arange(1 << (field.addresses[0] != UNUSED).sum()) * field.step - field.zero


def _encode(number: Number, values: np.ndarray) -> np.ndarray:
    values = values / number.factor
    if number.encoding == "e8m0":
        encoded = (np.rint(np.log2(np.abs(values))) + 127).astype(np.uint8)
    else:
        encoded = values.astype(
            ml_dtypes.bfloat16 if number.encoding == "bfloat16" else number.encoding
        )
    return encoded.view(np.uint8).reshape(len(values), number.nbytes)
