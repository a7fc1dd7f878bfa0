"""Predicted speed, from a profile's figures and a few stated efficiencies."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from llmdeploy.arch.config import EMBEDDING, DeltaNet, Mixer, block_of, is_matrix, layer_of
from llmdeploy.planner.gemm_costs import GemmTimes
from llmdeploy.planner.rates import Rates, link_rate, passes, peer_rate, rates_at
from llmdeploy.plans.plan import ALL_GPUS, CPU, ModelPlan, PlacedTensor, Prediction, Speed, cards_of
from pallas_kernels.formats import FORMATS
from pallas_kernels.heads import CACHE_TYPES, PAGE_SIZE
from pallas_kernels.reference_sizes import TILE_TOKENS

PROMPT, ANSWER = 512, 64  # the headline prediction is for one stream of these lengths
_TYPICAL_PROMPT, _TYPICAL_ANSWER = 2048, 512  # placements are compared on such a request
_CROSSING_SECONDS = 80e-6  # the host waits for one stage of a step, and starts the next
_COLLECTIVE_SECONDS = 12e-6


@dataclass(frozen=True)
class Matrices:
    """What the cost of a matrix depends on, but for its size."""

    site: str
    pinned: bool
    type: str
    share: float  # of it that one token uses
    head: bool


class StepCosts:
    """The time that steps take. With `ideal`, at the profile's figures and with no overhead."""

    def __init__(self, network: ModelPlan, ideal: bool = False) -> None:
        self._network, self._ideal = network, ideal
        self._rates = {site: rates_at(network, site, ideal) for site in network.sites}
        self._layers = Counter(zip(network.model.layers, network.layer_sites, strict=True))
        self._bytes, self._weights = Counter[Matrices](), Counter[Matrices]()
        model = network.model
        for name, tensor in self._multiplied.items():
            experts = model.layers[layer_of(name) or 0].experts
            share = experts.used / experts.count if experts and "_exps" in name else 1.0
            kind = Matrices(tensor.site, tensor.pinned, tensor.type, share, name == model.head)
            nbytes = sum(tensor.bytes.values()) / model.tp_size
            self._bytes[kind] += round(nbytes)
            self._weights[kind] += round(nbytes / _bytes_for_each_weight(tensor.type))

    @cached_property
    def _multiplied(self) -> dict[str, PlacedTensor]:
        """An embedding that is not also the head is only looked up."""
        model, tensors = self._network.model, self._network.tensors
        return {
            name: tensor
            for name, tensor in tensors.items()
            if tensor.bytes and is_matrix(name, tensor.shape) and (model.tied or name != EMBEDDING)
        }

    @cached_property
    def _crossings(self) -> int:
        """How often a step moves from one site to another."""
        network = self._network
        if len(network.sites) == 1:
            return 0

        def turn(name: str) -> tuple[int, int, bool]:
            if (layer := layer_of(name)) is None:
                return len(network.model.layers), 0, False
            block = ("mixer", "dense", "experts").index(block_of(name))
            return layer, block, "_down" in name or "_out" in name

        names = [EMBEDDING, *sorted(self._multiplied, key=turn)]
        return sum(a != b for a, b in pairwise(network.tensors[name].site for name in names))

    def bytes_read(self, tokens: int, depth: float) -> float:
        """By a step of one token from each of so many sequences."""
        weights = sum(n * _touched(kind.share, tokens) for kind, n in self._bytes.items())
        states = sum(
            n * self._mixing(x.mixer, tokens, tokens, depth)[0]
            for (x, _), n in self._layers.items()
        )
        return (weights + states) * self._network.model.tp_size

    def seconds(
        self, tokens: int, sequences: int, depth: float, every_logit: bool = False
    ) -> dict[str, float]:
        """Of one step, by what limits each part of it."""
        spent: dict[str, float] = defaultdict(float)
        logits = tokens if every_logit else sequences

        def add(rates: Rates, reading: float, computing: float, memory: str = "") -> None:
            limit = memory or f"{rates.name} memory bandwidth"
            limit = limit if reading > computing else f"{rates.name} compute"
            spent[limit] += rates.overlapped(reading, computing)

        for kind, nbytes in self._bytes.items():
            rates, rows = self._rates[kind.site], logits if kind.head else tokens
            if rates.gemm:
                reading, computing = self._gemm_seconds(rates.gemm, kind, tokens)
                add(rates, reading, computing, "host link" * kind.pinned)
                continue
            touched: float = _touched(kind.share, rows)
            each = rows * kind.share / touched  # rows for each matrix that is read
            touched *= self._imbalance(kind, rows)
            reading = nbytes * touched / rates.bandwidth
            if kind.pinned:
                reading = (
                    nbytes * touched * passes(each) / link_rate(self._network.profile, self._ideal)
                )
            computing = self._weights[kind] * touched * rates.seconds_per_weight(kind.type, each)
            add(rates, reading, computing, "host link" * kind.pinned)
        for (layer, site), count in self._layers.items():
            rates = self._rates[site]
            if gemm := rates.gemm:
                moving = gemm.activation_seconds(layer, self._network.model.hidden_size, tokens)
                if layer.heads:
                    moving += gemm.attention_seconds(layer.heads, tokens, sequences, depth)
                else:  # the recurrence is in float32, and passes over its state several times
                    chunks = max(sequences, tokens // TILE_TOKENS)
                    moving += 3 * self._mixing(layer.mixer, tokens, chunks, 0)[0] / gemm.bandwidth
                add(rates, count * moving, 0)
                spent["launch overhead"] += count * gemm.launch_seconds(layer, tokens, sequences)
                continue
            moved, operations = self._mixing(layer.mixer, tokens, sequences, depth)
            add(rates, count * moved / rates.bandwidth, count * operations / rates.attention)
            spent["launch overhead"] += count * rates.seconds_per_layer(layer, tokens)
        if not self._ideal:
            head = self._rates[self._network.head_site]
            spent["launch overhead"] += head.seconds_per_step(
                logits * self._network.model.vocab_size
            )
            spent["transfers between devices"] += self._transfers(tokens)
        return spent

    def _gemm_seconds(self, gemm: GemmTimes, kind: Matrices, tokens: int) -> tuple[float, float]:
        """Of reading, and of computing, such matrices with the gemm kernels."""
        shape, touched = gemm.padded(tokens), _touched(kind.share, tokens)
        reads, rows = 1.0, shape.logit_rows if kind.head else shape.tokens
        if kind.share < 1:
            experts = next(layer.experts for layer, _ in self._layers if layer.experts)
            reads, rows = gemm.expert_products(tokens, experts, touched)
        imbalance = self._imbalance(kind, tokens)
        if kind.pinned:
            reading = self._bytes[kind] * touched / link_rate(self._network.profile)
        else:
            reading = self._bytes[kind] * reads / gemm.bandwidth
        computing = self._weights[kind] * reads * gemm.seconds_per_weight(rows)
        if kind.pinned:  # a copy crosses the link first, and nothing runs meanwhile
            return (reading + computing) * imbalance, 0
        return reading * imbalance, computing * imbalance

    def _imbalance(self, kind: Matrices, rows: int) -> float:
        """With experts dealt out whole, a step waits for the GPU that was asked for the most."""
        model = self._network.model
        experts = model.layers[-1].experts
        if kind.share == 1 or not experts or not experts.held or self._ideal:
            return 1
        mean = experts.held * _touched(kind.share, rows)
        spread = math.sqrt(1.3 * math.log(model.tp_size) * (1 - mean / experts.held) / mean)
        return min(1 + spread, model.tp_size)

    def _mixing(
        self, mixer: Mixer, tokens: int, sequences: int, depth: float
    ) -> tuple[float, float]:
        """The bytes of state that a layer moves, and the operations that it does on them."""
        if isinstance(mixer, DeltaNet):
            values = mixer.delta.num_v_heads * mixer.delta.head_dim**2
            return 8 * sequences * values, 14 * tokens * values
        heads, kind = mixer.heads, CACHE_TYPES[self._network.capacity.cache_type]
        seen = min(depth, heads.sliding_window or depth)
        operations = 2 * tokens * heads.num_heads * (heads.head_dim + heads.v_head_dim) * seen
        return sequences * seen * heads.page_bytes(kind) / PAGE_SIZE, operations

    def _transfers(self, tokens: int) -> float:
        network, model = self._network, self._network.model
        nbytes = 4 * tokens * model.hidden_size
        if ALL_GPUS in network.sites:
            sums = sum(
                1 + ("mixer" in x.divided and len(x.divided) > 1) for x in model.layers if x.divided
            )
            latency = _COLLECTIVE_SECONDS * (1 if network.profile.link.peers else 3)
            latency *= 3 if network.profile.cluster else 1
            return sums * (latency + 2 * nbytes / peer_rate(network.profile))
        if not self._crossings:
            return 0
        rate = link_rate(network.profile) if CPU in network.sites else peer_rate(network.profile)
        return self._crossings * (_CROSSING_SECONDS + 2 * nbytes / rate)

    def speed(self, prompt: int, gen: int, depth: int, streams: int) -> Speed:
        """As `bench` measures it: all streams prefill, and then all decode."""
        chunk, total = self._network.capacity.steps[-1].tokens, prompt * streams
        prefill: dict[str, float] = defaultdict(float)
        for count, tokens in ((total // chunk, chunk), (1, total % chunk)):
            if count and tokens:
                step = self.seconds(tokens, -(-tokens // prompt), depth + prompt / 2)
                for limit, seconds in step.items():
                    prefill[limit] += count * seconds
        decode = self.seconds(streams, streams, depth + prompt + gen / 2)
        return Speed(
            prompt=prompt,
            depth=depth,
            streams=streams,
            prefill_tps=_rounded(total / sum(prefill.values())),
            decode_tps=_rounded(streams / sum(decode.values())),
            prefill_bottleneck=max(prefill, key=prefill.__getitem__),
            bottleneck=max(decode, key=decode.__getitem__),
        )

    def typical_seconds(self) -> float:
        speed = self.speed(_TYPICAL_PROMPT, _TYPICAL_ANSWER, 0, 1)
        return _TYPICAL_PROMPT / speed.prefill_tps + _TYPICAL_ANSWER / speed.decode_tps


def _rounded(speed: float) -> float:
    return float(f"{speed:.5g}")


def _touched(share: float, tokens: int) -> float:
    return 1 - (1 - share) ** tokens


def _bytes_for_each_weight(type_name: str) -> float:
    return FORMATS[type_name].nbytes / FORMATS[type_name].block


def predict(network: ModelPlan) -> Prediction:
    work, capacity = StepCosts(network), network.capacity
    deepest = max(0, capacity.context - PROMPT - ANSWER)
    cases = [(depth, 1) for depth in sorted({min(deepest, 4096), min(deepest, 32768)}) if depth]
    cases += [(0, capacity.parallel)] * (capacity.parallel > 1)
    return Prediction(
        **work.speed(PROMPT, ANSWER, 0, 1).model_dump(),
        others=tuple(work.speed(PROMPT, ANSWER, *case) for case in cases),
        assumed=_assumptions(network),
    )


def _assumptions(network: ModelPlan) -> tuple[str, ...]:
    profile, figures = network.profile, {}
    on_gpus = network.sites != [CPU]
    if CPU in network.sites:
        figures["the CPU's matrix rate"] = profile.host.matrix_int8
        figures["the host's bandwidth"] = profile.host.bandwidth
    if on_gpus:
        card = profile.cards[cards_of(network.sites[-1], profile)[0]]
        figures["the GPU kernels' efficiency"] = None
        figures |= {"the GPU's bandwidth": card.bandwidth, "its matrix rate": card.matrix_16bit}
    if on_gpus and any(t.pinned or t.bytes and t.site == CPU for t in network.tensors.values()):
        figures["the link's rate"] = profile.link.bandwidth
    if network.split:
        figures["the rate between GPUs"] = profile.link.peers
    return tuple(
        name for name, figure in figures.items() if not figure or figure.basis == "assumed"
    )
