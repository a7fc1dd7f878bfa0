"""A quantized matrix as a JAX value, and its plain-XLA decoding from the lanes layout."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.formats import Format, Number
from pallas_kernels.lanes import SPAN, TILE_ROWS, Lanes
from pallas_kernels.layout import Layout, pack_rows, packed_shape
from pallas_kernels.planes import Packing


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """Weights [rows, columns], or [experts, rows, columns], that stay quantized in memory."""

    words: jax.Array  # int32, of `packed_shape(layout, shape)`
    layout: Layout = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})

    @property
    def format(self) -> Format:
        return self.layout.format

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @classmethod
    def from_gguf(cls, layout: Layout, raw: np.ndarray, shape: tuple[int, ...]) -> Matrix:
        """Repacks a GGUF tensor's bytes in one piece."""
        count = math.prod(shape[:-2])
        words = np.empty(packed_shape(layout, (count, *shape[-2:])), np.int32)
        for rows, out in zip(raw.view(np.uint8).reshape(count, shape[-2], -1), words, strict=True):
            pack_rows(layout, rows, out)
        return cls(jnp.asarray(words.reshape(packed_shape(layout, shape))), layout, shape)


def decode_number(number: Number, bits: jax.Array) -> jax.Array:
    """float32 from a number's bits, held at the bottom of an int32 under any others."""
    if number.encoding == "float16":
        value = lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16).astype(jnp.float32)
    else:
        shift = {"float32": 0, "bfloat16": 16, "e8m0_half": 23}[number.encoding]
        bits = bits & 255 if number.nbytes == 1 else bits
        value = lax.bitcast_convert_type(bits << shift, jnp.float32)
    return value * (number.sign * (0.5 if number.encoding == "e8m0_half" else 1.0))


def dequantize(
    fmt: Format, codes: jax.Array, groups: list[jax.Array], numbers: list[jax.Array]
) -> jax.Array:
    """The formats' formula, on unsigned codes and group fields, and numbers, that broadcast."""
    assert fmt.codes
    levels = jnp.array(fmt.table)[codes] if fmt.table else codes - fmt.codes.zero
    fields = (fmt.group_scales, fmt.group_minimums)
    factors = list(numbers)
    for i, (values, spec) in enumerate(zip(groups, filter(None, fields), strict=True)):
        factors[i] = factors[i] * (values - spec.zero).astype(jnp.float32)
    weights = factors[0] * levels.astype(jnp.float32)
    return weights + factors[1] if fmt.minimum else weights


def decode_tiles(layout: Lanes, words: jax.Array, rows: jax.Array | None = None) -> jax.Array:
    """Records [..., blocks, words] to float32 [..., columns, 32 rows], as one fusable formula.

    With `rows`, it reads only those rows of a matrix, and gives [len(rows), columns, 1].
    """
    fmt = layout.format

    def read(start: int, stop: int, size: int = 4) -> jax.Array:
        """The bytes from `start` to `stop` of each record, as values [..., blocks, count, row]."""
        part, each = words[..., start // 4 : stop // 4], 4 // size
        if rows is None:
            part = part if each == 1 else part[..., None] >> np.arange(0, 32, 8 * size)
            return part.reshape(*words.shape[:-1], -1, TILE_ROWS)
        lane = (rows % TILE_ROWS)[:, None, None]
        index = np.arange(start // 4, stop // 4, TILE_ROWS // each) + lane // each
        part = words[(rows // TILE_ROWS)[:, None, None], np.arange(words.shape[1])[:, None], index]
        return (part >> 8 * size * (lane % each))[..., None]

    numbers = []
    for number in fmt.numbers:
        start = layout.number_offset(number)
        bits = read(start, start + TILE_ROWS * number.nbytes, number.nbytes)
        numbers.append(decode_number(number, bits)[..., None, :])
    weights = numbers[0]
    lead, width = weights.shape[:-3], weights.shape[-1]
    if fmt.codes:
        spans = read(layout.codes_offset, layout.record_bytes)
        codes = _values(layout.codes, spans.reshape(*lead, fmt.block // SPAN, -1, width))
        groups = []
        if fmt.group_scales:
            both = _values(layout.groups, read(layout.groups_offset, layout.codes_offset))
            groups = jnp.split(both[..., None, :], both.shape[-2] // fmt.group_scales.count, -3)
        weights = dequantize(fmt, codes.reshape(*lead, -1, fmt.group, width), groups, numbers)
    return weights.reshape(*lead[:-1], -1, width)


def _values(packing: Packing, words: jax.Array) -> jax.Array:
    """Every value of a packing, from [..., words, rows] to [..., values, rows]."""
    total = jnp.int32(0)
    for plane in packing.planes:
        own = words[..., plane.first_word : plane.first_word + plane.words, None, :]
        shifts = np.add.outer(np.arange(0, 8, plane.width), np.arange(0, 32, 8)).reshape(-1, 1)
        part = (own >> shifts & (1 << plane.width) - 1).reshape(
            *words.shape[:-2], -1, own.shape[-1]
        )
        total = total | part[..., : 4 * packing.bundles, :] << plane.position
    return total
