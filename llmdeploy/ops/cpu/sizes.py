"""The CPU kernels' limits, thresholds and scratch sizes. Imports neither JAX nor llvmlite.

The kernels take these from here, and so does the planner.
"""

from pallas_kernels.formats import Format

LINE_BYTES = 64  # a cache line
MAX_LANES = 16  # float32 values in the widest vector of any instruction set

# The kernels work on whole vectors, and have no loop for a remainder. So a matrix's columns, and
# the features of a key and of a value, must be multiples of these.
COLUMN_MULTIPLE = MAX_LANES
HEAD_DIM_MULTIPLE = MAX_LANES
V_HEAD_DIM_MULTIPLE = MAX_LANES

# From so many tokens on, a matmul unpacks each tile of weights once for all of them.
_MIN_TOKENS_FOR_INT16 = 16
_MIN_TOKENS_TO_UNPACK_GRID = 16
_MIN_TOKENS_TO_UNPACK_PLANES = 32
# The instruction sets whose int16 dot product has up to twice the rate of their float32 one.
_SETS_WITH_INT16_DOT = ("avx2", "avx512-vnni")

# About how many bytes of scratch a matmul needs for each activation, with quantized weights.
# `activation_block_bytes` gives 1.14 to 1.32, by the weight type. Float weights need 4, or 2.13
# as int16.
QUANTIZED_ACTIVATION_BYTES = 1.3

TILE_QUERIES = 64  # query vectors that share one pass over the KV cache
# Attention splits the keys into the fewest parts that give each thread so many tasks.
SPLIT_KV_TASKS_PER_THREAD = 2


def multiplies_as_int16(fmt: Format, instruction_set: str, num_tokens: float) -> bool:
    """Whether F16 or BF16 weights, and their activations, become 14-bit integers for a matmul."""
    is_16_bit_float = not fmt.codes and fmt.nbytes == 2
    has_int16_dot = instruction_set in _SETS_WITH_INT16_DOT
    return is_16_bit_float and has_int16_dot and num_tokens >= _MIN_TOKENS_FOR_INT16


def is_worth_unpacking(fmt: Format, instruction_set: str, num_tokens: float) -> bool:
    """Whether a matmul unpacks each tile once, instead of again for every few tokens."""
    if not fmt.codes:
        return multiplies_as_int16(fmt, instruction_set, num_tokens)
    if fmt.grid:  # needs gathers
        return num_tokens >= _MIN_TOKENS_TO_UNPACK_GRID
    has_several_planes = fmt.codes.bits.bit_count() > 1  # as codes of 3, 5 or 6 bits do
    return has_several_planes and num_tokens >= _MIN_TOKENS_TO_UNPACK_PLANES


def activation_block_bytes(block: int, value_bytes: int, num_sums: int) -> int:
    """The size of a quantized block of activations: its values, a scale, and 32-bit sums."""
    return block * value_bytes + 4 + 4 * num_sums


def query_state_bytes(head_dim: int) -> int:
    """One query's online softmax: the float32 query and output, and two lines of statistics."""
    return 2 * 4 * head_dim + 2 * LINE_BYTES


def split_kv_scratch_bytes(threads: int, head_dim: int, task_queries: int = TILE_QUERIES) -> int:
    """The scratch that holds each task's partial results while attention is split over the keys.

    A task has at most `TILE_QUERIES` queries, unless more query heads than that share a KV head.
    """
    max_tasks = 2 * SPLIT_KV_TASKS_PER_THREAD * threads  # rounding up the parts may double them
    return max_tasks * task_queries * query_state_bytes(head_dim)
