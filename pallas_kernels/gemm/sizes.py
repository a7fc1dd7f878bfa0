"""How the gemm kernels cut up their work. The planner counts with these too. Imports no JAX."""

from __future__ import annotations

from pallas_kernels.heads import PAGE_SIZE, Heads

# Decoding inside the sum costs about six instructions a weight for each row. From here on it is
# cheaper to write the weights out and read them back.
FUSED_ROWS = 8
DECODED_AT_ONCE = 1 << 26  # weights
_FUSED_ROWS_OF_AN_EXPERT = 4  # on average
_LARGEST_TILE = 512  # tokens, of an expert or of attention
_ACTIVATIONS_AT_ONCE = 1 << 24  # of the experts in one batched GEMM
_SCORES_AT_ONCE = 1 << 23
_CACHED_AT_ONCE = 1 << 24  # keys' and values' numbers
PREFILL_PAGES = 8  # that a tile of queries takes at once
DECODE_PAGES = 4  # in a chunk of one query's keys
_UNTILED_TOKENS = 8


def operand_type(architecture: str) -> str:
    """Before Volta, NVIDIA's cards have no fast float16 products with float32 sums."""
    is_old = architecture.startswith("sm_") and int(architecture[3:]) < 70
    return "float32" if is_old else "float16"


def experts_are_fused(tokens: int, used: int, experts: int) -> bool:
    return tokens <= FUSED_ROWS or tokens * used <= _FUSED_ROWS_OF_AN_EXPERT * experts


def expert_tile(tokens: int, used: int, experts: int) -> int:
    """Rows in a tile. Every tile decodes its expert again, so most experts should fill only one."""
    roomy = tokens * used // experts + 64
    return min(tokens, roomy + -roomy % 32, _LARGEST_TILE)


def expert_tiles_at_once(experts: int, tile: int, rows: int, columns: int) -> int:
    """`rows` are those of all the matrices that one projection multiplies."""
    by_weights = DECODED_AT_ONCE // (rows * columns)
    by_activations = _ACTIVATIONS_AT_ONCE // (tile * (rows + columns))
    by_padding = -(-experts // 8)  # the last batch is half empty, on average
    return max(1, min(by_weights, by_activations, by_padding))


def attention_tile(heads: Heads, tokens: int) -> int:
    """Tokens of one sequence that attend together."""
    if tokens <= _UNTILED_TOKENS:
        return 1
    fitting = _SCORES_AT_ONCE // (heads.num_heads * PREFILL_PAGES * PAGE_SIZE)
    return min(tokens, _LARGEST_TILE, 1 << max(fitting, 2).bit_length() - 1)


def decode_batches(heads: Heads, queries: int) -> tuple[int, int]:
    """Chunks in a batch: for short contexts, and for any other."""
    most = max(
        1,
        _CACHED_AT_ONCE
        // (DECODE_PAGES * PAGE_SIZE * heads.num_kv_heads * heads.planes * heads.head_dim),
    )
    return min(4 * queries, most, 64), min(16 * queries, most, 64)
