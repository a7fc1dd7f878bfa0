"""What sparse attention adds to a block's scratch memory and to its time."""

from llmdeploy.arch.work import Work
from llmdeploy.plans.capacity import Capacity
from llmdeploy.plans.model_plan import Kernels
from pallas_kernels import sparse_sizes
from pallas_kernels.heads import PAGE_SIZE, CacheType, Heads

_WORD = 4  # the bytes of a float32, a rank or a slot


def selection_bytes(work: Work, capacity: Capacity) -> int:
    """A selection, which later layers may need."""
    return _WORD * capacity.steps[-1].tokens * work.top_k


def indexer_bytes(work: Work, heads: Heads, kernels: Kernels, capacity: Capacity) -> float:
    """The scratch of the indexer, beside the selection that it returns."""
    tokens = capacity.steps[-1].tokens
    # The queries as they are projected, and again beside the key.
    queries = 2 * _WORD * tokens * (heads.num_heads + 1) * heads.head_dim
    if work.attention:  # XLA may make attention's own queries first
        queries += _WORD * tokens * work.attention.num_heads * work.attention.head_dim
    if kernels.family in ("cpu", "pallas"):
        is_cpu = kernels.family == "cpu"
        rows = min(tokens, sparse_sizes.CPU_SCORE_ROWS if is_cpu else sparse_sizes.GPU_SCORE_ROWS)
        return queries + _WORD * rows * capacity.pages_per_sequence * PAGE_SIZE
    keys = min(sparse_sizes.INDEXER_PAGES_AT_ONCE, capacity.pages_per_sequence) * PAGE_SIZE
    return queries + selection_bytes(work, capacity) + _gathering_bytes(heads, keys, tokens)


def plain_xla_bytes(work: Work, heads: Heads, capacity: Capacity, *, dense: float) -> float:
    """Dense attention, which needs `dense` bytes, comes first. The queries outlast it."""
    tokens = capacity.steps[-1].tokens
    queries = _WORD * tokens * heads.num_heads * heads.head_dim
    deep = _WORD * tokens * work.activation_size + _gathering_bytes(heads, work.top_k, tokens)
    return max(dense + queries, deep)


def _gathering_bytes(heads: Heads, keys: int, tokens: int) -> float:
    """A few tokens gather their keys, and score them. Both arrays exist twice."""
    batch_size = min(tokens, sparse_sizes.TOKENS_AT_ONCE)
    return 2 * _WORD * batch_size * keys * (heads.head_dim + heads.num_heads)


def attended_keys(work: Work, depth: float) -> float:
    return min(depth, work.top_k or depth)


def indexer_cache_bytes(work: Work, cache_type: CacheType, sequences: int, depth: float) -> float:
    """What the indexer reads of its cache. It scores nothing while a token may see all keys."""
    if work.indexer is None or depth <= work.top_k:
        return 0
    return sequences * depth * work.indexer.page_bytes(cache_type) / PAGE_SIZE


def indexer_operations(work: Work, tokens: int, depth: float) -> float:
    if work.indexer is None or depth <= work.top_k:
        return 0
    return 2 * tokens * depth * work.indexer.num_heads * work.indexer.head_dim


def gemm_gathered_bytes(work: Work, tokens: int, depth: float) -> float:
    """What the gemm kernels write and read again, as each token gathers keys of its own."""
    if work.attention is None or not 0 < work.top_k < depth:
        return 0
    per_token = _gathering_bytes(work.attention, work.top_k, tokens=1)
    if work.indexer:
        per_token += _gathering_bytes(work.indexer, round(depth), tokens=1)
    return tokens * per_token
