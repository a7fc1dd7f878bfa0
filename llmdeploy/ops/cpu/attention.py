"""The attention kernel: head norms, RoPE, the KV cache write, and flash attention over pages.

It runs up to three parallel loops, with a barrier after each:

1. A task for each query tile and KV head writes the new keys and values to the cache.
2. A task for each query tile and KV head takes its queries through that sequence's pages. Latent
   attention has one KV head with many query heads, so its queries are cut into *slices*, each a
   task. If the tasks are too few for the threads, as in decode, the pages are also cut into
   *splits*, each a task (split-KV, or flash decoding).
3. If there are splits, a task for each slice merges their partial results.

In sparse attention, each 64 of a token's selected keys take the place of a page.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.codegen import (
    F32,
    F32_BYTES,
    I32,
    I32_BYTES,
    Function,
    Operand,
    Value,
    vector,
)
from llmdeploy.ops.cpu.handler import Buffers, Handler
from llmdeploy.ops.cpu.kv_page import FloatPage, KVPage, is_read_in_place
from llmdeploy.ops.cpu.latent_page import LatentPage, gather_latents
from llmdeploy.ops.cpu.online_softmax import INITIAL_MAX, AttendPage, QueryState
from llmdeploy.ops.cpu.query_tiles import (
    QuerySlice,
    QueryTile,
    load_first_tile_position,
    load_num_tiles,
)
from llmdeploy.ops.cpu.sizes import (
    SPLIT_KV_TASKS_PER_THREAD,
    TILE_QUERIES,
    query_state_bytes,
    split_kv_scratch_bytes,
)
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.heads import PAGE_SIZE, CacheType, Heads

_LATENT_HEADS_PER_SLICE = 32
_MIN_PAGES_PER_SPLIT = 4
_NO_WINDOW = 1 << 40  # longer than any sequence


def apply_rope(buffers: Buffers, heads: Heads, token: Value, x: Value) -> Value:
    row = token * (F32_BYTES * heads.head_dim)
    cos, sin = (x.fn.load(buffers[name] + row, x.type) for name in ("cos", "sin"))
    return x * cos + x.shuffle(heads.rope_partners) * sin


@dataclass(frozen=True)
class Attention(Handler):
    """The kernel behind `Ops.attend`. It updates the cache's data and scales in place."""

    heads: Heads
    cache_type: CacheType
    pages_per_sequence: int  # the length of a row of the page table
    epsilon: float  # of the head norms, if there are any
    read_only: bool = False  # as in `AttentionMetadata`
    top_k: int = 0  # the length of a row of the selection, if there is one

    @property
    def outputs(self) -> tuple[str, ...]:
        names = ("y", "split_states")
        if self.read_only:
            return names
        return (*names, "data", "scales") if self.cache_type.quantized else (*names, "data")

    @property
    def split_states_bytes(self) -> int:
        return split_kv_scratch_bytes(self.threads, self.heads.head_dim, self._task_queries)

    @property
    def _num_slices(self) -> int:
        if not self.heads.latent_dim:
            return 1
        return ceil_div(self.heads.queries_per_kv, _LATENT_HEADS_PER_SLICE)

    @property
    def _task_queries(self) -> int:
        """The most queries that a task can have."""
        return ceil_div(max(TILE_QUERIES, self.heads.queries_per_kv), self._num_slices)

    @property
    def _task_state_bytes(self) -> int:
        return self._task_queries * query_state_bytes(self.heads.head_dim)

    @property
    def _attend_page(self) -> AttendPage:
        heads = self.heads
        in_place = is_read_in_place(heads, self.cache_type)
        return AttendPage(
            self.isa,
            head_dim=heads.head_dim,
            v_head_dim=heads.v_head_dim,
            sliding_window=heads.sliding_window,
            encoding=self.cache_type.dtype if in_place else "float32",
            cache_bits=self.cache_type.bits,
            planes=heads.planes,
        )

    def requires(self) -> Iterable[jit.Unit]:
        return (*super().requires(), self._attend_page)

    def emit_body(self, fn: Function, buffers: Buffers) -> None:
        num_tasks = load_num_tiles(buffers) * self.heads.num_kv_heads
        if not self.read_only:
            self.parallel_for(buffers, self._write_cache, num_tasks)
        num_splits = self._num_splits(buffers)
        self.parallel_for(buffers, self._attend, num_tasks * self._num_slices * num_splits)
        with fn.when(num_splits > 1):
            self.parallel_for(buffers, self._merge_splits, num_tasks * self._num_slices)

    def _num_splits(self, buffers: Buffers) -> Value:
        """Into how many parts the keys are cut, so that a few long tiles keep every thread busy.

        The first tile's length stands for that of all.
        """
        tasks_per_tile = self.heads.num_kv_heads * self._num_slices
        num_tasks = (load_num_tiles(buffers) * tasks_per_tile).at_least(1)
        position = load_first_tile_position(buffers)
        num_keys = position.at_most(self.heads.sliding_window or _NO_WINDOW)
        is_uneven = (num_tasks % self.threads).not_equals(0)
        target_tasks = SPLIT_KV_TASKS_PER_THREAD * self.threads
        num_splits = is_uneven.select((num_tasks + (target_tasks - 1)) // num_tasks, 1)
        return num_splits.at_most(num_keys // (PAGE_SIZE * _MIN_PAGES_PER_SPLIT)).at_least(1)

    def _load_head(
        self, buffers: Buffers, token: Value, head: Value, role: Literal["query", "key", "value"]
    ) -> Value:
        """Loads one head of a token from qkv, and applies its norm and RoPE."""
        fn = token.fn
        heads = self.heads
        floats = vector(F32, heads.head_dim)
        head_bytes = F32_BYTES * heads.head_dim
        first_heads = {
            "query": 0,
            "key": heads.num_heads,
            "value": heads.num_heads + heads.num_kv_heads,
        }
        heads_per_token = heads.num_heads
        if not self.read_only:
            heads_per_token += heads.planes * heads.num_kv_heads
        index = token * heads_per_token + head + first_heads[role]
        x = fn.load(buffers["qkv"] + index * head_bytes, floats)
        if "key_norm" in buffers and (role != "value" or heads.normed_values):
            x *= 1.0 / ((x * x).sum() / heads.head_dim + self.epsilon).apply("sqrt")
            if role != "value":
                x *= fn.load(buffers[f"{role}_norm"], floats)
        return x if role == "value" else apply_rope(buffers, heads, token, x)

    def _write_cache(self, fn: Function, buffers: Buffers, task: Value) -> None:
        tile = QueryTile.load(buffers, task)
        with fn.loop(tile.first_token + tile.num_tokens, start=tile.first_token) as token:
            slot = fn.load_int32(buffers["slots"], token)
            rows = [self._load_head(buffers, token, tile.kv_head, "key")]
            if not self.heads.latent_dim:
                rows.append(self._load_head(buffers, token, tile.kv_head, "value"))
            self._page(buffers, slot // PAGE_SIZE, tile.kv_head).write(slot % PAGE_SIZE, rows)

    def _page(self, buffers: Buffers, page: Value, kv_head: Value) -> KVPage:
        kind = LatentPage if self.heads.latent_dim else KVPage
        return kind(buffers, self.heads, self.cache_type, page=page, kv_head=kv_head)

    def _read_page(
        self, buffers: Buffers, tile: QueryTile, index: Value, next_index: Value
    ) -> tuple[FloatPage, Value]:
        """The tile's page `index`, and the address from which to prefetch meanwhile."""
        fn = index.fn
        page_table = buffers["pages"] + tile.sequence * (I32_BYTES * self.pages_per_sequence)
        page, next_page = (fn.load_int32(page_table, i) for i in (index, next_index))
        next_address = self._page(buffers, next_page, tile.kv_head).address
        if not self.heads.latent_dim:
            return self._page(buffers, page, tile.kv_head).as_floats(), next_address

        def slot_of(key: Value) -> Value:
            if not self.top_k:
                return page * PAGE_SIZE + key
            column = (index * PAGE_SIZE + key).at_most(tile.position)
            return fn.load_int32(buffers["selection"], tile.first_token * self.top_k + column)

        floats = gather_latents(
            buffers,
            self.heads,
            self.cache_type,
            lanes=self.isa.lanes,
            kv_head=tile.kv_head,
            slot_of=slot_of,
            prefetch=(tile.position >= self.top_k - 1) if self.top_k else None,
        )
        if self.top_k:  # scattered keys are prefetched one by one, and not as a page
            next_address = (tile.position < self.top_k - 1).select(next_address, floats.keys)
        return floats, next_address

    def _attend(self, fn: Function, buffers: Buffers, task: Value) -> None:
        heads = self.heads
        num_splits = self._num_splits(buffers)
        slice_index = task // num_splits
        split = task % num_splits
        tile = QueryTile.load(buffers, slice_index // self._num_slices)
        queries = QuerySlice(buffers, heads, slice_index, self._num_slices)
        split_states = buffers["split_states"] + task * self._task_state_bytes
        states = (num_splits > 1).select(split_states, fn.stack(self._task_state_bytes))
        horizon: Operand = 0
        if "horizons" in buffers:
            horizon = fn.load_int32(buffers["horizons"], tile.sequence)
        self._initialize_states(buffers, states, tile, queries, horizon=horizon, split=split)

        first_page: Operand = 0
        if heads.sliding_window:
            first_page = (tile.position - (heads.sliding_window - 1)).at_least(0) // PAGE_SIZE
        last_page = self._last_visible(tile.position + tile.num_tokens - 1, horizon) // PAGE_SIZE
        split_start, split_end = (
            (last_page + 1 - first_page) * (split + i) // num_splits + first_page for i in (0, 1)
        )
        with fn.loop(split_end, start=split_start) as index:
            floats, upcoming = self._read_page(buffers, tile, index, (index + 1).at_most(last_page))
            page_arguments = (floats.keys, floats.values, index * PAGE_SIZE, upcoming)
            fn.call(self._attend_page.symbol, states, queries.num_queries, *page_arguments)
        with fn.when(num_splits.equals(1)):
            self._write_output(buffers, slice_index, states, num_splits=1)

    def _last_visible(self, position: Value, horizon: Operand) -> Value:
        last = position.at_least(horizon)
        if self.heads.symmetric_window:
            return last.at_most(position + (self.heads.sliding_window - 1))
        return last

    def _initialize_states(
        self,
        buffers: Buffers,
        states: Value,
        tile: QueryTile,
        queries: QuerySlice,
        *,
        horizon: Operand,
        split: Value,
    ) -> None:
        fn = states.fn
        heads = self.heads
        sums = vector(F32, self.isa.lanes)
        with fn.loop(queries.num_queries) as i:
            state = QueryState.in_array(states, i, heads.head_dim)
            offset = queries.token_offset(i)
            head = queries.query_head(i)
            query = self._load_head(buffers, tile.first_token + offset, head, "query")
            fn.store(state.query, query * heads.scale)
            fn.store(state.output, fn.constant(vector(F32, heads.v_head_dim), 0))
            fn.store(state.weight_sums, fn.constant(sums, 0))
            fn.store(state.max_score, fn.constant(F32, INITIAL_MAX))
            fn.store(state.position, (tile.position + offset).to(I32))
            fn.store(
                state.last_visible, self._last_visible(tile.position + offset, horizon).to(I32)
            )
            if "sinks" in buffers:
                # A sink is the score of a key without a value. Only the first split counts it.
                with fn.when(split.equals(0)):
                    fn.store(state.weight_sums, fn.constant(sums, 1 / self.isa.lanes))
                    fn.store(state.max_score, fn.load(buffers["sinks"] + F32_BYTES * head, F32))

    def _merge_splits(self, fn: Function, buffers: Buffers, slice_index: Value) -> None:
        num_splits = self._num_splits(buffers)
        states = buffers["split_states"] + slice_index * num_splits * self._task_state_bytes
        self._write_output(buffers, slice_index, states, num_splits)

    def _write_output(
        self, buffers: Buffers, slice_index: Value, states: Value, num_splits: Operand
    ) -> None:
        """Brings a slice's splits to a common maximum, adds and normalizes them, and stores y."""
        fn = states.fn
        heads = self.heads
        tile = QueryTile.load(buffers, slice_index // self._num_slices)
        queries = QuerySlice(buffers, heads, slice_index, self._num_slices)
        floats = vector(F32, heads.v_head_dim)
        sums = vector(F32, self.isa.lanes)

        def state_of(split: Value, query: Value) -> QueryState:
            split_states = states + split * self._task_state_bytes
            return QueryState.in_array(split_states, query, heads.head_dim)

        with fn.loop(queries.num_queries) as i:
            max_score = fn.variable(F32, INITIAL_MAX)
            weight_sums = fn.variable(sums)
            output = fn.variable(floats)
            with fn.loop(num_splits) as split:
                state = state_of(split, i)
                max_score.set(max_score.get().at_least(fn.load(state.max_score, F32)))
            with fn.loop(num_splits) as split:
                state = state_of(split, i)
                rescale = (fn.load(state.max_score, F32) - max_score.get()).exp()
                weight_sums.add(fn.load(state.weight_sums, sums) * rescale)
                output.add(fn.load(state.output, floats) * rescale)
            offset = queries.token_offset(i)
            head = queries.query_head(i)
            y_head = (tile.first_token + offset) * heads.num_heads + head
            y_offset = y_head * (F32_BYTES * heads.v_head_dim)
            fn.store(buffers["y"] + y_offset, output.get() * (1.0 / weight_sums.get().sum()))
