"""A quantized matrix as a JAX value, and how plain XLA dequantizes it from the lanes layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from pallas_kernels.formats import Format, Number, minifloat_bits
from pallas_kernels.lanes import SPAN_SECTIONS, TILE_ROWS, WORD_BYTES, Lanes, Section
from pallas_kernels.layout import Layout, pack_rows, packed_shape


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """Weights that stay quantized in memory, repacked for one family of kernels."""

    words: jax.Array  # int32, shaped as `packed_shape(layout, shape)` says
    layout: Layout = field(metadata={"static": True})
    # [rows, columns] or [experts, rows, columns]. Rows are output features, and columns are input.
    shape: tuple[int, ...] = field(metadata={"static": True})
    # If true, the words are in pinned host memory, and a GPU reads them over its link to the host.
    pinned: bool = field(default=False, metadata={"static": True})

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
        """Returns the words of `count` experts, or tiles of a dense matrix, in device memory.

        Of a pinned matrix, only this slice is copied from the host.
        """
        words = lax.dynamic_slice_in_dim(self.words, first, count, allow_negative_indices=False)
        return jax.device_put(words, jax.memory.Space.Device) if self.pinned else words

    @classmethod
    def from_gguf(cls, layout: Layout, raw: np.ndarray, shape: tuple[int, ...]) -> Matrix:
        """Repacks the bytes of a whole GGUF tensor at once."""
        num_matrices = math.prod(shape[:-2])
        matrices = raw.view(np.uint8).reshape(num_matrices, shape[-2], -1)
        words = np.empty(packed_shape(layout, (num_matrices, *shape[-2:])), np.int32)
        for rows, out in zip(matrices, words, strict=True):
            pack_rows(layout, rows, out)
        return cls(jnp.asarray(words.reshape(packed_shape(layout, shape))), layout, shape)


def decode_number(number: Number, bits: jax.Array) -> jax.Array:
    """A scale or minimum as float32, from the low bits of int32 `bits`. Higher bits are ignored."""
    if number.encoding == "float16":
        return _from_float16(bits) * number.factor
    if number.encoding == "one":
        return jnp.full_like(bits, number.factor, jnp.float32)
    if number.encoding == "e8m0":
        float32_bits = (bits & 0xFF) << 23  # into the exponent
    else:
        float32_bits = bits << (32 - 8 * number.nbytes)
    return lax.bitcast_convert_type(float32_bits, jnp.float32) * number.factor


def _from_float16(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16).astype(jnp.float32)


def _decode_levels(fmt: Format, codes: jax.Array, indices: jax.Array) -> jax.Array:
    """The weights before their scales: float32 [..., groups, weights of a group, rows]."""
    assert fmt.codes
    *leading, _, rows = codes.shape
    if fmt.grid:
        # A grid index may be given once for its entry, or once for each weight.
        indices = indices.reshape(*leading, fmt.block // fmt.grid_entry_size, -1, rows)
        flat_indices = indices * fmt.grid_entry_size + np.arange(fmt.grid_entry_size)[:, None]
        unsigned = _look_up(fmt.grid.entries.ravel(), flat_indices).reshape(codes.shape)
        levels = unsigned * (1 - 2 * codes)
    elif fmt.table:
        levels = _look_up(fmt.table, codes)
    else:
        levels = codes - fmt.codes.zero
    return levels.reshape(*leading, -1, fmt.group, rows).astype(jnp.float32)


def _look_up(table: ArrayLike, index: jax.Array) -> jax.Array:
    entries = jnp.asarray(table, jnp.float32)
    return entries.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _decode_factors(
    fmt: Format, groups: list[jax.Array], numbers: list[jax.Array]
) -> list[jax.Array]:
    """Each group's effective scale, then its minimum if any: float32 [..., groups, rows]."""
    factors = list(numbers)
    for i, (stored, group_field) in enumerate(zip(groups, fmt.group_fields, strict=True)):
        if group_field.minifloat:
            multiples = _from_float16(minifloat_bits(stored)) * 256
        else:
            multiples = (stored * group_field.step - group_field.zero).astype(jnp.float32)
        factors[i] = factors[i] * multiples
    return factors


def _apply_factors(levels: jax.Array, factors: list[jax.Array]) -> jax.Array:
    weights = factors[0][..., None, :] * levels
    return weights + factors[1][..., None, :] if len(factors) > 1 else weights


def dequantize(
    fmt: Format,
    codes: jax.Array,
    indices: jax.Array,
    groups: list[jax.Array],
    numbers: list[jax.Array],
) -> jax.Array:
    """Applies the formula of `formats.py` to blocks that have been unpacked from any layout.

    `indices` are those of the grid. `groups` follows `fmt.group_fields`, and `numbers` follows
    `fmt.numbers`. Every array, and the result, is [..., values of a block, rows].
    """
    levels = _decode_levels(fmt, codes, indices)
    return _apply_factors(levels, _decode_factors(fmt, groups, numbers)).reshape(codes.shape)


