"""What the kernels reach of a profile's figures. Every efficiency behind a prediction is here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llmdeploy.arch.work import Work
from llmdeploy.ops.cpu.sizes import multiplies_as_int16
from llmdeploy.planner.gemm_costs import GemmTimes
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.plans.sites import CPU, cards_of
from llmdeploy.spec.profile import Profile
from pallas_kernels.formats import FORMATS, Format
from pallas_kernels.gpu_sizes import TYPICAL_TILE_TOKENS

_ASSUMED_CLOCK = 3.5e9
# Operations a cycle that one core sustains in our kernels: with Q8_0 weights, and with F32.
_CPU_OPERATIONS = {
    "avx512-vnni": (210, 64),
    "avx2": (64, 28),
    "neon-i8mm": (100, 20),
    "neon-dot": (70, 20),
    "portable": (17, 17),
}
# Weights a second on one GPU processor: 128 lanes at 1.7 GHz, and three instructions for each.
_DEQUANTIZED_PER_PROCESSOR = 70e9
PROBED_COLUMNS = 4096  # of the matrices with which `profile probe` measures the CPU
_ROW_OVERHEAD = 200  # on the CPU, quantizing a row and storing cost as much as so many more columns
_ASSUMED_LINK_BANDWIDTH = 16e9
_LINK_EFFICIENCY = 0.85


@dataclass(frozen=True, kw_only=True)
class Efficiency:
    # Fractions of the profile's figures.
    bandwidth: float
    compute: float
    attention: float
    # Overheads.
    seconds_per_layer: float = 0  # for a llama layer
    seconds_per_step: float = 0
    seconds_per_logit: float = 0


# By kernel family and device. The CPU rows were fitted on one machine. No GPU row is measured.
# fmt: off
_EFFICIENCIES = {
    ("cpu", "cpu"): Efficiency(
        bandwidth=0.94, compute=1.0, attention=0.8,
        seconds_per_layer=14e-6, seconds_per_step=400e-6, seconds_per_logit=2.5e-9,
    ),
    ("xla", "cpu"): Efficiency(
        bandwidth=0.02, compute=0.3, attention=0.1,
        seconds_per_layer=300e-6, seconds_per_step=200e-6, seconds_per_logit=2e-9,
    ),
    ("pallas", "gpu"): Efficiency(
        bandwidth=0.7, compute=0.35, attention=0.2, seconds_per_layer=10e-6, seconds_per_step=40e-6
    ),
    # `gemm_costs` counts attention and launches.
    ("gemm", "gpu"): Efficiency(bandwidth=0.75, compute=0.65, attention=0, seconds_per_step=40e-6),
    ("xla", "gpu"): Efficiency(
        bandwidth=0.4, compute=0.04, attention=0.02,
        seconds_per_layer=150e-6, seconds_per_step=40e-6,
    ),
}
# fmt: on
_IDEAL = Efficiency(bandwidth=1, compute=1, attention=1)


@dataclass(frozen=True, kw_only=True)
class Rates:
    """How fast one site reads and computes."""

    device: str  # cpu or gpu
    efficiency: Efficiency
    peak_bandwidth: float
    quantized_operations: float  # a second, with quantized weights
    float_operations: float
    dequantized_weights: float = math.inf  # a second
    instruction_set: str = ""  # set if the cpu kernels run
    gemm: GemmTimes | None = None  # set if the gemm kernels run

    @property
    def bandwidth(self) -> float:
        return self.peak_bandwidth * self.efficiency.bandwidth

    @property
    def attention_operations(self) -> float:
        return self.float_operations * self.efficiency.attention

    def overlapped(self, reading: float, computing: float) -> float:
        """The time for both. Where they are close, neither hides the other completely."""
        if self.efficiency is _IDEAL:
            return max(reading, computing)
        power = 2 if self.instruction_set else 4
        return math.pow(reading**power + computing**power, 1 / power)

    def seconds_per_weight(self, type_name: str, rows: float) -> float:
        """To multiply one weight with so many rows of activations."""
        weight_format = FORMATS[type_name]
        rate = self.quantized_operations if weight_format.codes else self.float_operations
        if self.instruction_set and self.efficiency is not _IDEAL:
            return 2 * _cpu_work_per_weight(weight_format, rows, self.instruction_set) / rate
        multiplying = 2 * rows / (rate * self.efficiency.compute)
        return multiplying + gpu_passes(rows) / self.dequantized_weights

    def layer_launch_seconds(self, works: Sequence[Work]) -> float:
        launches = sum((work.extra_launch_fraction for work in works), start=1.0)
        return self.efficiency.seconds_per_layer * launches

    def step_overhead_seconds(self, logits: int) -> float:
        return self.efficiency.seconds_per_step + logits * self.efficiency.seconds_per_logit


def _cpu_work_per_weight(weight_format: Format, rows: float, instruction_set: str) -> float:
    """Counted in products of one row with a Q8_0 or F32 weight. The factors are fitted."""
    if not weight_format.codes:
        return (
            0.55 * rows + 6 if multiplies_as_int16(weight_format, instruction_set, rows) else rows
        )
    unpacking = 88 / weight_format.grid_entry_size if weight_format.grid else 2
    per_row = 1.0
    if weight_format.minimum:
        per_row += 0.12
    if weight_format.group < 32:
        per_row += 0.08
    return unpacking + rows * per_row


def gpu_passes(rows: float) -> int:
    """How often a GPU reads and dequantizes a matrix, for so many tokens."""
    return math.ceil(rows / TYPICAL_TILE_TOKENS)


def rates_at(plan: ModelPlan, site: str, ideal: bool) -> Rates:
    """With `ideal`, the profile's own figures."""
    family = plan.kernels_at(site).family
    device = "cpu" if site == CPU else "gpu"
    # The cpu kernels also stand in for emulated GPUs.
    efficiency = _IDEAL if ideal else _EFFICIENCIES[family, "cpu" if family == "cpu" else device]
    if site == CPU:
        return _cpu_rates(plan, efficiency)
    return _gpu_rates(plan, site, efficiency)


