"""What each device has to hold."""

from __future__ import annotations

from collections.abc import Mapping

from llmdeploy.models.description import DeltaNet, Description, Layer
from llmdeploy.planner.plan import GPU, HOST, Capacity, Kernels, Memory, PlacedTensor, StepShape
from llmdeploy.spec.profile import Profile
from pallas_kernels import reference_sizes as xla
from pallas_kernels.heads import PAGE

# Python, JAX and its compiler, the tokenizer and the loader's buffers.
_HOST_RESERVE = {"cpu": 560 << 20, "xla": 900 << 20}
_RESERVE_FOR_EACH_LAYER = {"cpu": 3 << 20, "xla": 40 << 20}  # compiling costs memory for each
_RESERVE_FOR_EACH_TOKEN = 1000  # of the vocabulary
_HOST_RESERVE_WITH_GPU = 4 << 30
_GPU_RESERVE = 768 << 20  # the driver's context, loaded code and graphs
_SMALL = {"cpu": 4 << 20, "xla": 4 << 20, "pallas": 48 << 20}  # tables; partial sums of splits
_LOGIT_COPIES = 4  # sampling holds the logits, two sets of weights and their sums


def count_memory(
    model: Description,
    tensors: Mapping[str, PlacedTensor],
    kernels: Kernels,
    capacity: Capacity,
    profile: Profile,
) -> dict[str, Memory]:
    host = int(profile.host.memory.value)
    held = {
        "weights": sum(tensor.bytes.get(kernels.device, 0) for tensor in tensors.values()),
        "cache": sum(map(capacity.state_bytes, model.layers)),
        "scratch": max(_scratch(model, kernels, step) for step in capacity.steps),
    }
    if kernels.backend == "cpu":
        reserve = _HOST_RESERVE[kernels.family] + _RESERVE_FOR_EACH_TOKEN * model.vocabulary
        reserve += _RESERVE_FOR_EACH_LAYER[kernels.family] * len(model.layers)
        return {HOST: Memory(capacity=host, reserve=reserve, **held)}
    assert profile.gpu
    gpu = int(profile.gpu.memory.value)
    if profile.link.kind == "shared":  # one pool, of which the host's own needs come first
        gpu = max(0, min(gpu, host - _HOST_RESERVE_WITH_GPU))
        host -= gpu
    return {
        GPU: Memory(capacity=gpu, reserve=_GPU_RESERVE, **held),
        HOST: Memory(capacity=host, reserve=_HOST_RESERVE_WITH_GPU),
    }


def _scratch(model: Description, kernels: Kernels, step: StepShape) -> int:
    layers = max(_layer_floats(model, layer, kernels, step) for layer in set(model.layers))
    return 4 * (layers + _LOGIT_COPIES * step.sequences * model.vocabulary) + _SMALL[kernels.family]


def _layer_floats(model: Description, layer: Layer, kernels: Kernels, step: StepShape) -> int:
    """An upper bound on the float32 values that one layer holds at once."""
    mixer, experts = layer.mixer, layer.experts
    if isinstance(mixer, DeltaNet):
        projected = 2 * mixer.delta.channels
        attention = 4 * mixer.delta.values * mixer.delta.size**2 + 8 * step.sequences * projected
    else:
        heads = mixer.heads
        projected = (heads.queries * (2 if heads.latent else 1) + 2 * heads.keys) * heads.size
        tiles, keys = 2 * step.sequences + step.tokens // xla.TILE_TOKENS, xla.PAGES_AT_ONCE * PAGE
        attention = 4 * keys * (tiles * heads.keys * heads.size + 2 * step.tokens * heads.queries)
    hidden = layer.hidden + model.width
    if experts:
        hidden += experts.used * (experts.hidden + model.width) + experts.shared_hidden
    floats = 2 * step.tokens * (2 * model.width + projected + hidden)
    if kernels.family == "xla":
        largest = max(hidden, projected, model.vocabulary) * model.width
        decoded = min(largest, xla.DECODED_AT_ONCE["cpu" if kernels.backend == "cpu" else "gpu"])
        floats = 2 * floats + attention + 4 * decoded
    return floats
