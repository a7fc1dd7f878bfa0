"""Writes and reads one KV head's part of a page of the KV cache.

The arrays have the shapes that `Heads.page_shapes` gives, but the CPU stores a page's keys
transposed, as [head_dim, PAGE_SIZE]. A vector then holds one feature of many keys, and the scores
need no sums across lanes. Values are [PAGE_SIZE, head_dim], and scales [blocks, PAGE_SIZE].
The indexer's pages hold only keys. Those of latent attention differ: see latent_page.py.
"""

import math
from dataclasses import dataclass

from llmdeploy.ops.cpu.codegen import (
    F16,
    F16_BYTES,
    F32,
    F32_BYTES,
    I8,
    I32,
    Operand,
    Value,
    vector,
)
from llmdeploy.ops.cpu.floats import encode_floats, load_floats
from llmdeploy.ops.cpu.handler import Buffers
from pallas_kernels.heads import CACHE_BLOCK, PAGE_SIZE, CacheType, Heads

# The planes of a page.
KEYS = 0
_VALUES = 1
_HALF_BLOCK = CACHE_BLOCK // 2  # in q4_0, a byte holds features i and i + _HALF_BLOCK
FEATURE_BYTES = F32_BYTES * PAGE_SIZE  # one feature of all the keys of a page, as float32


@dataclass(frozen=True)
class FloatPage:
    """The addresses of keys [head_dim, PAGE_SIZE] and values [PAGE_SIZE, head_dim], as floats."""

    keys: Value
    values: Value
    encoding: str
    head_dim: int

    def load_keys(self, feature: Value, first_key: Operand, lanes: int) -> Value:
        """One feature of `lanes` neighbouring keys."""
        return self._load(self.keys, feature * PAGE_SIZE + first_key, lanes)

    def load_value(self, key: Value, first_feature: int, lanes: int) -> Value:
        """`lanes` neighbouring features of one token's value."""
        return self._load(self.values, key * self.head_dim + first_feature, lanes)

    def _load(self, array: Value, index: Value, lanes: int) -> Value:
        element_bytes = F32_BYTES if self.encoding == "float32" else F16_BYTES
        return load_floats(array + index * element_bytes, self.encoding, lanes)


def is_read_in_place(heads: Heads, cache_type: CacheType) -> bool:
    """Whether attention reads a page as it is stored, and not from a float32 copy."""
    return not cache_type.quantized and not heads.latent_dim