def _cpu_rates(plan: ModelPlan, efficiency: Efficiency) -> Rates:
    host = plan.profile.host
    quantized_per_cycle, float_per_cycle = _CPU_OPERATIONS[host.instruction_set]
    floats = float_per_cycle * host.cores * _ASSUMED_CLOCK
    if host.matrix_float:
        floats = host.matrix_float.value
    rates = Rates(
        device="cpu",
        efficiency=efficiency,
        peak_bandwidth=host.bandwidth.value,
        quantized_operations=floats,
        float_operations=floats,
    )
    if plan.cpu_kernels.family != "cpu":  # the reference kernels multiply in float32
        return rates
    quantized = quantized_per_cycle * host.cores * _ASSUMED_CLOCK
    if host.matrix_int8:
        quantized = host.matrix_int8.value
    if efficiency is not _IDEAL:  # a narrow model spends more of its time on each row's overhead
        probed_overhead = 1 + _ROW_OVERHEAD / PROBED_COLUMNS
        quantized /= (1 + _ROW_OVERHEAD / plan.model.hidden_size) / probed_overhead
    return replace(rates, quantized_operations=quantized, instruction_set=host.instruction_set)


def _gpu_rates(plan: ModelPlan, site: str, efficiency: Efficiency) -> Rates:
    """Several cards go at the pace of the slowest."""
    cards = [plan.profile.cards[number] for number in cards_of(site, plan.profile)]
    operations = min(card.matrix_16bit.value for card in cards)
    processors = min(card.processors for card in cards)
    rates = Rates(
        device="gpu",
        efficiency=efficiency,
        peak_bandwidth=min(card.bandwidth.value for card in cards),
        quantized_operations=operations,
        float_operations=operations,
    )
    if efficiency is _IDEAL:
        return rates
    rates = replace(rates, dequantized_weights=processors * _DEQUANTIZED_PER_PROCESSOR)
    if plan.kernels.family != "gemm":
        return rates
    kernels = plan.kernels.model_copy(update={"processors": processors})
    gemm = GemmTimes(kernels, plan.capacity, rates.bandwidth, operations * efficiency.compute)
    return replace(rates, gemm=gemm)


def link_rate(profile: Profile, ideal: bool = False) -> float:
    """The bytes a second at which one GPU reads host memory, while the host's others do too."""
    link = profile.link
    rate = link.bandwidth.value if link.bandwidth else _ASSUMED_LINK_BANDWIDTH
    if link.kind == "shared":
        rate = profile.cards[0].bandwidth.value
    elif link.kind == "separate":
        rate = min(rate, profile.host.bandwidth.value * profile.num_hosts / len(profile.cards))
    return rate if ideal else rate * _LINK_EFFICIENCY


def peer_rate(profile: Profile) -> float:
    """The bytes a second between GPUs. Without a link of their own, they go through the host."""
    peers = profile.link.peers
    rate = peers.value * _LINK_EFFICIENCY if peers else link_rate(profile) / 2
    if profile.cluster:
        return min(rate, profile.cluster.bandwidth.value * _LINK_EFFICIENCY)
    return rate
