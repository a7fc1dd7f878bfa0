"""The scratch memory of a step: the temporary arrays that are alive at its fullest moment.

XLA lays them out, so these are counts of what each kernel family makes for a block's `Work`. Tests
check them against XLA's own analysis.
"""

import math
from collections import Counter
from dataclasses import replace

from llmdeploy.arch.tensors import Role
from llmdeploy.arch.work import Recurrence, RoutedExperts, Work
from llmdeploy.ops.cpu.sizes import QUANTIZED_ACTIVATION_BYTES, split_kv_scratch_bytes
from llmdeploy.planner import gemm_costs, sparse_costs
from llmdeploy.plans.capacity import Capacity, StepShape
from llmdeploy.plans.model_plan import Kernels, ModelPlan, ProjectorPlan
from pallas_kernels import reference_sizes
from pallas_kernels.arithmetic import ceil_div, round_up
from pallas_kernels.gemm.sizes import MAX_FUSED_TOKENS
from pallas_kernels.gpu_sizes import dequantized_weight_bytes, estimated_sorted_rows
from pallas_kernels.heads import PAGE_SIZE, Heads

_FLOAT = 4  # bytes
_RESIDUAL_COPIES = 3  # the residual stream before and after a block, and a normed copy
_LOGIT_COPIES = 3  # while sampling: the masked logits, and two sets of weights
# Tables, partial sums and gaps.
_SMALL_ARRAYS = {"cpu": 8 << 20, "xla": 8 << 20, "gemm": 32 << 20, "pallas": 32 << 20}
# For each value of an MLP's intermediate result, in all the forms that a family holds it.
_BYTES_PER_INTERMEDIATE = {
    "pallas": 2,
    "cpu": _FLOAT + QUANTIZED_ACTIVATION_BYTES,
    "xla": 12,
    "gemm": 10,
}


def step_scratch_bytes(plan: ModelPlan, site: str) -> int:
    """For the largest step, on each device of the site."""
    model = plan.model
    kernels = plan.kernels_at(site)
    step = plan.capacity.steps[-1]
    works = _works_at(plan, site)
    peaks = [_block_bytes(work, model.hidden_size, kernels, plan.capacity) for work in works]
    if kernels.family == "pallas":
        peaks.append(_cublas_route_bytes(plan, works))
    if kernels.family == "gemm" and any(tensor.pinned for tensor in plan.tensors.values()):
        for experts in {work.experts for work in _all_works(plan) if work.experts}:
            peaks.append(gemm_costs.pinned_experts_bytes(experts, kernels, step.tokens))
    between_blocks = _RESIDUAL_COPIES * model.hidden_size + step.image_embed_dim
    if inputs := model.layer_inputs:  # they last through the step, and making them takes copies
        between_blocks += inputs.num_layers * inputs.size
        peaks.append(3 * _FLOAT * step.tokens * inputs.num_layers * inputs.size)
    peak = max(peaks, default=0) + _FLOAT * step.tokens * between_blocks
    peak += _adapter_bytes(plan, site, works)
    peak += max((sparse_costs.selection_bytes(work, plan.capacity) for work in works), default=0)
    if kernels.family == "xla":
        peak += _xla_dequantized_bytes(plan, kernels)
    page_bytes = sum(
        count * plan.layer_page_bytes(layer)
        for (layer, layer_site), count in Counter(plan.layers_with_state).items()
        if layer_site == site
    )
    # Between steps, XLA gathers a state checkpoint and cuts it anew, which makes up to two copies.
    peak = max(peak, 2 * plan.checkpoint_pages * page_bytes)
    logits = 0
    if site == plan.head_site:
        peak = max(peak, _head_bytes(plan, kernels, step))
        logits = _FLOAT * model.head.output_size * step.logit_rows
    return round(peak) + logits + _SMALL_ARRAYS[kernels.family]


def encoder_scratch_bytes(plan: ProjectorPlan) -> int:
    """A vision encoder keeps every patch's residual and qkv, and computes a chunk at a time."""
    model = plan.model
    works = model.layers[0].work(model.hidden_size)
    qkv_size = max(work.activation_size for work in works)
    intermediate_size = max(work.intermediate_size for work in works)
    kept = round_up(model.max_patches, plan.chunk_patches) * (model.hidden_size + qkv_size)
    in_chunk = plan.chunk_patches * (2 * intermediate_size + 2 * qkv_size + model.head.output_size)
    if plan.cache_type == "f32":  # that goes with the reference kernels, which fuse little
        in_chunk *= 4
    return _FLOAT * (kept + in_chunk)


