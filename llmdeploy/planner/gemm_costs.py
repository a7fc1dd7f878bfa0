"""The time and the scratch memory of the gemm kernels, from the bytes and operations of each route.

The counts come from the compiled code. The efficiencies are assumed: none has been measured.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from llmdeploy.arch.work import RoutedExperts, Work
from llmdeploy.plans.capacity import Capacity, StepShape
from llmdeploy.plans.model_plan import Kernels
from pallas_kernels.gemm import sizes
from pallas_kernels.heads import CACHE_TYPES, PAGE_SIZE, Heads
from pallas_kernels.reference_sizes import TILE_TOKENS

_FUSED_WEIGHTS_PER_SECOND = 30e9  # on one processor, for one row, at about six instructions each
_LAUNCH_SECONDS = 3e-6  # within a command buffer
_ROCM_WAIT_SECONDS = 25e-6  # on ROCm, the host reads the condition of each branch and loop
_UNPACKED_BYTES = 1.5  # for each weight: stored scales, and copies of the quantized words
_SCORE_BYTES = 20  # written and read twice as float32, again as float16, and the running output
# The bytes that a layer's norms, scaling, gates and sums move, for each value of these sizes.
_BYTES_PER_HIDDEN_VALUE = 60
_BYTES_PER_INTERMEDIATE_VALUE = 28
# Launches: of a llama layer with fused matrix kernels, and of one pass of each loop.
_LAYER_LAUNCHES = 26
_DECODE_ATTENTION_LAUNCHES = 12
_PREFILL_ATTENTION_LAUNCHES = 13
_RECURRENCE_LAUNCHES = 25


def _operand_bytes(kernels: Kernels) -> int:
    return 2 if sizes.operand_type(kernels.target) == "float16" else 4


@dataclass(frozen=True)
class GemmTimes:
    kernels: Kernels
    capacity: Capacity
    bandwidth: float  # that the kernels reach
    operations: float  # a second, that the vendor's GEMM reaches

    def padded_step(self, tokens: int) -> StepShape:
        """Plain XLA computes a step's padding too."""
        steps = self.capacity.steps
        return next((step for step in steps if step.tokens >= tokens), steps[-1])

    def seconds_per_weight(self, rows: int) -> float:
        """To multiply a weight with so many rows, beside the time to read it once."""
        if rows <= sizes.MAX_FUSED_TOKENS:
            return rows / (_FUSED_WEIGHTS_PER_SECOND * self.kernels.processors)
        bytes_moved = 2 * _operand_bytes(self.kernels) + _UNPACKED_BYTES
        return bytes_moved / self.bandwidth + 2 * rows / self.operations

    def expert_passes(
        self, tokens: int, experts: RoutedExperts, touched: float
    ) -> tuple[float, int]:
        """How often a step reads the whole stack of experts, and for how many rows at a time.

        `touched` is the fraction of the experts that some token chooses.
        """
        padded_tokens = self.padded_step(tokens).tokens
        if sizes.experts_are_fused(padded_tokens, experts.top_k, experts.num_local_experts):
            return padded_tokens * experts.top_k / experts.num_experts, 1
        tile = sizes.expert_tile_tokens(padded_tokens, experts.top_k, experts.num_local_experts)
        full_tiles = tokens * experts.top_k / experts.num_experts / tile
        # Routing is uneven, so an expert's last tile is half empty.
        return max(touched, full_tiles + touched / 2), tile

    def attention_seconds(self, heads: Heads, tokens: int, sequences: int, depth: float) -> float:
        visible = min(depth, heads.sliding_window or depth)
        cached_bytes = heads.page_bytes(CACHE_TYPES[self.capacity.cache_type]) / PAGE_SIZE
        # Pages are gathered into operands, which the GEMM then reads.
        values_per_key = heads.num_kv_heads * (heads.head_dim + heads.v_head_dim)
        copied_bytes = values_per_key * 2 * _operand_bytes(self.kernels)
        per_key = (cached_bytes + copied_bytes) / self.bandwidth
        products = 2 * (heads.head_dim + heads.v_head_dim) / self.operations
        per_query_and_key = heads.num_heads * (_SCORE_BYTES / self.bandwidth + products)

        tile = sizes.attention_tile_tokens(heads, self.padded_step(tokens).tokens)
        if tile == 1 or tokens == sequences:
            chunk_keys = sizes.DECODE_PAGES * PAGE_SIZE
            keys = tokens * (visible + chunk_keys)
            batches = keys / (sizes.decode_batch_sizes(heads, tokens)[1] * chunk_keys)
            passes = math.ceil(batches) if batches > 1 else 0  # a single batch needs no loop
            launching = passes * self._launch_seconds(_DECODE_ATTENTION_LAUNCHES)
            return keys * (per_key + per_query_and_key) + launching
        chunk_keys = sizes.PREFILL_PAGES * PAGE_SIZE
        tiles = sequences * math.ceil(tokens / sequences / tile)
        keys_per_tile = visible + (tile if heads.sliding_window else tile / 2)
        passes = tiles * math.ceil(keys_per_tile / chunk_keys)
        per_pass = chunk_keys * (per_key + tile * per_query_and_key)
        return passes * (per_pass + self._launch_seconds(_PREFILL_ATTENTION_LAUNCHES))

    def elementwise_seconds(self, works: Sequence[Work], hidden_size: int, tokens: int) -> float:
        """A layer's passes between the matrix multiplications."""
        bytes_moved = _BYTES_PER_HIDDEN_VALUE * hidden_size
        for work in works:
            values = work.intermediate_size
            if work.experts:
                values += work.experts.top_k * (
                    work.experts.intermediate_size + work.experts.input_size
                )
            bytes_moved += _BYTES_PER_INTERMEDIATE_VALUE * values
        return self.padded_step(tokens).tokens * bytes_moved / self.bandwidth

    def layer_launch_seconds(self, works: Sequence[Work], tokens: int, sequences: int) -> float:
        launches = _LAYER_LAUNCHES + sum(work.extra_gemm_launches for work in works)
        if self.padded_step(tokens).tokens > sizes.MAX_FUSED_TOKENS:
            launches *= 3  # dequantizing and scaling have launches of their own
        seconds = self._launch_seconds(launches)
        if tokens > 1 and any(work.recurrence and work.recurrence.state_size for work in works):
            passes = recurrence_passes(tokens, sequences)
            seconds += passes * self._launch_seconds(_RECURRENCE_LAUNCHES)
        return seconds

    def _launch_seconds(self, launches: int) -> float:
        """For launches in a row, without a branch among them."""
        wait = _ROCM_WAIT_SECONDS if self.kernels.backend == "rocm" else 0
        return launches * _LAUNCH_SECONDS + wait


