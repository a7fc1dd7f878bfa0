"""Sizes and limits of the Mosaic GPU kernels, which the planner reads too. Imports no JAX."""

# Every kernel runs blocks of one warpgroup.
WARP_SIZE = 32
WARPS = 4
THREADS = WARP_SIZE * WARPS

# The number of tokens in a step selects the kernel.
MATVEC_TOKENS = 4  # up to this many, a matmul uses the `matvec` kernel
DECODE_TOKENS = 64  # up to this many, attention splits a sequence's keys over warps and blocks
FUSED_ROPE_TOKENS = 16  # up to this many, attention also applies RoPE and writes the KV cache
GEMM_BATCH = 128  # smaller batches are memory-bound, and never take the dequantize + cuBLAS route

MAX_KV_SPLITS = 32  # blocks that share one sequence's keys in decode
MAX_SPLIT_K = 8  # blocks that share a matmul's columns
MAX_DEQUANTIZED_BYTES = 1 << 30  # of float16 weights that the cuBLAS route may write at once

# A matmul block takes a tile of tokens, so the weights are read and dequantized once for each tile.
MAX_TILE_TOKENS = 128
TYPICAL_TILE_TOKENS = 96  # the default in prefill for Q4_K and Q8_0 on sm_90; see tiles.toml
TILE_TOKEN_CHOICES = (8, 16, 32, 64, TYPICAL_TILE_TOKENS, MAX_TILE_TOKENS)

# With these multiples, a model's sizes suit every kernel.
COLUMN_MULTIPLE = 1  # matrices of any width are padded with zeros
HEAD_DIM_MULTIPLE = 32  # also of a delta net's heads
MAX_HEAD_DIM_PER_WARP = 128  # one warp's registers cannot hold a larger head's queries and outputs
V_HEAD_DIM_MULTIPLE = 16 * WARPS  # the warps share out a large head in runs of 16 features
ROTARY_DIM_MULTIPLE = 4  # a thread rotates two neighbouring features, which must lie in one half

# The kernels index with unsigned 32-bit integers, and their smallest element has two bytes.
MAX_ARRAY_BYTES = 8 << 30

# The bytes of shared memory that one block may ask for. Other architectures get the smallest limit.
_SHARED_MEMORY = {"sm_80": 163 << 10, "sm_90": 227 << 10, "sm_100": 227 << 10}
_MIN_SHARED_MEMORY = 99 << 10

_MIN_ESTIMATED_EXPERT_TILE = 16  # tokens


def shared_memory(architecture: str) -> int:
    return _SHARED_MEMORY.get(architecture, _MIN_SHARED_MEMORY)


def is_hopper_or_later(architecture: str) -> bool:
    """These architectures have programmatic dependent launch and the bulk prefetch into L2."""
    return int(architecture.removeprefix("sm_")) >= 90


def largest_divisor(number: int, limit: int) -> int:
    """The largest divisor of `number` that does not exceed `limit`, and at least 1."""
    return max(n for n in range(1, max(limit, 1) + 1) if number % n == 0)


def dequantized_weight_bytes(tokens: int, weights: int, limit: int) -> int:
    """The bytes that the cuBLAS route needs for so many dequantized weights.

    The result is 0 where that route cannot be used: the step is too small, or the bytes would
    exceed `limit`.
    """
    float16_bytes = 2 * weights
    if tokens > GEMM_BATCH // 2 and float16_bytes <= limit:
        return float16_bytes
    return 0


def estimated_sorted_rows(num_experts: int, num_pairs: int) -> int:
    """The rows of activations that (token, expert) pairs fill once they are sorted by expert.

    Each expert's last tile is padded, and a default tile holds at most twice the tokens of an
    average expert. Tuned tiles, and those of experts in host memory, can be larger than that.
    """
    twice_the_average = 2 * num_pairs // num_experts
    tile_tokens = min(MAX_TILE_TOKENS, max(_MIN_ESTIMATED_EXPERT_TILE, twice_the_average))
    return num_pairs + num_experts * tile_tokens
