"""One key head's part of a cache page, as the CPU kernels lay it out.

The arrays have the common shapes, but keys are stored [size, PAGE], so that a vector holds one
value of many keys and the scores need no sums across lanes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from llmdeploy.ops.cpu.code import F16, F32, I8, I32, Operand, Value, vector
from llmdeploy.ops.cpu.handler import Buffers
from llmdeploy.ops.cpu.numbers import load_floats, narrow
from pallas_kernels.heads import CACHE_BLOCK, PAGE_SIZE, CacheType, Heads

_HALF_BLOCK = CACHE_BLOCK // 2
_SQUARE = 16


@dataclass(frozen=True)
class Floats:
    """Keys [size, PAGE] and values [PAGE, size] in some floating-point encoding."""

    keys: Value
    values: Value
    encoding: str
    v_head_dim: int

    def _load(self, base: Value, index: Value, lanes: int) -> Value:
        return load_floats(
            base + index * (4 if self.encoding == "float32" else 2), self.encoding, lanes
        )

    def key_columns(self, feature: Value, first_key: Operand, lanes: int) -> Value:
        return self._load(self.keys, feature * PAGE_SIZE + first_key, lanes)

    def value_row(self, key: Value, first_feature: int, lanes: int) -> Value:
        return self._load(self.values, key * self.v_head_dim + first_feature, lanes)


class Page:
    def __init__(
        self, buffers: Buffers, heads: Heads, kind: CacheType, page: Value, head: Value
    ) -> None:
        self._f, self._size, self._kind = page.f, heads.head_dim, kind
        self.plane_bytes = PAGE_SIZE * heads.head_dim * kind.bits // 8
        planes = [
            (page * heads.num_kv_heads + head) * heads.planes + n for n in range(heads.planes)
        ]
        self._latent = heads.latent_dim
        self.data = [buffers["data"] + plane * self.plane_bytes for plane in planes]
        if kind.quantized:
            scale_bytes = 2 * PAGE_SIZE * heads.head_dim // CACHE_BLOCK
            self._scales = [buffers["scales"] + plane * scale_bytes for plane in planes]

    def write(self, offset: Value, rows: list[Value]) -> None:
        f = self._f
        rows = self._flag_overflow(rows)
        stored = [self._encode(plane, offset, row) for plane, row in enumerate(rows)]
        row_bytes, element = self.plane_bytes // PAGE_SIZE, stored[0].type.element
        each, spare = row_bytes // stored[0].type.count, f.stack(row_bytes)
        f.store(spare, stored[0])
        for i in range(stored[0].type.count):
            f.store(
                self.data[0] + (offset + i * PAGE_SIZE) * each, f.load(spare + i * each, element)
            )
        if not self._latent:
            f.store(self.data[1] + offset * row_bytes, stored[1])

    def _flag_overflow(self, rows: list[Value]) -> list[Value]:
        """What the cache cannot hold becomes a NaN key, as in `reference_cache`."""
        fits = [row.apply("fabs") <= self._kind.largest for row in rows]
        if self._latent:
            flag = self._f.constant(rows[0].type, [math.nan] + [0.0] * (self._size - 1))
            return [fits[0].to(I32, unsigned=True).sum().equals(self._size).choose(rows[0], flag)]
        both = fits[0] & fits[1]
        return [both.choose(rows[0], math.nan), both.choose(rows[1], 0.0)]

    def _encode(self, plane: int, offset: Value, row: Value) -> Value:
        if not self._kind.quantized:
            return narrow(row, self._kind.dtype)
        f, half, codes = self._f, 1 << self._kind.bits - 1, self._f.stack(self._size)
        block_bytes = CACHE_BLOCK * self._kind.bits // 8
        for block in range(self._size // CACHE_BLOCK):
            x = row.shuffle(range(block * CACHE_BLOCK, (block + 1) * CACHE_BLOCK))
            low, high = x.fold(Value.at_most), x.fold(Value.at_least)
            scale, total = (high + low > 0.0).choose(high, low) / float(-half), x.sum()
            scale = total.equals(total).choose(scale, math.nan).to(F16)  # the folds can drop a NaN
            f.store(self._scales[plane] + (offset + block * PAGE_SIZE) * 2, scale)
            divisor = scale.to(F32).differs(0.0).choose(scale.to(F32), 1.0)
            q = (x / divisor).to(I32).at_least(-half).at_most(half - 1)
            if self._kind.bits == 4:
                first, second = (q.shuffle(range(i, i + _HALF_BLOCK)) for i in (0, _HALF_BLOCK))
                q = first & 15 | second << 4
            f.store(codes + block * block_bytes, q.to(I8))
        return f.load(codes, vector(I8, self.plane_bytes // PAGE_SIZE))

    def floats(self) -> Floats:
        """The page itself or, if it is quantized or latent, a decoded copy on the stack."""
        f, size, latent = self._f, self._size, self._latent
        if not self._kind.quantized and not latent:
            return Floats(self.data[0], self.data[1], self._kind.dtype, size)
        keys, values = (f.stack(4 * PAGE_SIZE * size) for _ in range(2))
        self._decode_keys(keys)
        if latent:
            with f.loop(latent, step=_SQUARE) as feature, f.loop(PAGE_SIZE, step=_SQUARE) as key:
                source = keys + ((feature + (size - latent)) * PAGE_SIZE + key) * 4
                square = [
                    f.load(source + 4 * PAGE_SIZE * i, vector(F32, _SQUARE)) for i in range(_SQUARE)
                ]
                for i, row in enumerate(_transposed(square)):
                    f.store(values + ((key + i) * latent + feature) * 4, row)
        else:
            self._decode_values(values)
        return Floats(keys, values, "float32", latent or size)

    def _decode_keys(self, keys: Value) -> None:
        f, kind, block_bytes = self._f, self._kind, CACHE_BLOCK * self._kind.bits // 8
        if not kind.quantized:
            with f.loop(self._size) as i:
                row = load_floats(
                    self.data[0] + i * (PAGE_SIZE * kind.bits // 8), kind.dtype, PAGE_SIZE
                )
                f.store(keys + i * (4 * PAGE_SIZE), row)
            return
        with f.loop(self._size // CACHE_BLOCK) as block, f.loop(block_bytes) as i:
            scales = load_floats(self._scales[0] + block * (2 * PAGE_SIZE), "float16", PAGE_SIZE)
            parts = self._levels(self.data[0] + (block * block_bytes + i) * PAGE_SIZE, PAGE_SIZE)
            for n, part in enumerate(parts):
                feature = block * CACHE_BLOCK + i + n * _HALF_BLOCK
                f.store(keys + feature * (4 * PAGE_SIZE), part * scales)

    def _decode_values(self, values: Value) -> None:
        f, size, block_bytes = self._f, self._size, CACHE_BLOCK * self._kind.bits // 8
        with f.loop(PAGE_SIZE) as key, f.loop(size // CACHE_BLOCK) as block:
            scale = f.load(self._scales[1] + (block * PAGE_SIZE + key) * 2, F16).to(F32)
            at = key * (self.plane_bytes // PAGE_SIZE) + block * block_bytes
            for n, part in enumerate(self._levels(self.data[1] + at, block_bytes)):
                feature = block * CACHE_BLOCK + n * _HALF_BLOCK
                f.store(values + (key * size + feature) * 4, part * scale)

    def _levels(self, address: Value, count: int) -> list[Value]:
        codes = self._f.load(address, vector(I8, count)).to(I32)
        if self._kind.bits == 8:
            return [codes.to(F32)]
        return [(codes << 28).signed_shift(28).to(F32), codes.signed_shift(4).to(F32)]


def _transposed(rows: list[Value]) -> list[Value]:
    """Interleaving the two halves of a square, once for each bit of its size, transposes it."""
    size, half = len(rows), len(rows) // 2
    zipped = [lane for i in range(size) for lane in (i, i + size)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [a.shuffle(zipped[at : at + size], b) for a, b in pairs for at in (0, size)]
    return rows
