"""How the gemm kernels divide their work. The planner reads these sizes too. Imports no JAX."""

from pallas_kernels.arithmetic import ceil_div, round_up
from pallas_kernels.heads import PAGE_SIZE, Heads

# Dequantizing inside the sum costs about six instructions for each weight and token. With more
# tokens than this, it is cheaper to write the weights out and read them back.
MAX_FUSED_TOKENS = 8
_FUSED_TOKENS_PER_EXPERT = 4  # the same limit, for the average expert

# These bound the temporary arrays, in elements.
DEQUANTIZED_AT_ONCE = 1 << 26  # dequantized weights
_MAX_EXPERT_ACTIVATIONS = 1 << 24  # inputs and outputs of one batched GEMM
_MAX_ATTENTION_SCORES = 1 << 23
_MAX_GATHERED_KV = 1 << 24  # keys and values gathered from the KV cache

_MAX_TILE_TOKENS = 512  # of an expert, or of attention
_EXPERT_TILE_SLACK = 64  # tokens above the average, since routing is uneven
_EXPERT_TILE_MULTIPLE = 32
_MIN_EXPERT_BATCHES = 8  # the last batch is half empty on average, so it should be a small part

PREFILL_PAGES = 8  # in a chunk of keys for a tile of queries
DECODE_PAGES = 4  # in a chunk of keys for a single query
_MAX_UNTILED_TOKENS = 8  # up to this many in a step, attention takes each token by itself
_MAX_DECODE_BATCH = 64  # chunks


def operand_type(architecture: str) -> str:
    """The dtype of GEMM operands. Before Volta, NVIDIA has no fast float16 with float32 sums."""
    is_before_volta = architecture.startswith("sm_") and int(architecture.removeprefix("sm_")) < 70
    return "float32" if is_before_volta else "float16"


def experts_are_fused(num_tokens: int, top_k: int, num_experts: int) -> bool:
    """Whether each (token, expert) pair takes the fused `matvec`, instead of a grouped GEMM."""
    return (
        num_tokens <= MAX_FUSED_TOKENS
        or num_tokens * top_k <= _FUSED_TOKENS_PER_EXPERT * num_experts
    )


def expert_tile_tokens(num_tokens: int, top_k: int, num_experts: int) -> int:
    """The tokens in a tile. Each tile dequantizes its expert again, so most should need one."""
    average = num_tokens * top_k // num_experts
    tile_tokens = round_up(average + _EXPERT_TILE_SLACK, _EXPERT_TILE_MULTIPLE)
    return min(num_tokens, tile_tokens, _MAX_TILE_TOKENS)


def expert_tiles_per_batch(num_experts: int, tile_tokens: int, rows: int, columns: int) -> int:
    """The tiles in one batched GEMM. `rows` counts those of all the projection's matrices."""
    limit_by_weights = DEQUANTIZED_AT_ONCE // (rows * columns)
    limit_by_activations = _MAX_EXPERT_ACTIVATIONS // (tile_tokens * (rows + columns))
    limit_by_padding = ceil_div(num_experts, _MIN_EXPERT_BATCHES)
    return max(1, min(limit_by_weights, limit_by_activations, limit_by_padding))


def attention_tile_tokens(heads: Heads, num_tokens: int) -> int:
    """The tokens of one sequence that attend together."""
    if num_tokens <= _MAX_UNTILED_TOKENS:
        return 1
    scores_per_token = heads.num_heads * PREFILL_PAGES * PAGE_SIZE
    limit_by_scores = max(_MAX_ATTENTION_SCORES // scores_per_token, 2)
    power_of_two = 1 << (limit_by_scores.bit_length() - 1)
    return min(num_tokens, _MAX_TILE_TOKENS, power_of_two)


def decode_batch_sizes(heads: Heads, num_queries: int) -> tuple[int, int]:
    """The chunks of keys in one batched GEMM: for short contexts, and for all others."""
    chunk_elements = DECODE_PAGES * PAGE_SIZE * heads.num_kv_heads * heads.planes * heads.head_dim
    limit = min(max(1, _MAX_GATHERED_KV // chunk_elements), _MAX_DECODE_BATCH)
    return min(4 * num_queries, limit), min(16 * num_queries, limit)
