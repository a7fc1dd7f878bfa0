"""Predicted speed, from a profile's figures and a few stated efficiencies."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from llmdeploy.models.description import EMBEDDING, HEAD, DeltaNet, Description, layer_of
from llmdeploy.planner.plan import Kernels, PlacedTensor, Prediction
from llmdeploy.spec.profile import Profile
from pallas_kernels.formats import FORMATS
from pallas_kernels.heads import CACHE_TYPES, PAGE

PROMPT = 512  # the prediction is for one stream, with a prompt of this length
_ASSUMED_CLOCK = 3.5e9
# Operations a cycle that one core sustains in our kernels: on quantized weights, and on floats.
_CPU_OPERATIONS = {"avx512-vnni": (190, 70), "avx2": (64, 28), "portable": (17, 17)}


@dataclass(frozen=True)
class Efficiency:
    bandwidth: float
    compute: float
    seconds_per_layer: float


# The CPU rows were fitted on one machine. No GPU row has been measured.
_EFFICIENCIES = {
    ("cpu", "cpu"): Efficiency(0.95, 1.0, 15e-6),
    ("xla", "cpu"): Efficiency(0.02, 0.3, 300e-6),
    ("pallas", "gpu"): Efficiency(0.7, 0.35, 15e-6),
    ("xla", "gpu"): Efficiency(0.4, 0.04, 150e-6),
}


@dataclass(frozen=True)
class Work:
    """The bytes read and the operations done by one step."""

    model: Description
    tensors: Mapping[str, PlacedTensor]
    cache_type: str

    def bytes_read(self, tokens: int, sequences: int, depth: float) -> float:
        total, kind = 0.0, CACHE_TYPES[self.cache_type]
        for name, tensor in self._multiplied().items():
            total += sum(tensor.bytes.values()) * (1 - (1 - self._share(name)) ** tokens)
        for heads in self.model.attention_heads:
            total += sequences * min(depth, heads.window or depth) * heads.page_bytes(kind) / PAGE
        return total + 2 * 4 * sequences * self._state_values

    def operations(self, tokens: int, sequences: int, depth: float) -> tuple[float, float]:
        """With quantized weights, and in floating point."""
        counts = [0.0, 0.0]
        for name, tensor in self._multiplied().items():
            rows = sequences if layer_of(name) is None else tokens * self._share(name)
            counts[not FORMATS[tensor.type].codes] += 2 * rows * math.prod(tensor.shape)
        for heads in self.model.attention_heads:
            counts[1] += 4 * tokens * heads.queries * heads.size * min(depth, heads.window or depth)
        return counts[0], counts[1] + 7 * tokens * self._state_values

    def _multiplied(self) -> dict[str, PlacedTensor]:
        """An embedding that is not also the head is only looked up."""
        skipped = EMBEDDING if HEAD in self.tensors else None
        return {name: t for name, t in self.tensors.items() if t.bytes and name != skipped}

    @property
    def _state_values(self) -> int:
        nets = (layer.mixer for layer in self.model.layers if isinstance(layer.mixer, DeltaNet))
        return sum(net.delta.values * net.delta.size**2 for net in nets)

    def _share(self, name: str) -> float:
        """How much of a tensor one token uses."""
        experts = self.model.layers[layer_of(name) or 0].experts
        return experts.used / experts.count if experts and "_exps" in name else 1.0


def peak_rates(kernels: Kernels, profile: Profile) -> tuple[float, float, float]:
    """Bytes a second, then operations a second on quantized weights and on floats."""
    if profile.gpu and kernels.backend != "cpu":
        rate = profile.gpu.matrix_16bit.value
        return profile.gpu.bandwidth.value, rate, rate
    quantized, floats = (
        n * kernels.threads * _ASSUMED_CLOCK for n in _CPU_OPERATIONS[kernels.target]
    )
    return profile.host.bandwidth.value, quantized if kernels.family == "cpu" else floats, floats


def predict(work: Work, kernels: Kernels, profile: Profile) -> Prediction:
    place = "cpu" if kernels.backend == "cpu" else "gpu"
    efficiency = _EFFICIENCIES[kernels.family, place]
    bandwidth, *rates = peak_rates(kernels, profile)

    def seconds(tokens: int, depth: float) -> tuple[float, str]:
        reading = work.bytes_read(tokens, 1, depth) / (bandwidth * efficiency.bandwidth)
        counts = work.operations(tokens, 1, depth)
        computing = (
            sum(n / rate for n, rate in zip(counts, rates, strict=True)) / efficiency.compute
        )
        fixed = efficiency.seconds_per_layer * len(work.model.layers)
        limits = {f"{place} memory bandwidth": reading, f"{place} compute": computing}
        limits["launch overhead"] = fixed
        return max(reading, computing) + fixed, max(limits, key=limits.__getitem__)

    decode, bottleneck = seconds(1, PROMPT)
    device = profile.gpu if profile.gpu and place == "gpu" else profile.host
    assumed = ["the processor's clock"] if place == "cpu" else ["the GPU kernels' efficiency"]
    figures = ("bandwidth", "matrix_16bit")
    assumed += [n for n in figures if hasattr(device, n) and getattr(device, n).basis == "assumed"]
    return Prediction(
        prefill_tps=round(PROMPT / seconds(PROMPT, PROMPT / 2)[0], 1),
        decode_tps=round(1 / decode, 1),
        bottleneck=bottleneck,
        assumed=tuple(assumed),
    )
