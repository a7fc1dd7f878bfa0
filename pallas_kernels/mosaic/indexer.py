"""The `indexer` kernel of sparse attention, which selects the keys that each token attends to.

    grid    (rows of the workspace, splits of the keys)
    block   scores one token's keys into its row, and finds the best with top_k.py. In a large step
            it then goes on to another token.
    warp    takes 16 keys of each page, straight from global memory. They are the rows of its `mma`,
            and the heads, which stay in registers, are the columns.

In decode several blocks split a token's keys, and the one that finishes last selects. A token that
sees no more than `top_k` keys gets them all, unscored. The `rope` kernel runs first.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.gpu_sizes import DECODE_TOKENS, THREADS
from pallas_kernels.heads import PAGE_SIZE, Heads
from pallas_kernels.mosaic.kv_cache import CacheRow
from pallas_kernels.mosaic.launch import launch, shared_array, zeroed_counters
from pallas_kernels.mosaic.loops import unsigned_ceil_div
from pallas_kernels.mosaic.rope import AttentionInputs, rope_and_cache
from pallas_kernels.mosaic.threads import Ref, Threads, Word
from pallas_kernels.mosaic.top_k import SHARED_WORDS, TopK, to_rank
from pallas_kernels.operands import AttentionMetadata, KVCache, one_token_tiles
from pallas_kernels.sparse_sizes import GPU_SCORE_ROWS

_BLOCKS_PER_SM = 2  # as many as the registers allow
_MIN_PAGES_PER_SPLIT = 2


def select_keys(
    threads: Threads,
    num_sms: int,
    qkv: jax.Array,
    cache: KVCache,
    heads: Heads,
    metadata: AttentionMetadata,
    head_weights: jax.Array,
    top_k: int,
) -> tuple[jax.Array, KVCache]:
    """`reference_sparse.select_keys`, with float16 queries and keys."""
    metadata = one_token_tiles(metadata)
    inputs = AttentionInputs(qkv, jax.tree.map(jax.new_ref, cache), metadata, None, heads)
    queries = rope_and_cache(threads, inputs)
    cache = jax.tree.map(jax.freeze, inputs.cache)

    num_tokens, max_pages = len(qkv), metadata.page_table.shape[1]
    num_rows = min(num_tokens, GPU_SCORE_ROWS)
    max_splits = 1
    if num_tokens <= DECODE_TOKENS:
        splits_to_fill_gpu = ceil_div(_BLOCKS_PER_SM * num_sms, num_tokens)
        max_splits = min(splits_to_fill_gpu, ceil_div(max_pages, _MIN_PAGES_PER_SPLIT))

    def body(refs: Any, selection: Ref, ranks: Ref, shared: Ref) -> None:
        inputs, queries, head_weights, counters = refs
        row, split = lax.axis_index("row"), lax.axis_index("keys")
        row_start = row * (max_pages * PAGE_SIZE)

        @pl.loop(0, unsigned_ceil_div(inputs.metadata.live[0] - row, num_rows))
        def _(iteration: jax.Array) -> None:
            index = iteration * num_rows + row
            position, sequence = (inputs.metadata.tiles[index, i] for i in (2, 3))
            token = _Token(threads, inputs, selection, top_k, index, position, sequence)
            num_pages = lax.div(position, PAGE_SIZE) + 1
            num_splits = jnp.minimum(unsigned_ceil_div(num_pages, _MIN_PAGES_PER_SPLIT), max_splits)
            pl.when((position < top_k) & (split == 0))(token.select_all)

            def select_best() -> None:
                best = TopK(threads, shared, ranks, start=row_start, length=position + 1)
                best.emit_largest(top_k, token.emitter_for)
                threads.syncthreads()  # the next token overwrites the row

            @pl.when((position >= top_k) & (split < num_splits))
            def _() -> None:
                score_page = token.scorer(queries, head_weights, ranks, row_start)
                split_pages = unsigned_ceil_div(num_pages - split, num_splits)
                pl.loop(0, split_pages)(lambda i: score_page(split + i * num_splits))
                if max_splits == 1:
                    threads.syncthreads()
                    select_best()
                else:
                    pl.when(threads.is_last_block(counters, row, num_splits))(select_best)

    counters = zeroed_counters(num_rows) if max_splits > 1 else None
    selection, _ranks = launch(
        threads,
        body,
        "indexer",
        (replace(inputs, cache=cache), queries, head_weights, counters),
        out_type=[
            jax.ShapeDtypeStruct((num_tokens, top_k), jnp.int32),
            jax.ShapeDtypeStruct((num_rows * max_pages * PAGE_SIZE,), jnp.int32),
        ],
        scratch_types=[shared_array(SHARED_WORDS)],
        grid={"row": num_rows, "keys": max_splits},
    )
    return selection, cache


@dataclass(frozen=True)
class _Token:
    """A block's work for one token."""

    threads: Threads
    inputs: AttentionInputs
    selection: Ref
    top_k: int
    index: jax.Array  # in the step
    position: jax.Array
    sequence: jax.Array

    def select_all(self) -> None:
        @pl.loop(0, ceil_div(self.top_k, THREADS), unroll=True)
        def _(iteration: jax.Array) -> None:
            column = iteration * THREADS + self.threads.index()
            slot = self._slot(jnp.minimum(column, self.position))
            self._store_selected(column, slot, where=column < self.top_k)

    def emitter_for(self, first_position: Word) -> Callable[[int, Word, jax.Array], None]:
        """A group of `TopK` lies within one page."""
        first_slot = self._slot(first_position)
        return lambda offset, n, where: self._store_selected(n, first_slot + offset, where=where)

    def scorer(
        self, queries: Ref, head_weights: Ref, ranks: Ref, row_start: jax.Array
    ) -> Callable[[jax.Array], None]:
        """Loads the queries, and returns a function that scores a page of the token's sequence.

        A sum may take its features in any order. So of each 32, a thread loads eight neighbours of
        both operands, and gives four to each of two `mma`s.
        """
        threads, heads = self.threads, self.inputs.heads
        feature = 8 * threads.lane_in_quad()
        offsets = range(0, heads.head_dim, 32)
        head_octets = range(0, heads.num_heads, 8)

        def index_in_step(head: Word) -> Word:
            return self.index * heads.num_heads + jnp.minimum(head, heads.num_heads - 1)

        def load_query(head: Word) -> list[Word]:
            start = (index_in_step(head) * heads.head_dim + feature) >> 1
            return [w for i in offsets for w in threads.load(queries, start, 4, offset=i // 2)]

        def load_weight(head: Word) -> jax.Array:
            weight = threads.load_float(head_weights, index_in_step(head))
            return jnp.where(head < heads.num_heads, weight, 0)

        fragments = [load_query(first + threads.quad()) for first in head_octets]
        weights = [
            [load_weight(first + 2 * threads.lane_in_quad() + i) for i in range(2)]
            for first in head_octets
        ]

        def score_page(page_index: jax.Array) -> None:
            page = threads.per_thread(self.inputs.metadata.page_table[self.sequence, page_index])
            keys = [16 * threads.warp() + threads.quad() + i for i in (0, 8)]
            rows = [CacheRow(threads, self.inputs.cache, heads, page, key) for key in keys]
            upper, lower = (
                [word for i in offsets for word in row.read_half2(feature, offset=i)]
                for row in rows
            )
            zero = threads.per_thread(0, jnp.float32)
            scores = [zero, zero]
            for query, pair_weights in zip(fragments, weights, strict=True):
                acc = [zero] * 4
                for i in range(0, len(query), 2):
                    a = [upper[i], lower[i], upper[i + 1], lower[i + 1]]
                    acc = threads.mma(acc, a, query[i : i + 2])
                for register, product in enumerate(acc):
                    scores[register // 2] += jnp.maximum(product, 0) * pair_weights[register % 2]
            for key, score in zip(keys, scores, strict=True):
                rank = to_rank(threads.reduce_lanes(score, jnp.add, 4))
                index = row_start + page_index * PAGE_SIZE + key
                threads.store(ranks, index, [rank], where=threads.lane_in_quad() == 0)

        return score_page

    def _slot(self, position: Word) -> Word:
        page_table = self.inputs.metadata.page_table
        entry = self.sequence * page_table.shape[1] + lax.div(position, PAGE_SIZE)
        (page,) = self.threads.load(page_table, entry)
        return page * PAGE_SIZE + (position & (PAGE_SIZE - 1))

    def _store_selected(self, column: Word, slot: Word, *, where: jax.Array) -> None:
        self.threads.store(self.selection, self.index * self.top_k + column, [slot], where=where)
