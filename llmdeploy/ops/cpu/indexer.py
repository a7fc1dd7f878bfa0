"""The kernel of sparse attention's indexer, which selects the keys that each token attends to.

A first parallel loop caches each token's key, and selects all visible keys for the tokens that have
no more than `top_k`. The others are *deep*. For each batch of tokens that holds any, there follow:

1. A task for each token and each of as many runs of pages as there are threads scores those keys.
2. A task for each token finds its best keys.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from llmdeploy.ops.cpu.attention import apply_rope
from llmdeploy.ops.cpu.codegen import F32, F32_BYTES, I32, I32_BYTES, I64, Function, Value, vector
from llmdeploy.ops.cpu.codegen.values import I64_BYTES
from llmdeploy.ops.cpu.handler import Buffers, Handler, scratch
from llmdeploy.ops.cpu.isa import InstructionSet
from llmdeploy.ops.cpu.kv_page import FEATURE_BYTES, KVPage
from llmdeploy.ops.cpu.online_softmax import QUERIES_AT_ONCE, sum_lanes
from llmdeploy.ops.cpu.query_tiles import QueryTile, load_num_tiles
from llmdeploy.ops.cpu.sizes import LINE_BYTES
from llmdeploy.ops.cpu.top_k import LOWEST_RANK, for_each_of_top_k, to_ranks
from pallas_kernels.heads import PAGE_SIZE, CacheType, Heads
from pallas_kernels.operands import AttentionMetadata, KVCache, one_token_tiles
from pallas_kernels.sparse_sizes import CPU_SCORE_ROWS


def select_keys(
    isa: InstructionSet,
    threads: int,
    qkv: jax.Array,
    cache: KVCache,
    heads: Heads,
    metadata: AttentionMetadata,
    head_weights: jax.Array,
    top_k: int,
) -> tuple[jax.Array, KVCache]:
    """Adds a call of the kernel to the step that is being traced."""
    metadata = one_token_tiles(metadata)
    arrays = {
        "qkv": qkv,
        "head_weights": head_weights,
        "old_data": cache.data,
        "live": metadata.live,
        "tiles": metadata.tiles,
        "pages": metadata.page_table,
        "slots": metadata.slot_mapping,
        "cos": metadata.cos,
        "sin": metadata.sin,
    }
    if cache.scales is not None:
        arrays["old_scales"] = cache.scales
    kernel = Indexer(
        isa,
        threads=threads,
        inputs=tuple(arrays),
        heads=heads,
        cache_type=cache.cache_type,
        pages_per_sequence=metadata.page_table.shape[1],
        top_k=top_k,
    )
    outputs = kernel(
        arrays,
        selection=jax.ShapeDtypeStruct((len(qkv), top_k), jnp.int32),
        ranks=scratch(min(len(qkv), CPU_SCORE_ROWS) * kernel.ranks_row_bytes),
        batch_start=scratch(I64_BYTES),
        data="old_data",
        scales="old_scales",
    )
    return outputs["selection"], KVCache(cache.cache_type, outputs["data"], outputs.get("scales"))


@dataclass(frozen=True)
class Indexer(Handler):
    """Tile i must be token i. It updates the cache's data and scales in place."""

    heads: Heads
    cache_type: CacheType
    pages_per_sequence: int
    top_k: int

    @property
    def outputs(self) -> tuple[str, ...]:
        names = ("selection", "ranks", "batch_start", "data")
        return (*names, "scales") if self.cache_type.quantized else names

    @property
    def ranks_row_bytes(self) -> int:
        return I32_BYTES * PAGE_SIZE * self.pages_per_sequence

    def emit_body(self, fn: Function, buffers: Buffers) -> None:
        num_tokens = load_num_tiles(buffers)
        self.parallel_for(buffers, self._cache_key, num_tokens, use_threads=num_tokens > 1)
        with fn.loop(num_tokens, step=CPU_SCORE_ROWS) as start:
            fn.store(buffers["batch_start"], start)
            batch_size = self._batch_size(buffers)
            deepest = fn.variable(I64)
            with fn.loop(start + batch_size, start=start) as token:
                deepest.set(deepest.get().at_least(QueryTile.load(buffers, token).position))
            with fn.when(deepest.get() >= self.top_k):
                self.parallel_for(buffers, self._score, batch_size * self.threads)
                self.parallel_for(buffers, self._select, batch_size, use_threads=batch_size > 1)

    def _batch_size(self, buffers: Buffers) -> Value:
        start = buffers.table.fn.load(buffers["batch_start"])
        return (load_num_tiles(buffers) - start).at_most(CPU_SCORE_ROWS)

    def _cache_key(self, fn: Function, buffers: Buffers, token: Value) -> None:
        slot = fn.load_int32(buffers["slots"], token)
        key = self._load_head(buffers, token, fn.integer(self.heads.num_heads))
        self._page(buffers, slot // PAGE_SIZE).write(slot % PAGE_SIZE, [key])
        tile = QueryTile.load(buffers, token)
        with fn.when(tile.position < self.top_k), fn.loop(self.top_k) as column:
            self._store_selected(buffers, tile, column, column.at_most(tile.position))

    def _score(self, fn: Function, buffers: Buffers, task: Value) -> None:
        """Neighbouring tasks read the same pages, for neighbouring tokens."""
        heads = self.heads
        batch_size = self._batch_size(buffers)
        row, run = task % batch_size, task // batch_size
        token = fn.load(buffers["batch_start"]) + row
        tile = QueryTile.load(buffers, token)
        last_page = tile.position // PAGE_SIZE
        start, end = ((last_page + 1) * (run + i) // self.threads for i in (0, 1))
        with fn.when((tile.position >= self.top_k) & (start < end)):
            head_bytes = F32_BYTES * heads.head_dim
            queries = fn.stack(heads.num_heads * head_bytes)
            with fn.loop(heads.num_heads) as head:
                fn.store(queries + head * head_bytes, self._load_head(buffers, token, head))
            weights = buffers["head_weights"] + token * (F32_BYTES * heads.num_heads)
            ranks = buffers["ranks"] + row * self.ranks_row_bytes
            lanes = sum_lanes(self.isa)
            offsets = fn.constant(vector(I32, lanes), list(range(lanes)))
            with fn.loop(end, start=start) as index:
                page, next_page = (
                    self._page(buffers, self._page_number(buffers, tile, i))
                    for i in (index, (index + 1).at_most(last_page))
                )
                keys = page.float_keys()
                with fn.loop(PAGE_SIZE, step=lanes) as first:
                    self._prefetch_keys(next_page, first, lanes)
                    scores = self._weighted_scores(queries, weights, keys + first * F32_BYTES)
                    position = index * PAGE_SIZE + first
                    is_visible = offsets <= (tile.position - position).to(I32)
                    masked = is_visible.select(to_ranks(scores), LOWEST_RANK)
                    fn.store(ranks + position * I32_BYTES, masked)

    def _prefetch_keys(self, page: KVPage, first: Value, count: int) -> None:
        """Asks for as large a part of a page as `count` keys fill."""
        key_bytes = self.heads.head_dim * self.cache_type.bits // 8
        with first.fn.loop(count * key_bytes, step=LINE_BYTES) as line:
            first.fn.prefetch(page.address + first * key_bytes + line, into_l1=False)

    def _weighted_scores(self, queries: Value, weights: Value, keys: Value) -> Value:
        """sum(weights * relu(queries @ key)) for a vector of neighbouring keys."""
        fn = keys.fn
        head_dim = self.heads.head_dim
        floats = vector(F32, sum_lanes(self.isa))
        total = fn.variable(floats)

        def add_heads(first: Value, count: int) -> None:
            sums = [fn.variable(floats) for _ in range(count)]
            with fn.loop(head_dim) as feature:
                key = fn.load(keys + feature * FEATURE_BYTES, floats)
                query = queries + (first * head_dim + feature) * F32_BYTES
                for i, head_sum in enumerate(sums):
                    head_sum.add(key * fn.load(query + i * head_dim * F32_BYTES, F32))
            for i, head_sum in enumerate(sums):
                weight = fn.load(weights + (first + i) * F32_BYTES, F32)
                total.add(head_sum.get().at_least(0.0) * weight)

        left_over = self.heads.num_heads % QUERIES_AT_ONCE
        in_whole_groups = self.heads.num_heads - left_over
        with fn.loop(in_whole_groups, step=QUERIES_AT_ONCE) as first:
            add_heads(first, QUERIES_AT_ONCE)
        if left_over:
            add_heads(fn.integer(in_whole_groups), left_over)
        return total.get()

    def _select(self, fn: Function, buffers: Buffers, row: Value) -> None:
        tile = QueryTile.load(buffers, fn.load(buffers["batch_start"]) + row)
        with fn.when(tile.position >= self.top_k):
            for_each_of_top_k(
                buffers["ranks"] + row * self.ranks_row_bytes,
                length=tile.position + 1,
                k=self.top_k,
                visit=lambda column, key: self._store_selected(buffers, tile, column, key),
            )

    def _store_selected(
        self, buffers: Buffers, tile: QueryTile, column: Value, position: Value
    ) -> None:
        page = self._page_number(buffers, tile, position // PAGE_SIZE)
        target = buffers["selection"] + (tile.first_token * self.top_k + column) * I32_BYTES
        column.fn.store(target, (page * PAGE_SIZE + position % PAGE_SIZE).to(I32))

    def _load_head(self, buffers: Buffers, token: Value, head: Value) -> Value:
        """A query or, after the last of those, the key."""
        heads = self.heads
        index = token * (heads.num_heads + 1) + head
        address = buffers["qkv"] + index * (F32_BYTES * heads.head_dim)
        x = token.fn.load(address, vector(F32, heads.head_dim))
        return apply_rope(buffers, heads, token, x)

    def _page_number(self, buffers: Buffers, tile: QueryTile, index: Value) -> Value:
        entry = tile.sequence * self.pages_per_sequence + index
        return index.fn.load_int32(buffers["pages"], entry)

    def _page(self, buffers: Buffers, page: Value) -> KVPage:
        return KVPage(buffers, self.heads, self.cache_type, page=page, kv_head=page.fn.integer(0))