def _adapter_bytes(plan: ModelPlan, site: str, works: set[Work]) -> int:
    """With LoRA, a block's projections come unfused, and beside them what the adapters add."""
    top_k = max((work.experts.top_k for work in works if work.experts), default=1)
    rows_by_block: Counter[tuple[int | None, Role]] = Counter()
    for name in plan.model.lora_ranks:
        spec = plan.model.tensors[name]
        if plan.tensors[name].site == site and spec.role != Role.HEAD:
            uses = top_k if spec.role == Role.EXPERTS else math.prod(spec.shape[:-2])
            rows = sum(weight.shape[-2] for weight in spec.weights)
            rows_by_block[spec.layer, spec.role] += uses * rows
    # An adapter on only one matrix of a gated pair unfuses both.
    return 4 * _FLOAT * plan.capacity.steps[-1].tokens * max(rows_by_block.values(), default=0)


def _all_works(plan: ModelPlan) -> list[Work]:
    return [work for layer in set(plan.model.layers) for work in layer.work(plan.model.hidden_size)]


def _works_at(plan: ModelPlan, site: str) -> set[Work]:
    """The work that is done at a site. A feed-forward block may be divided among several."""
    model = plan.model
    roles_here: list[set[Role]] = [set() for _ in model.layers]
    for name, spec in model.tensors.items():
        if spec.is_matrix and spec.layer is not None and plan.tensors[name].site == site:
            roles_here[spec.layer].add(spec.role)
    kinds_of_layer = {
        (layer, layer_site == site, frozenset(roles))
        for layer, layer_site, roles in zip(model.layers, plan.layer_sites, roles_here, strict=True)
    }
    works = set()
    for layer, attends_here, roles in kinds_of_layer:
        for block in layer.blocks:
            work = block.work(model.hidden_size)
            if block.role == Role.ATTENTION:
                if attends_here:
                    works.add(work)
            elif Role.EXPERTS in roles:
                works.add(work)
            elif block.role in roles:
                works.add(replace(work, experts=None))
    return works


def _block_bytes(work: Work, hidden_size: int, kernels: Kernels, capacity: Capacity) -> float:
    step = capacity.steps[-1]
    peaks = [_mlp_bytes(work.intermediate_size, hidden_size, kernels, step.tokens)]
    if work.attention:
        peaks.append(_attention_bytes(work, work.attention, hidden_size, kernels, capacity))
    if work.attention and work.top_k and kernels.family in ("xla", "gemm"):
        peaks.append(sparse_costs.plain_xla_bytes(work, work.attention, capacity, dense=peaks[-1]))
    if work.indexer:
        peaks.append(sparse_costs.indexer_bytes(work, work.indexer, kernels, capacity))
    if work.recurrence:
        peaks.append(_recurrence_bytes(work, work.recurrence, kernels, step))
    if work.experts:
        peaks.append(_experts_bytes(work.experts, kernels, step.tokens))
    return max(peaks)


def _attention_bytes(
    work: Work, heads: Heads, hidden_size: int, kernels: Kernels, capacity: Capacity
) -> float:
    step = capacity.steps[-1]
    activations = _FLOAT * step.tokens * work.activation_size
    if kernels.family == "pallas":
        return activations
    if kernels.family == "cpu":
        return activations + split_kv_scratch_bytes(kernels.threads, heads.head_dim)
    if kernels.family == "gemm":
        projecting = gemm_costs.dequantized_bytes(kernels, hidden_size * work.activation_size)
        return activations + max(projecting, gemm_costs.attention_bytes(heads, kernels, capacity))
    # The reference kernel computes all tiles of queries at once, against a few pages at a time.
    tile_tokens = min(reference_sizes.TILE_TOKENS, ceil_div(step.tokens, step.sequences))
    tiles = step.sequences + (step.tokens - step.sequences) // tile_tokens
    keys = reference_sizes.PAGES_AT_ONCE * PAGE_SIZE
    per_query = heads.head_dim + 2 * heads.v_head_dim + 1.5 * keys
    gathered_pages = 2.75 * keys * heads.num_kv_heads * heads.head_dim
    return _FLOAT * tiles * (tile_tokens * heads.num_heads * per_query + gathered_pages)


