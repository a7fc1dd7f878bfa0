"""The temporaries of a step: the arrays that are alive at its fullest moment.

XLA lays them out, so these are counts of what the blocks make, checked against its analysis.
"""

from __future__ import annotations

from llmdeploy.arch.config import DeltaNet, Experts, LatentAttention, Layer, Mixer, layer_of
from llmdeploy.planner import gemm_costs
from llmdeploy.planner.dequantizing import gemm_route_bytes
from llmdeploy.plans.plan import Capacity, Kernels, ModelPlan, StepShape
from pallas_kernels import reference_sizes as xla
from pallas_kernels.gemm.sizes import FUSED_ROWS
from pallas_kernels.gpu_sizes import gemm_bytes
from pallas_kernels.heads import PAGE_SIZE

_RESIDUALS = 3  # the stream before and after a block, and a normed copy
# Tables, partial sums and gaps.
_SMALL = {"cpu": 8 << 20, "xla": 8 << 20, "gemm": 32 << 20, "pallas": 32 << 20}
_ROUNDED = 1.3  # bytes of an activation as the CPU kernels round it
_WIDEST_TILE = 128
_PARTS = 4 * 64 * 2  # vectors for each CPU thread, where attention is split over the keys
_SAMPLING_COPIES = 3  # of the logits: masked, and two sets of weights


def scratch_bytes(network: ModelPlan, site: str) -> int:
    model, kernels, step = network.model, network.kernels_at(site), network.capacity.steps[-1]
    mixers = {
        x.mixer for x, own in zip(model.layers, network.layer_sites, strict=True) if own == site
    }
    numbers = {
        layer_of(n)
        for n, t in network.tensors.items()
        if t.site == site and ".ffn_" in n and len(t.shape) > 1
    }
    sparse = {layer_of(n) for n, t in network.tensors.items() if t.site == site and "_exps" in n}
    blocks = [_mixer(mixer, model.hidden_size, kernels, network.capacity) for mixer in mixers]
    layers = {
        (model.layers[i], i in sparse) for i in numbers if i is not None and i < len(model.layers)
    }
    for layer, routed in layers:
        blocks.append(_feed_forward(layer, routed, model.hidden_size, kernels, step.tokens))
    if kernels.family == "pallas":
        blocks.append(gemm_route_bytes(network, mixers, [layer for layer, _ in layers]))
    if kernels.family == "gemm" and any(t.pinned for t in network.tensors.values()):
        for experts in {layer.experts for layer in model.layers if layer.experts}:
            blocks.append(
                gemm_costs.pinned_experts_bytes(experts, model.hidden_size, kernels, step.tokens)
            )
    forward = max(blocks, default=0) + 4 * step.tokens * (
        _RESIDUALS * model.hidden_size + step.image_embed_dim
    )
    if kernels.family == "xla":
        forward += _decoding(network, kernels, step)
    logits = 4 * model.vocab_size * (site == network.head_site)
    if kernels.family == "gemm" and logits and step.logit_rows > FUSED_ROWS:
        forward = max(
            forward, gemm_costs.decoded_bytes(kernels, model.vocab_size * model.hidden_size)
        )
    if kernels.family == "pallas" and logits:
        head = gemm_bytes(
            step.logit_rows, model.vocab_size * model.hidden_size, kernels.dequantized_bytes
        )
        forward = max(forward, head)
    sampling = logits * _SAMPLING_COPIES * (step.logit_rows if kernels.on_gpu else 1)
    return round(max(forward, sampling)) + logits * step.logit_rows + _SMALL[kernels.family]


def _mixer(mixer: Mixer, width: int, kernels: Kernels, capacity: Capacity) -> float:
    step = capacity.steps[-1]
    if isinstance(mixer, DeltaNet):
        delta = mixer.delta
        # Plain XLA has a gather for each tap.
        copies = 2 + (mixer.taps if kernels.family in ("xla", "gemm") else 0)
        rows = copies * step.tokens + 3 * step.sequences * mixer.taps
        activations = 4 * (rows * delta.conv_dim + step.tokens * delta.num_v_heads * delta.head_dim)
        if kernels.family == "gemm":
            return activations + gemm_costs.decoded_bytes(kernels, width * delta.conv_dim)
        return activations
    heads = mixer.heads
    floats = (2 * heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
    if isinstance(mixer, LatentAttention):
        floats = heads.num_heads * (
            heads.head_dim + heads.latent_dim + mixer.plain_size + heads.rotary_dim
        )
    elif mixer.gated:
        floats += heads.num_heads * heads.head_dim
    if kernels.family == "gemm":
        projecting = gemm_costs.decoded_bytes(kernels, width * floats)
        attending = gemm_costs.mixer_bytes(mixer, kernels, capacity)
        return 4 * step.tokens * floats + max(projecting, attending)
    if kernels.family != "xla":
        parts = kernels.threads * _PARTS * (heads.head_dim + 16) * (kernels.family == "cpu")
        return 4 * (step.tokens * floats + parts)
    size = min(xla.TILE_TOKENS, -(-step.tokens // step.sequences))
    tiles, keys = (
        step.sequences + (step.tokens - step.sequences) // size,
        xla.PAGES_AT_ONCE * PAGE_SIZE,
    )
    queries = size * heads.num_heads * (heads.head_dim + 2 * heads.v_head_dim + 1.5 * keys)
    return 4 * tiles * (queries + 2.75 * keys * heads.num_kv_heads * heads.head_dim)


def _feed_forward(layer: Layer, routed: bool, width: int, kernels: Kernels, tokens: int) -> float:
    each = {"pallas": 2, "cpu": 4 + _ROUNDED, "xla": 12, "gemm": 10}[kernels.family]
    experts = layer.experts
    hidden = max(layer.hidden, experts.shared_hidden if experts else 0)
    dense: float = tokens * hidden * each
    if kernels.family == "gemm":
        dense += gemm_costs.decoded_bytes(kernels, hidden * width)
    if not experts or not routed:
        return dense
    if kernels.family == "gemm":
        return max(dense, gemm_costs.experts_bytes(experts, width, kernels, tokens))
    pairs = tokens * experts.used
    sparse = pairs * (experts.hidden * each + 4 * width * (2 if kernels.family == "xla" else 1))
    if kernels.family == "pallas":  # the activations, sorted into whole tiles for each expert
        sparse += 2 * _sorted_rows(experts, pairs) * max(experts.hidden, width / 2)
    return max(dense, sparse)


def _sorted_rows(experts: Experts, pairs: int) -> int:
    count = experts.held or experts.count
    return pairs + count * min(_WIDEST_TILE, max(16, 2 * pairs // count))


def _decoding(network: ModelPlan, kernels: Kernels, step: StepShape) -> int:
    """Plain XLA decodes a piece of a matrix at a time, and fetches a whole expert."""
    model = network.model
    largest = model.hidden_size * max(model.vocab_size, *(layer.hidden for layer in model.layers))
    return 12 * min(largest, xla.DECODED_AT_ONCE["gpu" if kernels.on_gpu else "cpu"])
