"""The `attention` kernel: FlashAttention over the paged KV cache, for prefill and decode.

From qkv, float32 [tokens, (query heads + key heads + value heads) * head_dim], it computes causal
attention as float16 [tokens, num_heads * v_head_dim]. It covers grouped queries, sliding windows,
attention sinks, MLA's shared latent, quantized caches, and sparse attention's selected keys.

    grid    (tiles of one sequence's tokens, KV heads, blocks of queries * splits of the keys)
    block   takes queries that share a KV head. It streams keys and values through a pipeline in
            shared memory, and keeps an online softmax. See attention_block.py.
    warp    takes a part of the queries, the keys or the features. See attention_layout.py.

In decode, several blocks split a sequence's keys, as in Flash-Decoding, and the one that finishes
last merges their results. In the smallest steps the blocks also apply RoPE and write the KV cache,
so that a layer's attention is one launch. In larger steps the `rope` kernel does that first.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.gpu_sizes import DECODE_TOKENS, FUSED_ROPE_TOKENS, MAX_KV_SPLITS
from pallas_kernels.heads import PAGE_SIZE
from pallas_kernels.mosaic.attention_block import AttentionBlock
from pallas_kernels.mosaic.attention_layout import AttentionLayout
from pallas_kernels.mosaic.attention_merge import merge_partials
from pallas_kernels.mosaic.launch import KernelConfig, launch, shared_array, zeroed_counters
from pallas_kernels.mosaic.rope import AttentionInputs, rope_and_cache
from pallas_kernels.mosaic.threads import Ref
from pallas_kernels.operands import one_token_tiles


def attention(config: KernelConfig, inputs: AttentionInputs, sinks: jax.Array | None) -> jax.Array:
    """Returns the attention output, and adds the step's keys and values to `inputs.cache`."""
    if inputs.metadata.selection is not None:  # no two tokens share their keys
        inputs = replace(inputs, metadata=one_token_tiles(inputs.metadata))
    threads, heads, metadata = config.threads, inputs.heads, inputs.metadata
    num_tokens, num_tiles = len(inputs.qkv), len(metadata.tiles)
    layout = AttentionLayout.choose(config, heads, num_tokens)
    fuses_rope = (
        num_tokens <= FUSED_ROPE_TOKENS
        and metadata.starts is not None
        and metadata.horizons is None
    )
    rotated_queries = None if fuses_rope else rope_and_cache(threads, inputs)

    query_blocks = ceil_div(metadata.tile_tokens * heads.queries_per_kv, layout.block_queries)
    # The blocks of a *group* have the same queries, and differ in their split of the keys.
    num_groups = num_tiles * heads.num_kv_heads * query_blocks
    max_splits = 1
    if num_tokens <= DECODE_TOKENS:
        max_context = metadata.page_table.shape[1] * PAGE_SIZE
        if metadata.selection is not None:
            max_context = min(max_context, metadata.selection.shape[1])
        useful_splits = ceil_div(max_context, layout.min_keys_per_split)
        splits_to_fill_gpu = ceil_div(config.blocks_to_fill_gpu, num_groups)
        max_splits = min(splits_to_fill_gpu, useful_splits, MAX_KV_SPLITS)

    def body(refs: Any, y: Ref, workspace: Ref, shared: Ref) -> None:
        inputs, rotated_queries, sinks, counters = refs
        tile = num_tiles - 1 - lax.axis_index("tile")  # later tiles see more keys, so start first
        query_block_and_split = lax.axis_index("work")
        kv_head = lax.axis_index("head")
        query_block = lax.div(query_block_and_split, max_splits)
        block = AttentionBlock(
            threads, layout, inputs, shared, tile=tile, kv_head=kv_head, query_block=query_block
        )
        block.assign_split(lax.rem(query_block_and_split, max_splits), max_splits)
        group = (tile * heads.num_kv_heads + kv_head) * query_blocks + query_block

        merge = partial(merge_partials, threads, layout, num_queries=block.queries.count)
        merge_warps = partial(merge, shared, first_part=0, num_parts=layout.partials_per_query)
        store_output = partial(block.store_output, y, sinks)

        def finish_alone() -> None:
            merge_warps(store_output)

        def finish_with_other_splits() -> None:
            part = group * max_splits + block.split
            merge_warps(lambda merged: merged.store_partial(threads, layout, workspace, part))

            @pl.when(threads.is_last_block(counters, group, block.num_splits))
            def _() -> None:
                first_part = group * max_splits
                merge(workspace, store_output, first_part=first_part, num_parts=block.num_splits)

        @pl.when((block.queries.count > 0) & (block.split < block.num_splits))
        def _() -> None:
            block.run_mainloop(rotated_queries)
            if max_splits == 1:
                finish_alone()
            else:
                lax.cond(block.num_splits > 1, finish_with_other_splits, finish_alone)

    workspace_words = 1
    counters = None
    if max_splits > 1:
        workspace_words = num_groups * max_splits * layout.block_queries * layout.partial_words
        counters = zeroed_counters(num_groups)
    y, _workspace = launch(
        threads,
        body,
        "attention",
        (inputs, rotated_queries, sinks, counters),
        out_type=[
            jax.ShapeDtypeStruct((num_tokens, heads.num_heads * heads.v_head_dim), jnp.float16),
            jax.ShapeDtypeStruct((workspace_words,), jnp.float32),
        ],
        scratch_types=[shared_array(layout.shared_words)],
        grid={"tile": num_tiles, "head": heads.num_kv_heads, "work": query_blocks * max_splits},
    )
    return y
