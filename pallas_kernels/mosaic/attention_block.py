"""One block of the `attention` kernel: its queries and keys, its pipeline, and its epilogue.

The keys of a sequence are cut into *chunks* of `layout.stage_keys`. One chunk fills one stage of
the pipeline, and never crosses a page of the KV cache. In sparse attention the block has one token,
which attends as if it ended a sequence of only its selected keys.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.gpu_sizes import WARPS
from pallas_kernels.heads import PAGE_SIZE
from pallas_kernels.mosaic.attention_layout import AttentionLayout
from pallas_kernels.mosaic.attention_merge import MergedResult
from pallas_kernels.mosaic.attention_warp import AttentionWarp, BlockQueries, SoftmaxState
from pallas_kernels.mosaic.half2 import floats_to_half2
from pallas_kernels.mosaic.kv_cache import CacheRow
from pallas_kernels.mosaic.loops import unsigned_ceil_div
from pallas_kernels.mosaic.rope import AttentionInputs, rope_one_head
from pallas_kernels.mosaic.threads import Ref, Threads, Word

# A cache that is not float16 is converted in registers. This is 64 registers in each thread.
_MAX_BITS_IN_REGISTERS = 1 << 18


class AttentionBlock:
    def __init__(
        self,
        threads: Threads,
        layout: AttentionLayout,
        inputs: AttentionInputs,
        shared: Ref,
        *,
        tile: jax.Array,
        kv_head: jax.Array,
        query_block: jax.Array,
    ) -> None:
        self._threads = threads
        self._layout = layout
        self._heads = layout.heads
        self._inputs = inputs
        self._shared = shared
        metadata = inputs.metadata
        first_token, num_tokens, position, sequence = (metadata.tiles[tile, i] for i in range(4))
        self._sequence = jnp.where(num_tokens > 0, sequence, 0)  # a padding tile has no sequence
        self._position = position  # of the first token, in its real sequence
        if metadata.selection is not None:
            position = jnp.minimum(position, metadata.selection.shape[1] - 1)
        first_query = query_block * layout.block_queries
        remaining_queries = num_tokens * layout.heads.queries_per_kv - first_query
        self.queries = BlockQueries(
            kv_head=kv_head,
            first=first_query,
            count=jnp.minimum(remaining_queries, layout.block_queries),
            first_token=first_token,
            first_position=position,
            last_position=position + num_tokens - 1,
            horizon=None if metadata.horizons is None else metadata.horizons[self._sequence],
        )
        self._last_key = self.queries.last_position
        if self.queries.horizon is not None:
            self._last_key = jnp.maximum(self._last_key, self.queries.horizon)
        if layout.heads.symmetric_window:
            window_end = self.queries.last_position + layout.heads.sliding_window - 1
            self._last_key = jnp.minimum(self._last_key, window_end)

    def assign_split(self, split: jax.Array, max_splits: int) -> None:
        """Deals the visible chunks out to the splits in turn. Short sequences use fewer splits."""
        stage_keys, window = self._layout.stage_keys, self._heads.sliding_window
        first_key = jnp.maximum(self.queries.first_position - window + 1, 0) if window else 0
        self._first_chunk = lax.div(first_key, stage_keys)
        self._num_chunks = lax.div(self._last_key, stage_keys) + 1 - self._first_chunk
        min_chunks = ceil_div(self._layout.min_keys_per_split, stage_keys)
        self.split = split
        self.num_splits = jnp.minimum(unsigned_ceil_div(self._num_chunks, min_chunks), max_splits)

    def run_mainloop(self, rotated_queries: Ref | None) -> None:
        """Attends to the split's keys, and leaves each warp's partial results in shared memory.

        Without `rotated_queries` from the `rope` kernel, the block does that kernel's work first.
        """
        threads, layout = self._threads, self._layout
        warp = AttentionWarp(threads, layout, self.queries, self._shared)
        if rotated_queries is None:
            # The queries borrow the last stage, which is filled only after every warp has its own.
            last_stage = (layout.num_stages - 1) * layout.stage_words
            self._fused_rope(query_start=last_stage)
            threads.syncthreads()
            query_memory = self._shared
            query_starts = [last_stage + row * layout.row_words for row in warp.clamped_rows]
        else:
            query_memory = rotated_queries
            head_words = layout.heads.head_dim // 2
            query_starts = [self._index_in_step(row) * head_words for row in warp.clamped_rows]
        iterations = unsigned_ceil_div(self._num_chunks - self.split, self.num_splits)

        def first_key(iteration: Any) -> jax.Array:
            chunk = self._first_chunk + self.split + iteration * self.num_splits
            return chunk * layout.stage_keys

        def stage_start(iteration: Any) -> jax.Array:
            return lax.rem(iteration, layout.num_stages) * layout.stage_words

        def prefetch(iteration: jax.Array) -> None:
            @pl.when(iteration < iterations)
            def _() -> None:
                self._load_stage(first_key(iteration), stage_start(iteration))

            threads.cp_async_commit()  # even an empty group, since the waits count groups

        pl.loop(0, layout.num_stages - 1)(prefetch)
        q_fragments = warp.load_queries(query_memory, query_starts)

        def iterate(iteration: jax.Array, state: SoftmaxState) -> SoftmaxState:
            threads.cp_async_wait(pending=layout.num_stages - 2)
            threads.syncthreads()  # this stage is complete, and all warps have left the previous
            prefetch(iteration + layout.num_stages - 1)
            return warp.attend(
                q_fragments,
                state,
                first_key=first_key(iteration),
                stage_start=stage_start(iteration),
            )

        state = lax.fori_loop(0, iterations, iterate, warp.initial_state())
        threads.syncthreads()
        warp.store_partials(state)
        threads.syncthreads()

    def store_output(self, y: Ref, sinks: Ref, merged: MergedResult) -> None:
        """The epilogue: divides by the softmax's sum, and writes float16."""
        threads, heads = self._threads, self._heads
        query = self._index_in_step(merged.row)
        row_sum = merged.row_sum
        if sinks is not None:  # a sink acts as a key that is always visible and has no value
            sink = threads.load_float(sinks, lax.rem(query, heads.num_heads))
            row_sum += jnp.exp2(sink * math.log2(math.e) - merged.row_max)
        inverse_sum = 1 / row_sum
        outputs = [value * inverse_sum for value in merged.outputs]
        index = query * (heads.v_head_dim // 2) + (merged.feature >> 1)
        threads.store(y, index, floats_to_half2(threads, outputs), where=merged.is_valid)

    def _token_and_head(self, row: Word) -> tuple[Word, Word]:
        """The token and the query head of one of the block's queries."""
        queries, queries_per_kv = self.queries, self._heads.queries_per_kv
        query = queries.first + row
        token = queries.first_token + lax.div(query, queries_per_kv)
        head = queries.kv_head * queries_per_kv + lax.rem(query, queries_per_kv)
        return token, head

    def _index_in_step(self, row: Word) -> Word:
        """The index of one of the block's queries in an array [tokens * num_heads, ...]."""
        token, head = self._token_and_head(row)
        return token * self._heads.num_heads + head

    def _fused_rope(self, *, query_start: int) -> None:
        """Puts the rotated queries in shared memory, and the new keys and values in the KV cache.

        No block can wait for another. So each block that will read a new token writes all the new
        tokens that it can see, and several blocks may store the same bits.
        """
        threads, heads, queries = self._threads, self._heads, self.queries
        assert self._inputs.metadata.starts is not None
        first_new_position = self._inputs.metadata.starts[self._sequence]

        def is_in_this_split(position: jax.Array) -> jax.Array:
            chunk = lax.div(position, self._layout.stage_keys) - self._first_chunk
            return lax.rem(chunk, self.num_splits) == self.split

        last_position = self._position + queries.last_position - queries.first_position
        new_cache_rows = (last_position + 1 - first_new_position) * heads.planes
        if self._inputs.metadata.selection is None:
            # So few new tokens lie in at most two chunks, so it is enough to test both ends.
            reads_new = is_in_this_split(first_new_position) | is_in_this_split(last_position)
            new_cache_rows = jnp.where(reads_new, new_cache_rows, 0)
        # A job is one head of one token, for one warp: first the queries, then keys and values.
        num_jobs = queries.count
        if not self._inputs.metadata.read_only:
            num_jobs += new_cache_rows

        @pl.loop(0, unsigned_ceil_div(num_jobs, WARPS))
        def _(iteration: jax.Array) -> None:
            unclamped_job = iteration * WARPS + threads.warp()
            job = jnp.minimum(unclamped_job, num_jobs - 1)
            is_query = job < queries.count
            cache_row = job - queries.count
            query_token, query_head = self._token_and_head(job)
            first_new_token = queries.first_token + first_new_position - self._position
            kv_token = first_new_token + lax.div(cache_row, heads.planes)
            plane = lax.rem(cache_row, heads.planes)  # 0 for a key, and 1 for a value
            kv_head = heads.num_heads + plane * heads.num_kv_heads + queries.kv_head
            rope_one_head(
                threads,
                self._inputs,
                token=jnp.where(is_query, query_token, kv_token),
                head=jnp.where(is_query, query_head, kv_head),
                where=unclamped_job < num_jobs,
                queries=self._shared,
                query_start=query_start + job * self._layout.row_words,
            )

    def _key_locator(self, first_key: jax.Array) -> Callable[[Word], tuple[Any, Word]]:
        """A function from each thread's key of a chunk to its page and its offset in that."""
        metadata = self._inputs.metadata
        selection = metadata.selection
        if selection is None:
            page = metadata.page_table[self._sequence, lax.div(first_key, PAGE_SIZE)]
            return lambda key: (page, key & (PAGE_SIZE - 1))

        def locate_selected(key: Word) -> tuple[Word, Word]:
            row_start = self.queries.first_token * selection.shape[1]
            (slot,) = self._threads.load(selection, row_start + key)
            return lax.div(slot, PAGE_SIZE), slot & (PAGE_SIZE - 1)

        return locate_selected

    def _load_stage(self, first_key: jax.Array, stage_start: jax.Array) -> None:
        """Starts filling a stage with keys and values as float16. Eight threads share each key.

        A float16 cache is copied by `cp.async`. Any other type is converted through registers.
        """
        threads, layout, heads = self._threads, self._layout, self._heads
        cache = self._inputs.cache
        vector = threads.index() & 7  # of eight features
        locate = self._key_locator(first_key)
        is_float16 = cache.cache_type.dtype == "float16"

        def load_16_keys(i: jax.Array) -> None:
            key = 16 * i + (threads.index() >> 3)
            # The cache may hold NaN past the sequence's end, so its last key is repeated there.
            page, page_offset = locate(jnp.minimum(first_key + key, self._last_key))
            first_plane = (page * heads.num_kv_heads + self.queries.kv_head) * heads.planes
            pending_stores = []  # all loads go first, so that their latencies overlap
            for plane in range(heads.planes):
                plane_index = threads.per_thread(first_plane + plane)
                row = CacheRow(threads, cache, heads, plane=plane_index, page_offset=page_offset)
                row_in_stage = plane * layout.stage_keys + key
                index = stage_start + row_in_stage * layout.row_words + 4 * vector
                for offset in range(0, heads.head_dim, 64):
                    where = None
                    source_vector = vector
                    if offset + 64 > heads.head_dim:  # only 32 features are left
                        where = vector < 4
                        source_vector = vector & 3
                    feature = 8 * source_vector
                    if is_float16:
                        row.cp_async(feature, self._shared, index, offset=offset, where=where)
                    else:
                        pairs = row.read_half2(feature, offset=offset)
                        pending_stores.append((index + offset // 2, pairs, where))
            for index, pairs, where in pending_stores:
                threads.store(self._shared, index, pairs, where=where)

        stage_bits = heads.planes * layout.stage_keys * heads.head_dim * cache.cache_type.bits
        unroll = is_float16 or stage_bits <= _MAX_BITS_IN_REGISTERS
        pl.loop(0, layout.stage_keys // 16, unroll=unroll)(load_16_keys)