def _recurrence_bytes(
    work: Work, recurrence: Recurrence, kernels: Kernels, step: StepShape
) -> float:
    copies = 2  # before and after the convolution
    if kernels.family in ("xla", "gemm"):
        copies += recurrence.conv_kernel_size  # plain XLA has a gather for each tap
    conv_rows = copies * step.tokens + 3 * step.sequences * recurrence.conv_kernel_size
    activations = _FLOAT * (conv_rows * recurrence.conv_dim + step.tokens * work.activation_size)
    if kernels.family == "gemm":
        weights = max(rows * columns for rows, columns in work.largest_matrices)
        return activations + gemm_costs.dequantized_bytes(kernels, weights)
    return activations


def _mlp_bytes(intermediate_size: int, hidden_size: int, kernels: Kernels, tokens: int) -> float:
    activations = tokens * intermediate_size * _BYTES_PER_INTERMEDIATE[kernels.family]
    if kernels.family == "gemm":
        return activations + gemm_costs.dequantized_bytes(kernels, intermediate_size * hidden_size)
    return activations


def _experts_bytes(experts: RoutedExperts, kernels: Kernels, tokens: int) -> float:
    if kernels.family == "gemm":
        return gemm_costs.experts_bytes(experts, kernels, tokens)
    pairs = tokens * experts.top_k  # of a token and one of its experts
    intermediate = experts.intermediate_size * _BYTES_PER_INTERMEDIATE[kernels.family]
    output_copies = 2 if kernels.family == "xla" else 1
    total = pairs * (intermediate + _FLOAT * experts.input_size * output_copies)
    if kernels.family == "pallas":  # float16 activations, sorted into whole tiles for each expert
        sorted_rows = estimated_sorted_rows(experts.num_local_experts, pairs)
        total += 2 * sorted_rows * max(experts.intermediate_size, experts.input_size / 2)
    return total


def _cublas_route_bytes(plan: ModelPlan, works: set[Work]) -> int:
    """The pallas family's cuBLAS route holds a float16 matrix, its input and its result."""
    tokens = plan.capacity.steps[-1].tokens
    hidden_size = plan.model.hidden_size
    # With a scale for each matrix, the gate's result is float32 instead of float16.
    gate_up_bytes = 4 if any(name.endswith(".scale") for name in plan.tensors) else 2
    products = []  # rows, columns, and bytes for each value of the result
    for work in works:
        # A bias needs a second copy of the result.
        products += [(rows, columns, 2 * _FLOAT) for rows, columns in work.largest_matrices]
        products.append((2 * work.intermediate_size, hidden_size, gate_up_bytes))
        products.append((hidden_size, work.intermediate_size, _FLOAT))
    peak = 0
    for rows, columns, result_bytes in products:
        if matrix_bytes := dequantized_weight_bytes(
            tokens, rows * columns, plan.kernels.dequantized_bytes
        ):
            peak = max(peak, matrix_bytes + tokens * (rows * result_bytes + 2 * columns))
    return peak


def _xla_dequantized_bytes(plan: ModelPlan, kernels: Kernels) -> int:
    """The reference kernels dequantize a piece of a matrix at a time, in three float32 copies."""
    mlp_sizes = [work.intermediate_size for work in _all_works(plan) if not work.experts]
    rows = max([plan.model.vocab_size, *mlp_sizes])
    at_once = reference_sizes.DEQUANTIZED_AT_ONCE["gpu" if kernels.on_gpu else "cpu"]
    return 3 * _FLOAT * min(rows * plan.model.hidden_size, at_once)


def _head_bytes(plan: ModelPlan, kernels: Kernels, step: StepShape) -> float:
    """What the head and then the sampler need beside the logits."""
    output_size = plan.model.head.output_size
    weights = output_size * plan.model.hidden_size
    dequantized: float = 0
    if kernels.family == "gemm" and step.logit_rows > MAX_FUSED_TOKENS:
        dequantized = gemm_costs.dequantized_bytes(kernels, weights)
    elif kernels.family == "pallas":
        dequantized = dequantized_weight_bytes(step.logit_rows, weights, kernels.dequantized_bytes)
    sampled_rows = step.logit_rows if kernels.on_gpu else 1  # a CPU samples row by row
    return max(dequantized, _LOGIT_COPIES * _FLOAT * output_size * sampled_rows)
