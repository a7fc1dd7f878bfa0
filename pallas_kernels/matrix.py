"""A quantized matrix as a JAX value, and its plain-XLA decoding from the lanes layout."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.formats import Format, Number, minifloat_bits
from pallas_kernels.lanes import TILE_ROWS, WORD_BYTES, Lanes
from pallas_kernels.layout import Layout, pack_rows, packed_shape
from pallas_kernels.planes import Packing


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """Weights [rows, columns], or [experts, rows, columns], that stay quantized in memory."""

    words: jax.Array  # int32, of `packed_shape(layout, shape)`
    layout: Layout = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})
    pinned: bool = field(default=False, metadata={"static": True})  # in the host's memory

    @property
    def format(self) -> Format:
        return self.layout.format

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    def fetch(self, first: jax.Array | int, count: int) -> jax.Array:
        """Experts, or tiles of a plain matrix, in the device's memory. No more crosses the link."""
        words = lax.dynamic_slice_in_dim(self.words, first, count, allow_negative_indices=False)
        return jax.device_put(words, jax.memory.Space.Device) if self.pinned else words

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
        return _from_float16(bits) * number.factor
    if number.encoding == "one":
        return jnp.full_like(bits, number.factor, jnp.float32)
    bits = (bits & 255) << 23 if number.encoding == "e8m0" else bits << 32 - 8 * number.nbytes
    return lax.bitcast_convert_type(bits, jnp.float32) * number.factor


def _from_float16(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16).astype(jnp.float32)


def dequantize(
    fmt: Format,
    codes: jax.Array,
    indices: jax.Array,
    groups: list[jax.Array],
    numbers: list[jax.Array],
) -> jax.Array:
    """The formats' formula. Arguments and the result are [..., values of a block, rows]."""
    assert fmt.codes
    lead, rows = codes.shape[:-2], codes.shape[-1]
    if fmt.grid:
        places = indices[..., None, :] * fmt.run + np.arange(fmt.run)[:, None]
        sizes = jnp.asarray(fmt.grid.entries.ravel())[places].reshape(codes.shape)
        levels = sizes * (1 - 2 * codes)
    else:
        levels = jnp.array(fmt.table)[codes] if fmt.table else codes - fmt.codes.zero
    factors = [number[..., None, :] for number in numbers]
    for i, (values, spec) in enumerate(zip(groups, fmt.group_fields, strict=True)):
        whole = (values * spec.step - spec.zero).astype(jnp.float32)
        value = _from_float16(minifloat_bits(values)) * 256 if spec.minifloat else whole
        factors[i] = factors[i] * value[..., None, :]
    weights = factors[0] * levels.reshape(*lead, -1, fmt.group, rows).astype(jnp.float32)
    return (weights + factors[1] if fmt.minimum else weights).reshape(codes.shape)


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

    lead = words.shape[:-1] if rows is None else (len(rows), words.shape[1])
    width = TILE_ROWS if rows is None else 1

    def number(spec: Number) -> jax.Array:
        if not spec.nbytes:
            return jnp.full((*lead, 1, width), spec.factor)
        start = layout.number_offset(spec)
        return decode_number(spec, read(start, start + TILE_ROWS * spec.nbytes, spec.nbytes))

    def values(name: str) -> jax.Array:
        packing, start = layout.packing(name)
        if not packing.words:
            return jnp.zeros((*lead, fmt.block if name == "codes" else 1, width), jnp.int32)
        if name in ("groups", "highs"):
            return _values(packing, read(start, start + WORD_BYTES * packing.words))
        first = layout.packing("codes")[1]
        spans = read(first, layout.record_bytes).reshape(*lead, layout.spans, -1, width)
        return _values(packing, spans[..., (start - first) // WORD_BYTES :, :]).reshape(
            *lead, -1, width
        )

    numbers = list(map(number, fmt.numbers))
    weights = numbers[0]
    if fmt.codes:
        groups = jnp.split(values("groups"), len(fmt.group_fields), -2) if fmt.group_fields else []
        weights = dequantize(
            fmt, values("codes"), values("lows") | values("highs") << 8, groups, numbers
        )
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