def recurrence_passes(tokens: int, sequences: int) -> int:
    """A recurrence loops over tiles of tokens, each within one sequence."""
    return max(sequences, tokens // TILE_TOKENS)


def dequantized_bytes(kernels: Kernels, weights: int) -> float:
    """The scratch while a matrix of so many weights is multiplied."""
    return min(weights, sizes.DEQUANTIZED_AT_ONCE) * (_operand_bytes(kernels) + 0.5)


def attention_bytes(heads: Heads, kernels: Kernels, capacity: Capacity) -> float:
    """The scratch of attention, beside its inputs and its result."""
    step = capacity.steps[-1]
    operand = _operand_bytes(kernels)
    # Any cache but f16 may be stored in float32 before it is scaled.
    per_value = operand if capacity.cache_type == "f16" else 4 + operand
    per_key = heads.num_kv_heads * (heads.head_dim + heads.v_head_dim) * per_value
    per_query_and_key = heads.num_heads * (4 + operand)

    tile = sizes.attention_tile_tokens(heads, step.tokens)
    running_outputs = 12 * tile * heads.num_heads * heads.v_head_dim
    prefill = (
        sizes.PREFILL_PAGES * PAGE_SIZE * (per_key + tile * per_query_and_key) + running_outputs
    )

    queries = max(step.sequences, sizes.MAX_FUSED_TOKENS)
    keys = sizes.decode_batch_sizes(heads, queries)[1] * sizes.DECODE_PAGES * PAGE_SIZE
    decode = keys * (per_key + 2 * per_query_and_key)
    masks = queries * capacity.context
    return max(prefill, decode) + masks


def experts_bytes(experts: RoutedExperts, kernels: Kernels, tokens: int) -> float:
    operand = _operand_bytes(kernels)
    tile = sizes.expert_tile_tokens(tokens, experts.top_k, experts.num_local_experts)
    pairs = tokens * experts.top_k  # of a token and one of its experts
    intermediate_size = experts.intermediate_size

    def batch_bytes(rows: int, columns: int) -> float:
        matrix = rows * columns * (operand + _UNPACKED_BYTES)
        activations = tile * (4 * rows + operand * columns)
        tiles = sizes.expert_tiles_per_batch(experts.num_local_experts, tile, rows, columns)
        return tiles * (matrix + activations)

    up = pairs * 4 * intermediate_size + batch_bytes(2 * intermediate_size, experts.input_size)
    down = pairs * (operand * intermediate_size + 4 * experts.input_size)
    return max(up, down + batch_bytes(experts.input_size, intermediate_size))


def pinned_experts_bytes(experts: RoutedExperts, kernels: Kernels, tokens: int) -> float:
    """Experts in host memory are multiplied one at a time, with a copy of the input for each."""
    activations = 4 * tokens * experts.top_k * (experts.input_size + 2 * experts.intermediate_size)
    return activations + 2 * dequantized_bytes(
        kernels, experts.input_size * experts.intermediate_size
    )
