"""A quantized matrix as a JAX value, and its plain-XLA decoding from the lanes layout."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from pallas_kernels.formats import Format, Number, minifloat_bits
from pallas_kernels.lanes import TILE_ROWS, WORD_BYTES, Lanes
from pallas_kernels.layout import Layout, pack_rows, packed_shape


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


def decode_levels(fmt: Format, codes: jax.Array, indices: jax.Array) -> jax.Array:
    """The weights before their scales: float32 [..., groups, values of a group, rows]."""
    assert fmt.codes
    if fmt.grid:
        # An index may come once for its run, or once for each weight.
        indices = indices.reshape(*codes.shape[:-2], fmt.block // fmt.run, -1, codes.shape[-1])
        places = indices * fmt.run + np.arange(fmt.run)[:, None]
        levels = _look_up(fmt.grid.entries.ravel(), places).reshape(codes.shape) * (1 - 2 * codes)
    else:
        levels = _look_up(fmt.table, codes) if fmt.table else codes - fmt.codes.zero
    return levels.reshape(*codes.shape[:-2], -1, fmt.group, codes.shape[-1]).astype(jnp.float32)


def _look_up(table: ArrayLike, index: jax.Array) -> jax.Array:
    entries = jnp.asarray(table, jnp.float32)
    return entries.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def decode_factors(
    fmt: Format, groups: list[jax.Array], numbers: list[jax.Array]
) -> list[jax.Array]:
    """Each group's scale, and its minimum if the type has one: float32 [..., groups, rows]."""
    factors = list(numbers)
    for i, (values, spec) in enumerate(zip(groups, fmt.group_fields, strict=True)):
        if spec.minifloat:
            factors[i] = factors[i] * (_from_float16(minifloat_bits(values)) * 256)
        else:
            factors[i] = factors[i] * (values * spec.step - spec.zero).astype(jnp.float32)
    return factors


def dequantize(
    fmt: Format,
    codes: jax.Array,
    indices: jax.Array,
    groups: list[jax.Array],
    numbers: list[jax.Array],
) -> jax.Array:
    """The formats' formula. Arguments and the result are [..., values of a block, rows]."""
    levels = decode_levels(fmt, codes, indices)
    return _scaled(levels, decode_factors(fmt, groups, numbers)).reshape(codes.shape)


def _scaled(levels: jax.Array, factors: list[jax.Array]) -> jax.Array:
    weights = factors[0][..., None, :] * levels
    return weights + factors[1][..., None, :] if len(factors) > 1 else weights


def decode_tiles(layout: Lanes, words: jax.Array, rows: jax.Array | None = None) -> jax.Array:
    """Records [..., blocks, words] to float32 [..., columns, 32 rows], as one fusable formula.

    With `rows`, it reads only those rows of a matrix, and gives [len(rows), columns, 1].
    """

    def read(start: int, stop: int, size: int, uses: int) -> jax.Array:
        if rows is None:
            return read_records(words[..., None, :], start, stop, size)
        each, lane = 4 // size, (rows % TILE_ROWS)[:, None, None]
        index = np.arange(start // 4, stop // 4, TILE_ROWS // each) + lane // each
        part = words[(rows // TILE_ROWS)[:, None, None], np.arange(words.shape[1])[:, None], index]
        return (part >> 8 * size * (lane % each))[:, :, None, :, None]

    levels, factors = unpack_blocks(layout, read)
    weights = factors[0] if levels is None else _scaled(levels, factors)
    lead = words.shape[:-2] if rows is None else rows.shape
    return weights.reshape(*lead, -1, weights.shape[-1])


def read_records(words: jax.Array, start: int, stop: int, size: int) -> jax.Array:
    """The bytes from `start` to `stop` of records [..., words], as values [..., count, 32 rows]."""
    part = words[..., start // 4 : stop // 4]
    if size < 4:
        part = part[..., None] >> np.arange(0, 32, 8 * size)
    return part.reshape(*words.shape[:-1], -1, TILE_ROWS)


def unpack_blocks(
    layout: Lanes, read: Callable[[int, int, int, int], jax.Array]
) -> tuple[jax.Array | None, list[jax.Array]]:
    """The levels and the factors of each block. Float types have no levels, and one factor.

    read(start, stop, size, uses) gives the values of `size` bytes in a range of each record, as
    [..., blocks, copies, count, rows]. There may be one copy, or one for each of so many uses.
    """
    fmt = layout.format
    *lead, _, _, width = jax.eval_shape(lambda: read(0, WORD_BYTES // 2, 2, 1)).shape

    def number(spec: Number) -> jax.Array:
        if not spec.nbytes:
            return jnp.full((*lead, 1, width), spec.factor)
        start = layout.number_offset(spec)
        bits = read(start, start + TILE_ROWS * spec.nbytes, spec.nbytes, fmt.block // fmt.group)
        return decode_number(spec, bits[..., 0, :])

    def values(name: str, uses: int = 1) -> jax.Array:
        packing, start = layout.packing(name)
        if not packing.words:
            return jnp.zeros((*lead, fmt.block if name == "codes" else 1, width), jnp.int32)
        if name in ("groups", "highs"):  # once in a record
            first, stop, spans = start, start + WORD_BYTES * packing.words, 1
        else:
            first, stop, spans = layout.packing("codes")[1], layout.record_bytes, layout.spans
        total = jnp.int32(0)
        for plane in packing.planes:
            shifts = np.add.outer(np.arange(0, 8, plane.width), np.arange(0, 32, 8)).ravel()
            words = read(first, stop, 4, len(shifts) * uses)
            copies = (len(shifts), uses) if words.shape[-3] > 1 else (1, 1)
            words = words.reshape(*lead, *copies, spans, -1, width)
            own = words[..., (start - first) // WORD_BYTES + plane.first_word :, :]
            own = jnp.moveaxis(own[..., : plane.words, :], (-5, -4), (-3, -2))
            part = own >> shifts[:, None, None] & (1 << plane.width) - 1
            part = part.reshape(*lead, spans, -1, copies[1], width)
            total = total | part[..., : 4 * packing.bundles, :, :] << plane.position
        return total.reshape(*lead, -1, width)

    numbers = list(map(number, fmt.numbers))
    if not fmt.codes:
        return None, numbers
    groups = jnp.split(values("groups"), len(fmt.group_fields), -2) if fmt.group_fields else []
    indices = values("lows", fmt.run) | values("highs", fmt.run) << 8
    levels = decode_levels(fmt, values("codes"), indices)
    return levels, decode_factors(fmt, groups, numbers)