class KVPage:
    def __init__(
        self, buffers: Buffers, heads: Heads, cache_type: CacheType, page: Value, kv_head: Value
    ) -> None:
        self._fn = page.fn
        self._heads = heads
        self._type = cache_type
        self._row_bytes = heads.head_dim * cache_type.bits // 8  # of one key or value
        self._block_bytes = CACHE_BLOCK * cache_type.bits // 8
        self._num_blocks = heads.head_dim // CACHE_BLOCK
        planes = [
            (page * heads.num_kv_heads + kv_head) * heads.planes + plane
            for plane in range(heads.planes)
        ]
        # The cache is updated in place, so its inputs and outputs have the same addresses.
        data = buffers["old_data"]
        self._data = [data + plane * (PAGE_SIZE * self._row_bytes) for plane in planes]
        if cache_type.quantized:
            scale_bytes = F16_BYTES * PAGE_SIZE * self._num_blocks
            self._scales = [buffers["old_scales"] + plane * scale_bytes for plane in planes]

    @property
    def address(self) -> Value:
        """Where the keys start. The values follow them."""
        return self._data[KEYS]

    def write(self, offset: Value, rows: list[Value]) -> None:
        """Stores token `offset` of the page. `rows` is its key and, unless latent, its value."""
        rows = self._flag_overflow(rows)
        encoded = [self._encode(plane, offset, row) for plane, row in enumerate(rows)]
        self._store_key(offset, encoded[KEYS])
        if not self._heads.latent_dim:
            self._fn.store(self._row(_VALUES, offset), encoded[_VALUES])

    def _row(self, plane: int, offset: Value) -> Value:
        """The address of a token, in a plane that is not transposed."""
        return self._data[plane] + offset * self._row_bytes

    def _scale(self, plane: int, offset: Value, block: Operand) -> Value:
        return self._scales[plane] + (offset + block * PAGE_SIZE) * F16_BYTES

    def _store_key(self, offset: Value, key: Value) -> None:
        fn = self._fn
        element_bytes = self._row_bytes // key.type.count
        spilled_key = fn.stack(self._row_bytes)
        fn.store(spilled_key, key)
        for i in range(key.type.count):
            target = self._data[KEYS] + (offset + i * PAGE_SIZE) * element_bytes
            fn.store(target, fn.load(spilled_key + i * element_bytes, key.type.element))

    def _flag_overflow(self, rows: list[Value]) -> list[Value]:
        """A token that the cache cannot hold gets a NaN key. `reference_cache.py` says why."""
        head_dim = self._heads.head_dim
        key = rows[KEYS]
        fits = [row.apply("fabs") <= self._type.max_magnitude for row in rows]
        if self._heads.latent_dim:  # the key's first feature is not part of its value
            nan_key = self._fn.constant(key.type, [math.nan] + [0.0] * (head_dim - 1))
            all_fit = fits[KEYS].to(I32, unsigned=True).sum().equals(head_dim)
            return [all_fit.select(key, nan_key)]
        both_fit = fits[KEYS] & fits[_VALUES]
        return [both_fit.select(key, math.nan), both_fit.select(rows[_VALUES], 0.0)]

    def _encode(self, plane: int, offset: Value, row: Value) -> Value:
        """Returns a row as the cache stores it. If that is quantized, it also writes the scales."""
        if not self._type.quantized:
            return encode_floats(row, self._type.dtype)
        fn = self._fn
        code_limit = 1 << (self._type.bits - 1)
        encoded = fn.stack(self._heads.head_dim)
        for block in range(self._num_blocks):
            x = row.shuffle(range(block * CACHE_BLOCK, (block + 1) * CACHE_BLOCK))
            low = x.reduce_lanes(Value.at_most)
            high = x.reduce_lanes(Value.at_least)
            # The feature of the largest magnitude gets the lowest code.
            scale = (high + low > 0.0).select(high, low) / float(-code_limit)
            total = x.sum()  # keeps a NaN, which the minimum and the maximum can drop
            scale = total.equals(total).select(scale, math.nan).to(F16)
            fn.store(self._scale(plane, offset, block), scale)
            divisor = scale.to(F32).not_equals(0.0).select(scale.to(F32), 1.0)
            codes = (x / divisor).to(I32).at_least(-code_limit).at_most(code_limit - 1)
            if self._type.bits == 4:
                first_half = codes.shuffle(range(_HALF_BLOCK))
                second_half = codes.shuffle(range(_HALF_BLOCK, CACHE_BLOCK))
                codes = (first_half & 0xF) | (second_half << 4)
            fn.store(encoded + block * self._block_bytes, codes.to(I8))
        return fn.load(encoded, vector(I8, self._row_bytes))

    def as_floats(self) -> FloatPage:
        """The page itself or, if it is quantized, a float32 copy on the stack."""
        head_dim = self._heads.head_dim
        if not self._type.quantized:
            keys, values = self._data
            return FloatPage(keys, values, self._type.dtype, head_dim)
        keys = self.float_keys()
        values = self._fn.stack(FEATURE_BYTES * head_dim)
        with self._fn.loop(PAGE_SIZE) as offset:
            self._dequantize_row(_VALUES, offset, values + offset * (F32_BYTES * head_dim))
        return FloatPage(keys, values, "float32", head_dim)

    def float_keys(self) -> Value:
        """The address of a float32 copy of the keys, on the stack."""
        keys = self._fn.stack(FEATURE_BYTES * self._heads.head_dim)
        if self._type.quantized:
            self._dequantize_keys(keys)
        else:
            self._widen_keys(keys)
        return keys

    def _widen_keys(self, keys: Value) -> None:
        fn = self._fn
        with fn.loop(self._heads.head_dim) as feature:
            source = self._data[KEYS] + feature * (PAGE_SIZE * self._type.bits // 8)
            floats = load_floats(source, self._type.dtype, PAGE_SIZE)
            fn.store(keys + feature * FEATURE_BYTES, floats)

    def _dequantize_keys(self, keys: Value) -> None:
        fn = self._fn
        with fn.loop(self._num_blocks) as block, fn.loop(self._block_bytes) as byte:
            scale_address = self._scales[KEYS] + block * (F16_BYTES * PAGE_SIZE)
            scales = load_floats(scale_address, "float16", PAGE_SIZE)
            source = self._data[KEYS] + (block * self._block_bytes + byte) * PAGE_SIZE
            for nibble, levels in enumerate(self._load_levels(source, PAGE_SIZE)):
                feature = block * CACHE_BLOCK + byte + nibble * _HALF_BLOCK
                fn.store(keys + feature * FEATURE_BYTES, levels * scales)

    def _dequantize_row(self, plane: int, offset: Value, target: Value) -> None:
        fn = self._fn
        with fn.loop(self._num_blocks) as block:
            scale = fn.load(self._scale(plane, offset, block), F16).to(F32)
            source = self._row(plane, offset) + block * self._block_bytes
            for nibble, levels in enumerate(self._load_levels(source, self._block_bytes)):
                feature = block * CACHE_BLOCK + nibble * _HALF_BLOCK
                fn.store(target + feature * F32_BYTES, levels * scale)

    def _load_levels(self, address: Value, nbytes: int) -> list[Value]:
        """Signed codes as floats: one vector in q8_0, or the low and the high nibbles in q4_0."""
        codes = self._fn.load(address, vector(I8, nbytes)).to(I32)
        if self._type.bits == 8:
            return [codes.to(F32)]
        low_nibbles = (codes << 28).shift_right_signed(28).to(F32)
        return [low_nibbles, codes.shift_right_signed(4).to(F32)]
