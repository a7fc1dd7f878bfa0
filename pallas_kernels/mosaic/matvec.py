"""The `matvec` kernel: a quantized matmul for a few tokens, which is bound by memory bandwidth.

It computes a `Projection` of x [tokens, columns] by matrices [rows, columns], giving [tokens,
rows]. The RMS norm, the biases, the gated activation and the residual are all fused in.

    grid    (groups of up to four tokens, splits of the columns, tiles of 16 rows)
    block   takes only 16 rows, so that small matrices still fill the GPU. It first norms its
            columns of x into shared memory, as float16.
    warp    takes a quarter of the block's columns. It streams its weights into registers,
            dequantizes them there, and multiplies with `mma`, the tokens being the 8-wide side.
            One token alone takes a cheaper way; see group_sums.py.

The warps' sums meet in shared memory, where thread 16 * token + row runs the epilogue. If the rows
give too few blocks, split-K divides the columns among several.

With experts, a group is one (token, expert) pair, so a block reads only that expert's weights. The
weighted sum over a token's experts then uses the split-K reduction, with an expert as each split.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.fragments import TILE_ROWS
from pallas_kernels.gpu_sizes import MATVEC_TOKENS, MAX_SPLIT_K, THREADS, WARPS
from pallas_kernels.mosaic.activations import Activations, RowReader, SharedActivations
from pallas_kernels.mosaic.launch import KernelConfig, launch, shared_array
from pallas_kernels.mosaic.loops import block_strided_loop
from pallas_kernels.mosaic.matvec_mainloop import ColumnPartition, MatvecMainloop
from pallas_kernels.mosaic.projection import (
    Projection,
    Segment,
    apply_scales_and_biases,
    dispatch_on_segment,
)
from pallas_kernels.mosaic.split_k import SplitK
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float, as_word

# Shared memory for the warps' sums: [gate or up, 8 tokens * 16 rows, warp].
_WARP_SUM_WORDS = 2 * THREADS * WARPS


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExpertChoices:
    """Each token uses `top_k` matrices of a stack. x has a row for each token, or for each pair."""

    top_k: int = field(metadata={"static": True})
    routes: jax.Array | None = None  # int32 [tokens, top_k]; without them, choice i is matrix i
    weights: jax.Array | None = None  # float32 [tokens, top_k]; with them, the results are summed


@dataclass(frozen=True)
class _Group:
    """What a block multiplies: several tokens by one matrix, or one token by one of its experts."""

    first_token: jax.Array
    x_row: jax.Array
    y_row: jax.Array
    choice: Any = 0  # which of the token's top_k
    expert: Any = 0
    is_present: Any = True  # false if the expert is on another device, or the token is padding

    @classmethod
    def for_pair(
        cls, pair: jax.Array, projection: Projection, choices: ExpertChoices, num_pairs: int
    ) -> _Group:
        token = lax.div(pair, choices.top_k)
        choice = lax.rem(pair, choices.top_k)
        x_row = lax.div(pair, num_pairs // projection.x.values.shape[0])
        y_row = pair if choices.weights is None else token
        if choices.routes is None:
            return cls(token, x_row, y_row, choice=choice, expert=choice)
        expert = choices.routes[token, choice]
        num_local_experts = projection.linears[0].matrix.shape[0]
        is_present = (token < projection.live[0]) & (expert < num_local_experts)
        expert = jnp.where(is_present, expert, 0)
        return cls(token, x_row, y_row, choice=choice, expert=expert, is_present=is_present)


def fits_shared_memory(config: KernelConfig, projection: Projection, block_tokens: int) -> bool:
    """Whether a block can stage so many whole rows of x."""
    x_words = ColumnPartition.choose(config, projection, block_tokens, max_splits=1).shared_words
    return x_words + _WARP_SUM_WORDS <= config.max_shared_words


def matvec(
    config: KernelConfig, projection: Projection, choices: ExpertChoices | None = None
) -> jax.Array:
    """Returns [tokens, output_size], or [tokens, top_k, output_size] for unweighted choices."""
    threads = config.threads
    x_rows = len(projection.x.values)
    row_blocks = projection.num_row_blocks(TILE_ROWS)
    is_routed = choices is not None and choices.routes is not None
    sums_experts = choices is not None and choices.weights is not None
    if choices:
        num_tokens = x_rows // choices.top_k if choices.routes is None else len(choices.routes)
        block_tokens = 1
        num_groups = num_tokens * choices.top_k
        max_splits = 1
    else:
        num_tokens = x_rows
        block_tokens = min(num_tokens, MATVEC_TOKENS)
        num_groups = ceil_div(num_tokens, block_tokens)
        splits_to_fill_gpu = config.blocks_to_fill_gpu // (num_groups * row_blocks)
        max_splits = max(1, min(splits_to_fill_gpu, MAX_SPLIT_K))
    partition = ColumnPartition.choose(config, projection, block_tokens, max_splits)
    if choices and sums_experts:
        split_k = SplitK(num_tokens * row_blocks, num_splits=choices.top_k, values_per_thread=1)
    else:
        split_k = SplitK(
            num_groups * row_blocks,
            num_splits=partition.num_splits,
            values_per_thread=projection.matrices_per_segment,
        )
    x_scale = projection.x.float16_scale

    def body(refs: Any, y: Ref, workspace: Ref, shared_x: Ref, warp_sums: Ref) -> None:
        projection, codebooks, choices, counters = refs
        group_index, split, row_block = map(lax.axis_index, ("group", "split", "rows"))
        staged_x = SharedActivations(
            threads, shared_x, num_tokens=block_tokens, row_words=partition.block_columns // 2
        )
        reduce_splits = partial(split_k.reduce, threads, workspace=workspace, counters=counters)
        if projection.x.norm and config.tile.prefetch:
            # Once x is there, the norm's weights are needed at once, and no cache still has them.
            is_first = (threads.index() == 0) & (threads.per_thread(row_block) == 0)
            threads.prefetch_l2(projection.x.norm.weight, 0, projection.x.columns, is_first)
        if is_routed:  # the previous kernel decides which weights to load
            threads.wait_for_previous_kernel()
        if choices:
            group = _Group.for_pair(group_index, projection, choices, num_groups)
        else:
            first_token = group_index * block_tokens
            group = _Group(first_token, x_row=first_token, y_row=first_token)

        def start_segment(segment: Segment, row_tile: jax.Array) -> None:
            first_column = split * partition.block_columns
            mainloop = MatvecMainloop(
                config, segment.loaders, partition, row_tile=row_tile, first_column=first_column
            )
            if not is_routed:
                threads.wait_for_previous_kernel()
            if block_tokens == 1 and (is_routed or num_groups == 1):
                # It has no padding to skip, and reading `live` would delay the loads of x.
                multiply(segment, mainloop, live_tokens=1)
                return
            remaining_tokens = jnp.minimum(projection.live[0], num_tokens) - group.first_token
            live_tokens = jnp.minimum(remaining_tokens, block_tokens)
            # A lone group is never padding, and a branch would delay its first weight loads.
            has_work = num_groups == 1 or live_tokens > 0
            pl.when(has_work)(partial(multiply, segment, mainloop, live_tokens))

        def multiply(segment: Segment, mainloop: MatvecMainloop, live_tokens: Any) -> None:
            # The epilogue's loads are issued first, so that the main loop hides their latency.
            token = threads.index() >> 4
            row = mainloop.row_tile * TILE_ROWS + (threads.index() & 15)
            factors = segment.load_scales_and_biases(row, x_scale)
            output = segment.prepare_output(group.y_row + token, row, token < live_tokens)

            _stage_activations(
                staged_x,
                projection.x,
                first_row=group.x_row,
                num_rows=live_tokens,
                first_column=mainloop.first_column,
                norm_scratch=warp_sums,
            )
            accs = mainloop.run(staged_x, is_needed=group.is_present if sums_experts else True)
            sums = _sum_over_warps(threads, accs, warp_sums)

            def epilogue(totals: Sequence[jax.Array]) -> None:
                segment.store(y, output, apply_scales_and_biases(factors, totals))

            if sums_experts:
                (product,) = apply_scales_and_biases(factors, sums)
                weighted = product * threads.load_float(choices.weights, group_index)
                reduce_splits(
                    [jnp.where(threads.per_thread(group.is_present, bool), weighted, 0)],
                    partial(segment.store, y, output),
                    tile=group.first_token * row_blocks + row_block,
                    split=group.choice,
                )
            else:
                tile = group_index * row_blocks + row_block
                reduce_splits(sums, epilogue, tile=tile, split=split)

        # The block of an absent expert has nothing to do, unless a weighted sum waits for its zero.
        @pl.when(group.first_token < projection.live[0] if sums_experts else group.is_present)
        def _() -> None:
            dispatch_on_segment(
                threads,
                projection,
                codebooks,
                start_segment,
                expert=group.expert,
                row_block=row_block,
                block_rows=TILE_ROWS,
            )

    if choices and not sums_experts:
        output_type = projection.output_type(num_tokens, choices.top_k)
    else:
        output_type = projection.output_type(num_tokens)
    y, _workspace = launch(
        threads,
        body,
        "matvec",
        (projection, projection.codebooks(), choices, split_k.counters()),
        out_type=[output_type, split_k.workspace_type()],
        scratch_types=[
            shared_array(partition.shared_words),
            shared_array(_WARP_SUM_WORDS),
        ],
        grid={"group": num_groups, "split": partition.num_splits, "rows": row_blocks},
        body_waits=True,
    )
    return y


def _stage_activations(
    staged_x: SharedActivations,
    x: Activations,
    *,
    first_row: Any,
    num_rows: Any,
    first_column: Any,
    norm_scratch: Ref,
) -> None:
    """Norms the block's columns of x, and copies them to shared memory as float16."""
    threads = staged_x.threads
    first_vector = first_column >> 3

    @pl.loop(0, num_rows)
    def _(token: jax.Array) -> None:
        reader = RowReader(threads, x, first_row + token, scratch=norm_scratch, scratch_slot=token)

        def read(vector: Word) -> list[Word]:
            return reader.read_half2(first_vector + vector)

        block_strided_loop(threads, staged_x.row_words // 4, read, partial(staged_x.write, token))

    threads.syncthreads()


def _sum_over_warps(threads: Threads, accs: list[list[jax.Array]], warp_sums: Ref) -> list[Any]:
    """Adds up the warps' `mma` results. Thread 16 * token + row gets that sum for each matrix."""
    thread = threads.index()
    # A thread's first register holds token 2 * lane_in_quad and row `quad`.
    first_element = (thread & 3) * 2 * TILE_ROWS + (thread >> 2 & 7)
    first_index = first_element * WARPS + (thread >> 5)
    for matrix, acc in enumerate(accs):
        for register, value in enumerate(acc):
            row_half, token = divmod(register, 2)
            offset = (matrix * THREADS + token * TILE_ROWS + row_half * 8) * WARPS
            threads.store(warp_sums, first_index + offset, [as_word(value)])
    threads.syncthreads()
    sums = []
    for matrix in range(len(accs)):
        words = threads.load(warp_sums, (matrix * THREADS + thread) * WARPS, WARPS)
        sums.append(sum(as_float(word) for word in words))
    return sums
