"""Valid GGUF blocks of random weights, for benchmarks and kernel checks. Imports no JAX."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from pallas_kernels.formats import Field, Format, Number


def random_blocks(
    fmt: Format, count: int, deviation: float, rng: np.random.Generator
) -> np.ndarray:
    """uint8 [count, block bytes] whose weights centre on zero with about that deviation."""
    if not fmt.codes:
        return _encode(fmt.scale, deviation * rng.standard_normal(count, np.float32))
    noise = rng.bit_generator.random_raw(-(-count * fmt.nbytes // 8))
    blocks = noise.view(np.uint8)[: count * fmt.nbytes].reshape(count, fmt.nbytes)
    levels = np.array(fmt.table) if fmt.table else _levels(fmt.codes)
    group_scales = _levels(fmt.group_scales)
    spread = np.sqrt(np.mean(group_scales**2.0)) * levels.std()
    scales = deviation / spread * (0.6 + 0.8 * rng.random(count, np.float32))
    centre = levels.mean() * group_scales.mean() / _levels(fmt.group_minimums).mean()
    for number, values in zip(fmt.numbers, (scales, -centre * scales), strict=False):
        blocks[:, number.offset : number.offset + number.nbytes] = _encode(number, values)
    return blocks


def _levels(field: Field | None) -> np.ndarray:
    return np.arange(1 << field.bits) - field.zero if field else np.ones(1)


def _encode(number: Number, values: np.ndarray) -> np.ndarray:
    if number.encoding == "e8m0_half":
        encoded = (np.rint(np.log2(values)) + 128).astype(np.uint8)
    else:
        dtype = ml_dtypes.bfloat16 if number.encoding == "bfloat16" else np.dtype(number.encoding)
        encoded = (number.sign * values).astype(dtype)
    return encoded.view(np.uint8).reshape(len(values), number.nbytes)
