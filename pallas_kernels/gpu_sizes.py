"""Fixed sizes of the GPU kernels, which the planner needs too. Imports no JAX."""

WARPS = 4  # in a block
THREADS = 32 * WARPS
MATVEC_TOKENS = 4  # up to this many tokens, warps split the columns of one 16-row tile
DECODE_TOKENS = 64  # up to this many tokens in a step, attention splits the keys
FUSED_ROPE_TOKENS = 16  # up to this many, attention also applies RoPE and writes the KV cache
MOST_KEY_SPLITS = 32
MOST_SPLITS = 8  # of a matmul's columns
MOST_DEQUANTIZED_BYTES = 1 << 30
GEMM_BATCH = 128  # smaller batches are bound by memory, and never take the GEMM route

# Bytes that one block may ask for. Later cards are held to the smaller figure.
_SHARED_MEMORY = {"sm_80": 163 << 10, "sm_90": 227 << 10, "sm_100": 227 << 10}
_LEAST_SHARED_MEMORY = 99 << 10


def shared_memory(architecture: str) -> int:
    return _SHARED_MEMORY.get(architecture, _LEAST_SHARED_MEMORY)


def gemm_bytes(tokens: int, weights: int, limit: int) -> int:
    """What the GEMM route takes to hold so many weights, or 0 where it cannot be used."""
    return 2 * weights if tokens > GEMM_BATCH // 2 and 2 * weights <= limit else 0


def is_hopper_or_later(architecture: str) -> bool:
    """Those have dependent launch and the bulk prefetch."""
    return int(architecture.removeprefix("sm_")) >= 90
