"""The `mma`, `mma_int8` and `wgmma` kernels: a quantized matmul for many tokens, or for experts.

They compute a `Projection` of x [tokens, columns] by matrices [rows, columns], giving [tokens,
rows]. For experts it is a grouped matmul: each tile of tokens takes its own matrix from a stack.
The `round_rows` kernel runs first, to norm x and round it to float16 or int8.

    grid    (splits of the columns, blocks of rows, tiles of tokens)
    block   takes 64 or 128 weight rows and 8 to 128 tokens. With a gate, it takes the same 64
            rows of both matrices. Its warps share the activations through shared memory.
    warp    takes 16 of each 64 rows, for all the block's tokens. It loads its weights straight
            into registers, one loop iteration ahead, and dequantizes them there.

The weights are the A operand and the tokens the B operand, so a tile can have as few as 8 tokens.
If the tiles would leave SMs idle, split-K divides the columns among several blocks.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.fragments import K_STEP, TILE_ROWS
from pallas_kernels.gpu_sizes import MAX_SPLIT_K, WARPS, largest_divisor
from pallas_kernels.mosaic.launch import KernelConfig, launch
from pallas_kernels.mosaic.matmul_mainloop import BlockWork, MmaMainloop, WeightTile, WgmmaMainloop
from pallas_kernels.mosaic.projection import (
    Projection,
    Segment,
    apply_scales_and_biases,
    common_record_columns,
    dispatch_on_segment,
)
from pallas_kernels.mosaic.split_k import SplitK
from pallas_kernels.mosaic.threads import Ref, Word
from pallas_kernels.mosaic.token_tiles import DenseTiling, ExpertTiling, TokenTile
from pallas_kernels.operands import Linear
from pallas_kernels.tiles import uses_wgmma

_WARPGROUP_ROWS = WARPS * TILE_ROWS
_EPILOGUE_TOKENS = 16  # stored at once; with more, their addresses and residuals spill registers


def matmul(
    config: KernelConfig, projection: Projection, tiling: DenseTiling | ExpertTiling
) -> jax.Array:
    """Returns [tiling.num_output_rows, output_size]."""
    threads, tile = config.threads, config.tile
    x = tiling.round_activations(config, projection.x, projection.live)
    projection = replace(projection, x=x)
    columns = x.columns // tiling.num_heads if isinstance(tiling, DenseTiling) else x.columns

    block_rows = _WARPGROUP_ROWS if projection.matrices_per_segment == 2 else tile.rows
    row_tiles_per_warp = block_rows // _WARPGROUP_ROWS
    accumulators_per_warp = projection.matrices_per_segment * row_tiles_per_warp
    row_blocks = projection.num_row_blocks(block_rows)
    token_tiles = tiling.num_tiles(tile.tokens)
    splits_to_fill_gpu = ceil_div(config.blocks_to_fill_gpu, row_blocks * token_tiles)
    num_splits = largest_divisor(
        columns // projection.record_columns, min(splits_to_fill_gpu, MAX_SPLIT_K)
    )
    block_columns = columns // num_splits
    split_k = SplitK(
        num_tiles=row_blocks * token_tiles,
        num_splits=num_splits,
        values_per_thread=accumulators_per_warp * tile.tokens // 2,
    )
    mainloop_type = WgmmaMainloop if uses_wgmma(config.architecture, tile) else MmaMainloop

    def body(refs: Any, y: Ref, workspace: Ref, *scratch: Ref) -> None:
        projection, codebooks, tiling, counters = refs
        tile_index, split, row_block = map(lax.axis_index, ("tokens", "split", "rows"))
        tokens = tiling.token_tile(threads, tile_index, tile.tokens, projection.live)

        def compute(segment: Segment, first_row_tile: jax.Array) -> None:
            row_tiles = [
                first_row_tile + threads.warp() + WARPS * i for i in range(row_tiles_per_warp)
            ]
            linears = [loader.linear for loader in segment.loaders]
            iteration_columns = _iteration_columns(config, linears, block_columns)
            work = BlockWork(
                x=projection.x,
                x_row=tokens.x_row,
                x_column=tokens.head * columns + split * block_columns,
                weight_tiles=[WeightTile(*pair) for pair in product(segment.loaders, row_tiles)],
                weight_column=split * block_columns,
                iterations=block_columns // iteration_columns,
                iteration_columns=iteration_columns,
            )
            accs = mainloop_type(config, work, scratch).run()
            split_k.reduce(
                threads,
                [register for acc in accs for register in acc],
                partial(_epilogue, y=y, segment=segment, tokens=tokens, row_tiles=row_tiles),
                tile=tile_index * row_blocks + row_block,
                split=split,
                workspace=workspace,
                counters=counters,
            )

        @pl.when(tokens.first_row < tokens.end_row)
        def _() -> None:
            dispatch_on_segment(
                threads,
                projection,
                codebooks,
                compute,
                expert=tokens.expert,
                row_block=row_block,
                block_rows=block_rows,
            )

    # Blocks that run together should share the larger operand, so that it is read from memory only
    # once. That is the weights of a dense matrix, and the activations of an expert's tile.
    is_stack = len(projection.linears[0].matrix.shape) > 2
    if is_stack:
        grid = {"tokens": token_tiles, "split": num_splits, "rows": row_blocks}
    else:
        grid = {"split": num_splits, "rows": row_blocks, "tokens": token_tiles}
    # A segment has either all of the matrices or one, and the shared memory must suit each.
    segments = [projection.linears, *([linear] for linear in projection.linears)]
    loop_sizes = [_iteration_columns(config, linears, block_columns) for linears in segments]
    y, _workspace = launch(
        threads,
        body,
        _kernel_name(config),
        (projection, projection.codebooks(), tiling, split_k.counters()),
        out_type=[projection.output_type(tiling.num_output_rows), split_k.workspace_type()],
        scratch_types=mainloop_type.scratch_types(config, x, loop_sizes),
        grid=grid,
    )
    return y


def _kernel_name(config: KernelConfig) -> str:
    if uses_wgmma(config.architecture, config.tile):
        return "wgmma"
    return "mma_int8" if config.tile.int8 else "mma"


def _iteration_columns(config: KernelConfig, linears: Sequence[Linear], block_columns: int) -> int:
    """The columns in one iteration of the main loop: whole records, which divide the block's.

    A weight type with shorter records can take shorter iterations, and so fewer registers.
    """
    tile = config.tile
    record_columns = common_record_columns(linears)
    num_records = largest_divisor(block_columns // record_columns, tile.columns // record_columns)
    columns = num_records * record_columns
    if uses_wgmma(config.architecture, tile) and columns == K_STEP and tile.columns > K_STEP:
        # Dequantizing overlaps with `wgmma` only within an iteration, so prefer several k-steps.
        for k_steps in (2, 3):
            if block_columns // K_STEP % k_steps == 0:
                return k_steps * K_STEP
    return columns


def _epilogue(
    sums: Sequence[jax.Array], *, y: Ref, segment: Segment, tokens: TokenTile, row_tiles: list[Word]
) -> None:
    """Writes a block's results. `sums` is a flat [matrix, row tile, eight tokens, register]."""
    threads = segment.threads
    registers_per_matrix = len(sums) // len(segment.loaders)
    registers_per_tile = registers_per_matrix // len(row_tiles)
    tile_tokens = 2 * registers_per_tile
    # The thread's weight rows, by the first register that holds a sum of each.
    rows = {
        i * registers_per_tile + 2 * row_half: row_tile * TILE_ROWS + row_half * 8 + threads.quad()
        for (i, row_tile), row_half in product(enumerate(row_tiles), range(2))
    }
    factors = {
        first_register: segment.load_scales_and_biases(row, segment.projection.x.scale)
        for first_register, row in rows.items()
    }

    def store_tokens(first_token: int) -> None:
        end_token = min(first_token + _EPILOGUE_TOKENS, tile_tokens)
        pending = []
        for octet_start, token_in_pair in product(range(first_token, end_token, 8), range(2)):
            x_row = tokens.x_row + octet_start + threads.lane_in_quad() * 2 + token_in_pair
            y_row = tokens.find_y_row(x_row)
            is_valid = (x_row >= tokens.first_row) & (x_row < tokens.end_row)
            for first_register, row in rows.items():
                register = first_register + octet_start // 2 + token_in_pair
                accs = sums[register::registers_per_matrix]
                products = apply_scales_and_biases(factors[first_register], accs)
                pending.append((segment.prepare_output(y_row, row, is_valid), products))
        for output, products in pending:
            segment.store(y, output, products)

    for first_token in range(0, tile_tokens, _EPILOGUE_TOKENS):
        pl.when(tokens.x_row + first_token < tokens.end_row)(partial(store_tokens, first_token))
