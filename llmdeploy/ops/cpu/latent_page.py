"""The pages of latent attention, in which a token's key is also its value.

Unlike other keys, these are stored token by token, and so are their scales. Sparse attention then
reads only the cache lines of the tokens that it has selected.
"""

from collections.abc import Callable

from llmdeploy.ops.cpu.codegen import F16_BYTES, F32, F32_BYTES, Operand, Value, vector
from llmdeploy.ops.cpu.floats import load_floats
from llmdeploy.ops.cpu.handler import Buffers
from llmdeploy.ops.cpu.kv_page import FEATURE_BYTES, KEYS, FloatPage, KVPage
from llmdeploy.ops.cpu.sizes import HEAD_DIM_MULTIPLE, LINE_BYTES
from pallas_kernels.heads import PAGE_SIZE, CacheType, Heads

_ROWS_AT_ONCE = 16  # that are converted and then transposed. They fill a cache line of each feature


class LatentPage(KVPage):
    def read(self, offset: Value, target: Value) -> None:
        """Stores token `offset` of the page at `target`, as float32."""
        fn = self._fn
        if self._type.quantized:
            self._dequantize_row(KEYS, offset, target)
            return
        with fn.loop(self._heads.head_dim, step=HEAD_DIM_MULTIPLE) as feature:
            source = self._row(KEYS, offset) + feature * (self._type.bits // 8)
            floats = load_floats(source, self._type.dtype, HEAD_DIM_MULTIPLE)
            fn.store(target + feature * F32_BYTES, floats)

    def prefetch(self, offset: Value) -> None:
        for line in range(0, self._row_bytes, LINE_BYTES):
            self._fn.prefetch(self._row(KEYS, offset) + line, into_l1=False)
        if self._type.quantized:
            self._fn.prefetch(self._scale(KEYS, offset, 0), into_l1=False)

    def _store_key(self, offset: Value, key: Value) -> None:
        self._fn.store(self._row(KEYS, offset), key)

    def _scale(self, plane: int, offset: Value, block: Operand) -> Value:
        return self._scales[plane] + (offset * self._num_blocks + block) * F16_BYTES


def gather_latents(
    buffers: Buffers,
    heads: Heads,
    cache_type: CacheType,
    *,
    lanes: int,
    kv_head: Value,
    slot_of: Callable[[Value], Value],
    prefetch: Value | None,
) -> FloatPage:
    """A float32 page on the stack, whose token i is the cache's at slot_of(i).

    If `prefetch` is true at run time, it asks for the tokens of the next such page meanwhile.
    """
    fn = kv_head.fn
    row_bytes = F32_BYTES * heads.head_dim
    rows = fn.stack(PAGE_SIZE * row_bytes)
    keys = fn.stack(PAGE_SIZE * row_bytes)

    def locate(token: Value) -> tuple[LatentPage, Value]:
        slot = slot_of(token)
        page = LatentPage(buffers, heads, cache_type, page=slot // PAGE_SIZE, kv_head=kv_head)
        return page, slot % PAGE_SIZE

    with fn.loop(PAGE_SIZE, step=_ROWS_AT_ONCE) as first:
        end = first + _ROWS_AT_ONCE
        with fn.loop(end, start=first) as token:
            page, offset = locate(token)
            page.read(offset, rows + token * row_bytes)
            if prefetch is not None:
                with fn.when(prefetch):
                    page, offset = locate(token + PAGE_SIZE)
                    page.prefetch(offset)
        with (
            fn.loop(heads.head_dim, step=lanes) as feature,
            fn.loop(end, start=first, step=lanes) as token,
        ):
            source = rows + token * row_bytes + feature * F32_BYTES
            square = [fn.load(source + i * row_bytes, vector(F32, lanes)) for i in range(lanes)]
            for i, column in enumerate(_transpose(square)):
                fn.store(keys + (feature + i) * FEATURE_BYTES + token * F32_BYTES, column)
    values = rows + F32_BYTES * (heads.head_dim - heads.latent_dim)
    return FloatPage(keys, values, "float32", heads.head_dim)


def _transpose(rows: list[Value]) -> list[Value]:
    """For each bit of the square's size, swaps the blocks of that size across the diagonal."""
    size = len(rows)
    rows = list(rows)
    for block in (1 << bit for bit in range(size.bit_length() - 1)):
        upper_lanes = [size + i - block if i & block else i for i in range(size)]
        lower_lanes = [lane + block for lane in upper_lanes]
        for i in range(size):
            if not i & block:
                upper, lower = rows[i], rows[i + block]
                rows[i] = upper.shuffle(upper_lanes, lower)
                rows[i + block] = upper.shuffle(lower_lanes, lower)
    return rows