def dequantize_tiles(layout: Lanes, words: jax.Array, rows: jax.Array | None = None) -> jax.Array:
    """Dequantizes tiles [..., blocks, words] to float32 [..., columns, 32 rows], in one fusion.

    With `rows`, it reads only those rows of a matrix, and returns [len(rows), columns, 1].
    """

    def read(start: int, stop: int, value_bytes: int, uses: int) -> jax.Array:
        if rows is None:
            return read_records(words[..., None, :], start, stop, value_bytes)
        per_word = 4 // value_bytes
        lane = (rows % TILE_ROWS)[:, None, None]
        word = np.arange(start // 4, stop // 4, TILE_ROWS // per_word) + lane // per_word
        tile = (rows // TILE_ROWS)[:, None, None]
        block = np.arange(words.shape[1])[:, None]
        values = words[tile, block, word] >> (8 * value_bytes * (lane % per_word))
        return values[:, :, None, :, None]

    levels, factors = unpack_blocks(layout, read)
    weights = factors[0] if levels is None else _apply_factors(levels, factors)
    leading = words.shape[:-2] if rows is None else rows.shape
    return weights.reshape(*leading, -1, weights.shape[-1])


def read_records(words: jax.Array, start: int, stop: int, size: int) -> jax.Array:
    """Reads bytes `start` to `stop` of records [..., words] as values of `size` bytes.

    Returns int32 [..., count, 32 rows]. A value lies in the low bits, and others may lie above it.
    """
    values = words[..., start // 4 : stop // 4]
    if size < 4:
        values = values[..., None] >> np.arange(0, 32, 8 * size)
    return values.reshape(*words.shape[:-1], -1, TILE_ROWS)


def unpack_blocks(
    layout: Lanes, read: Callable[[int, int, int, int], jax.Array]
) -> tuple[jax.Array | None, list[jax.Array]]:
    """Returns each block's levels, and its groups' factors: their scales, and minimums if any.

    A float type has no levels, and its one factor is the weights.

    `read(start, stop, size, uses)` reads a range of each record as `read_records` does, and returns
    [..., blocks, copies, count, rows]. Each value will be used `uses` times, and `read` may return
    either one copy or one for each use.
    """
    fmt = layout.format
    *leading, _, _, rows = jax.eval_shape(lambda: read(0, WORD_BYTES // 2, 2, 1)).shape

    def read_number(number: Number) -> jax.Array:
        if not number.nbytes:
            return jnp.full((*leading, 1, rows), number.factor)
        start = layout.number_offset(number)
        bits = read(start, start + TILE_ROWS * number.nbytes, number.nbytes, fmt.block // fmt.group)
        return decode_number(number, bits[..., 0, :])

    def read_section(section: Section, uses: int = 1) -> jax.Array:
        packing = layout.packing(section)
        if not packing.words:
            return jnp.zeros((*leading, fmt.block if section == "codes" else 1, rows), jnp.int32)
        offset = layout.section_offset(section)
        if section in SPAN_SECTIONS:  # all the spans are read, and this section is cut from each
            start = layout.section_offset("codes")
            stop = layout.record_bytes
            spans = layout.spans
        else:
            start = offset
            stop = offset + WORD_BYTES * packing.words
            spans = 1
        values = jnp.int32(0)
        for plane in packing.planes:
            # The shift of each value within a word: bundle by bundle, and in each slot by slot.
            shifts = np.add.outer(np.arange(0, 8, plane.width), np.arange(0, 32, 8)).ravel()
            words = read(start, stop, 4, len(shifts) * uses)
            copies = (len(shifts), uses) if words.shape[-3] > 1 else (1, 1)
            words = words.reshape(*leading, *copies, spans, -1, rows)
            words = words[..., (offset - start) // WORD_BYTES + plane.first_word :, :]
            words = jnp.moveaxis(words[..., : plane.words, :], (-5, -4), (-3, -2))
            bits = (words >> shifts[:, None, None]) & ((1 << plane.width) - 1)
            bits = bits.reshape(*leading, spans, -1, copies[1], rows)
            values = values | (bits[..., : packing.slots * packing.bundles, :, :] << plane.position)
        return values.reshape(*leading, -1, rows)

    numbers = [read_number(number) for number in fmt.numbers]
    if not fmt.codes:
        return None, numbers
    groups = []
    if fmt.group_fields:
        groups = jnp.split(read_section("groups"), len(fmt.group_fields), -2)
    indices = read_section("lows", fmt.grid_entry_size) | (
        read_section("highs", fmt.grid_entry_size) << 8
    )
    levels = _decode_levels(fmt, read_section("codes"), indices)
    return levels, _decode_factors(fmt, groups, numbers)
