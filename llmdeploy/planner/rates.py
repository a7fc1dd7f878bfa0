"""What the kernels reach of a profile's figures. Every efficiency behind a prediction is here."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from llmdeploy.arch.config import DeltaNet, LatentAttention, Layer
from llmdeploy.planner.gemm_costs import GemmTimes
from llmdeploy.plans.plan import CPU, ModelPlan, cards_of
from llmdeploy.spec.profile import Host, Profile
from pallas_kernels.formats import FORMATS, Format

_ASSUMED_CLOCK = 3.5e9
# Operations a cycle that one core sustains in our kernels: with Q8_0 weights, and with F32.
_CPU_OPERATIONS = {
    "avx512-vnni": (210, 64),
    "avx2": (64, 28),
    "neon-i8mm": (100, 20),
    "neon-dot": (70, 20),
    "portable": (17, 17),
}
_UNPACKED_BY_A_PROCESSOR = 70e9  # weights a second: 128 lanes at 1.7 GHz, three instructions each
PROBED_COLUMNS = 4096
_ROW_OVERHEAD = 200  # on the CPU, rounding and storing cost as much as so many more columns
_WIDEST_TILE = 96  # tokens
_ASSUMED_LINK, _LINK_EFFICIENCY = 16e9, 0.85


@dataclass(frozen=True)
class Efficiency:
    bandwidth: float
    compute: float
    attention: float
    seconds_per_layer: float  # of a dense one
    seconds_per_step: float
    seconds_per_logit: float = 0


# The CPU rows were fitted on one machine. No GPU row has been measured.
_EFFICIENCIES = {
    ("cpu", "cpu"): Efficiency(0.94, 1.0, 0.8, 14e-6, 400e-6, 2.5e-9),
    ("xla", "cpu"): Efficiency(0.02, 0.3, 0.1, 300e-6, 200e-6, 2e-9),
    ("pallas", "gpu"): Efficiency(0.7, 0.35, 0.2, 10e-6, 40e-6),
    ("gemm", "gpu"): Efficiency(0.75, 0.65, 0, 0, 40e-6),  # `gemm_costs` counts the rest
    ("xla", "gpu"): Efficiency(0.4, 0.04, 0.02, 150e-6, 40e-6),
}
_IDEAL = Efficiency(1, 1, 1, 0, 0)


@dataclass(frozen=True)
class Rates:
    name: str
    efficiency: Efficiency
    peak_bandwidth: float
    quantized: float  # operations a second
    floats: float
    unpacking: float = math.inf  # weights a second
    instruction_set: str = ""  # of the CPU kernels, if those run
    gemm: GemmTimes | None = None  # if those kernels run

    @property
    def bandwidth(self) -> float:
        return self.peak_bandwidth * self.efficiency.bandwidth

    @property
    def attention(self) -> float:
        return self.floats * self.efficiency.attention

    def overlapped(self, reading: float, computing: float) -> float:
        """Where the two are close, neither hides the other completely."""
        if self.efficiency is _IDEAL:
            return max(reading, computing)
        power = 2 if self.instruction_set else 4
        return math.pow(reading**power + computing**power, 1 / power)

    def seconds_per_weight(self, type_name: str, rows: float) -> float:
        fmt = FORMATS[type_name]
        rate = self.quantized if fmt.codes else self.floats
        if self.instruction_set and self.efficiency is not _IDEAL:
            return 2 * _rows_worth(fmt, rows, self.instruction_set) / rate
        return 2 * rows / (rate * self.efficiency.compute) + passes(rows) / self.unpacking

    def seconds_per_layer(self, layer: Layer, tokens: int) -> float:
        """Routing, latent attention and the delta net each add launches to a dense layer's."""
        extra = {LatentAttention: 1.6, DeltaNet: 0.7}.get(type(layer.mixer), 0)
        return self.efficiency.seconds_per_layer * (1 + extra + 0.8 * bool(layer.experts))

    def seconds_per_step(self, logits: int) -> float:
        return self.efficiency.seconds_per_step + logits * self.efficiency.seconds_per_logit


def _rows_worth(fmt: Format, rows: float, instruction_set: str) -> float:
    """The CPU's work on a weight, in products of a Q8_0 or F32 weight with one row."""
    if not fmt.codes:
        as_integers = fmt.nbytes == 2 and rows >= 16 and instruction_set == "avx512-vnni"
        return 0.55 * rows + 6 if as_integers else rows
    decoding = 88 / fmt.run if fmt.grid else 2
    return decoding + rows * (1 + 0.12 * bool(fmt.minimum) + 0.08 * (fmt.group < 32))


def rates_at(network: ModelPlan, site: str, ideal: bool) -> Rates:
    profile, family = network.profile, network.kernels_at(site).family
    name = CPU if site == CPU else "gpu"
    efficiency = _IDEAL if ideal else _EFFICIENCIES[family, CPU if family == CPU else name]
    if site == CPU:
        quantized, floats = cpu_rates(profile.host)
        own = Rates(name, efficiency, profile.host.bandwidth.value, floats, floats)
        if family != CPU:
            return own
        narrow = (1 + _ROW_OVERHEAD / network.model.hidden_size) / (
            1 + _ROW_OVERHEAD / PROBED_COLUMNS
        )
        return replace(
            own,
            quantized=quantized / (1 if ideal else narrow),
            instruction_set=profile.host.instruction_set,
        )
    cards = [profile.cards[n] for n in cards_of(site, profile)]
    rate = min(card.matrix_16bit.value for card in cards)
    unpacking = (
        math.inf if ideal else min(card.processors for card in cards) * _UNPACKED_BY_A_PROCESSOR
    )
    own = Rates(
        name, efficiency, min(card.bandwidth.value for card in cards), rate, rate, unpacking
    )
    if family != "gemm" or ideal:
        return own
    kernels = network.kernels.model_copy(update={"processors": min(c.processors for c in cards)})
    times = GemmTimes(kernels, network.capacity, own.bandwidth, rate * efficiency.compute)
    return replace(own, gemm=times)


def passes(rows: float) -> int:
    """How often a GPU reads and unpacks a matrix for so many tokens."""
    return math.ceil(rows / _WIDEST_TILE)


def cpu_rates(host: Host) -> tuple[float, float]:
    quantized, floats = (
        figure.value if figure else each * host.cores * _ASSUMED_CLOCK
        for figure, each in zip(
            (host.matrix_int8, host.matrix_float),
            _CPU_OPERATIONS[host.instruction_set],
            strict=True,
        )
    )
    return quantized, floats


def link_rate(profile: Profile, ideal: bool = False) -> float:
    """At which one GPU reads host memory, while the host's other GPUs do the same."""
    link, host = profile.link, profile.host.bandwidth.value
    rate = link.bandwidth.value if link.bandwidth else _ASSUMED_LINK
    if link.kind == "shared":
        rate = profile.cards[0].bandwidth.value
    elif link.kind == "separate":
        rate = min(rate, host * profile.hosts / len(profile.cards))
    return rate * (1 if ideal else _LINK_EFFICIENCY)


def peer_rate(profile: Profile) -> float:
    """Without a link of their own, GPUs reach each other through the host."""
    peers = profile.link.peers
    rate = peers.value * _LINK_EFFICIENCY if peers else link_rate(profile) / 2
    return (
        min(rate, profile.cluster.bandwidth.value * _LINK_EFFICIENCY) if profile.cluster else rate
    )
