"""The time and the temporaries of the gemm kernels, from the bytes and operations of each route.

The counts come from the compiled code. The efficiencies are assumed: none has been measured.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from llmdeploy.arch.config import DeltaNet, Experts, LatentAttention, Layer, Mixer
from llmdeploy.plans.plan import Capacity, Kernels, StepShape
from pallas_kernels.gemm import sizes
from pallas_kernels.heads import CACHE_TYPES, PAGE_SIZE, Heads
from pallas_kernels.reference_sizes import TILE_TOKENS

_FUSED_BY_A_PROCESSOR = 30e9  # weights a second for one row, at about six instructions each
_LAUNCH_SECONDS = 3e-6  # within a command buffer
_WAIT_SECONDS = 25e-6  # on ROCm, the host reads the condition of each branch and loop
_UNPACKED_BYTES = 1.5  # for each weight: stored scales, and copies of the quantized words
_SCORE_BYTES = 20  # written and read twice as float32, again as float16, and the running output
_WIDTH_BYTES, _HIDDEN_BYTES = 60, 28  # moved in a layer for each activation of such a size


def _operand_bytes(kernels: Kernels) -> int:
    return 2 if sizes.operand_type(kernels.target) == "float16" else 4


@dataclass(frozen=True)
class GemmTimes:
    kernels: Kernels
    capacity: Capacity
    bandwidth: float  # that the kernels reach
    operations: float  # a second, that the vendor's GEMM reaches

    def padded(self, tokens: int) -> StepShape:
        """Plain XLA computes a step's padding too."""
        steps = self.capacity.steps
        return next((step for step in steps if step.tokens >= tokens), steps[-1])

    def seconds_per_weight(self, rows: int) -> float:
        """Beside the time to read it once."""
        if rows <= sizes.FUSED_ROWS:
            return rows / (_FUSED_BY_A_PROCESSOR * self.kernels.processors)
        moved = 2 * _operand_bytes(self.kernels) + _UNPACKED_BYTES
        return moved / self.bandwidth + 2 * rows / self.operations

    def expert_products(self, tokens: int, experts: Experts, touched: float) -> tuple[float, int]:
        """How often a step reads the whole stack of experts, and for how many rows at a time."""
        padded = self.padded(tokens).tokens
        if sizes.experts_are_fused(padded, experts.used, experts.held or experts.count):
            return padded * experts.used / experts.count, 1
        tile = sizes.expert_tile(padded, experts.used, experts.held or experts.count)
        # Routing is uneven, so an expert's last tile is half empty.
        return max(touched, tokens * experts.used / experts.count / tile + touched / 2), tile

    def attention_seconds(self, heads: Heads, tokens: int, sequences: int, depth: float) -> float:
        seen, kind = (
            min(depth, heads.sliding_window or depth),
            CACHE_TYPES[self.capacity.cache_type],
        )
        # Pages are gathered into operands, which the GEMM then reads.
        copied = (
            heads.num_kv_heads
            * (heads.head_dim + heads.v_head_dim)
            * 2
            * _operand_bytes(self.kernels)
        )
        each_key = (heads.page_bytes(kind) / PAGE_SIZE + copied) / self.bandwidth
        products = 2 * (heads.head_dim + heads.v_head_dim) / self.operations
        each_query = heads.num_heads * (_SCORE_BYTES / self.bandwidth + products)
        tile = sizes.attention_tile(heads, self.padded(tokens).tokens)
        if tile == 1 or tokens == sequences:
            keys = tokens * (seen + sizes.DECODE_PAGES * PAGE_SIZE)
            batches = keys / (
                sizes.decode_batches(heads, tokens)[1] * sizes.DECODE_PAGES * PAGE_SIZE
            )
            turns = math.ceil(batches) if batches > 1 else 0
            return keys * (each_key + each_query) + turns * self._turn_seconds(12)
        chunk = sizes.PREFILL_PAGES * PAGE_SIZE
        tiles = sequences * math.ceil(tokens / sequences / tile)
        turns = tiles * math.ceil((seen + (tile if heads.sliding_window else tile / 2)) / chunk)
        return turns * (chunk * (each_key + tile * each_query) + self._turn_seconds(13))

    def activation_seconds(self, layer: Layer, width: int, tokens: int) -> float:
        """The passes between the products: norms, scaling, gates and sums."""
        moved = _WIDTH_BYTES * width + _HIDDEN_BYTES * layer.hidden
        if experts := layer.experts:
            routed = experts.used * (experts.hidden + width)
            moved += _HIDDEN_BYTES * (experts.shared_hidden + routed)
        return self.padded(tokens).tokens * moved / self.bandwidth

    def launch_seconds(self, layer: Layer, tokens: int, sequences: int) -> float:
        is_fused = self.padded(tokens).tokens <= sizes.FUSED_ROWS
        launches = 26 + 9 * bool(layer.experts) + 10 * isinstance(layer.mixer, LatentAttention)
        seconds = self._turn_seconds(launches if is_fused else 3 * launches)
        if isinstance(layer.mixer, DeltaNet) and tokens > 1:
            seconds += max(sequences, tokens // TILE_TOKENS) * self._turn_seconds(25)
        return seconds

    def _turn_seconds(self, launches: int) -> float:
        wait = _WAIT_SECONDS if self.kernels.backend == "rocm" else 0
        return launches * _LAUNCH_SECONDS + wait


def decoded_bytes(kernels: Kernels, weights: int) -> float:
    """While a matrix of so many weights is multiplied."""
    return min(weights, sizes.DECODED_AT_ONCE) * (_operand_bytes(kernels) + 0.5)


def mixer_bytes(mixer: Mixer, kernels: Kernels, capacity: Capacity) -> float:
    """What attention needs beside its inputs and its result."""
    if isinstance(mixer, DeltaNet):
        return 0
    heads, step, operand = mixer.heads, capacity.steps[-1], _operand_bytes(kernels)
    # Any cache but f16 may be stored in float32 before it is scaled.
    each_number = operand if capacity.cache_type == "f16" else 4 + operand
    each_key = heads.num_kv_heads * (heads.head_dim + heads.v_head_dim) * each_number
    each_score = heads.num_heads * (4 + operand)
    tile, keys = sizes.attention_tile(heads, step.tokens), sizes.PREFILL_PAGES * PAGE_SIZE
    tiled = keys * (each_key + tile * each_score) + 12 * tile * heads.num_heads * heads.v_head_dim
    queries = max(step.sequences, sizes.FUSED_ROWS)
    keys = sizes.decode_batches(heads, queries)[1] * sizes.DECODE_PAGES * PAGE_SIZE
    masks = queries * capacity.context
    return max(tiled, keys * (each_key + 2 * each_score)) + masks


def experts_bytes(experts: Experts, width: int, kernels: Kernels, tokens: int) -> float:
    count, operand = experts.held or experts.count, _operand_bytes(kernels)
    tile, pairs = sizes.expert_tile(tokens, experts.used, count), tokens * experts.used

    def batch(rows: int, columns: int) -> float:
        each = rows * columns * (operand + _UNPACKED_BYTES) + tile * (4 * rows + operand * columns)
        return sizes.expert_tiles_at_once(count, tile, rows, columns) * each

    up = pairs * 4 * experts.hidden + batch(2 * experts.hidden, width)
    down = pairs * (operand * experts.hidden + 4 * width) + batch(width, experts.hidden)
    return max(up, down)


def pinned_experts_bytes(experts: Experts, width: int, kernels: Kernels, tokens: int) -> float:
    """They are multiplied a matrix at a time, with a copy of the input for each route."""
    activations = 4 * tokens * experts.used * (width + 2 * experts.hidden)
    return activations + 2 * decoded_bytes(kernels, width * experts.hidden)
