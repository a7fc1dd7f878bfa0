"""The time that a step takes: a roofline of the profile's figures, at the rates of `rates.py`."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from llmdeploy.arch.tensors import Role, TensorSpec
from llmdeploy.arch.work import RoutedExperts, Work
from llmdeploy.planner import sparse_costs
from llmdeploy.planner.gemm_costs import GemmTimes, recurrence_passes
from llmdeploy.planner.rates import Rates, gpu_passes, link_rate, peer_rate, rates_at
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.plans.plan import Speed
from llmdeploy.plans.sites import ALL_GPUS, CPU
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.formats import FORMATS
from pallas_kernels.heads import PAGE_SIZE

# Placements are compared on a request of these lengths.
_TYPICAL_PROMPT = 2048
_TYPICAL_ANSWER = 512
_CROSSING_SECONDS = 80e-6  # the host waits for one stage of a step, and starts the next
_ALL_REDUCE_SECONDS = 12e-6  # the latency between GPUs that have a link of their own

Seconds = defaultdict[str, float]  # by what limits the work: a bandwidth, compute or an overhead


@dataclass(frozen=True, kw_only=True)
class _MatrixGroup:
    """Matrices that cost the same for each byte."""

    site: str
    pinned: bool
    type: str
    only_logit_rows: bool  # they skip a prompt's other tokens, as the head does
    experts: RoutedExperts | None

    @property
    def active_fraction(self) -> float:
        """The fraction that one token uses."""
        return self.experts.top_k / self.experts.num_experts if self.experts else 1.0

    def touched_fraction(self, tokens: int) -> float:
        """The fraction that any of so many tokens uses, if routing is random."""
        return 1 - (1 - self.active_fraction) ** tokens


class StepCosts:
    """With `ideal`, times are at the profile's own figures and have no overhead."""

    def __init__(self, plan: ModelPlan, ideal: bool = False) -> None:
        self._plan = plan
        self._ideal = ideal
        self._rates = {site: rates_at(plan, site, ideal) for site in plan.sites}
        model = plan.model
        works_by_layer = [tuple(layer.work(model.hidden_size)) for layer in model.layers]
        kinds_of_layer = list(zip(works_by_layer, plan.layer_sites, strict=True))
        num_writing = model.num_writing_layers
        self._layers = Counter(kinds_of_layer)
        self._skipping_layers = Counter(kinds_of_layer[num_writing:])
        # On one device.
        self._bytes: Counter[_MatrixGroup] = Counter()
        self._weights: Counter[_MatrixGroup] = Counter()
        for spec in self._multiplied:
            tensor = plan.tensors[spec.name]
            experts = None
            if spec.role == Role.EXPERTS and spec.layer is not None:
                experts = next(work.experts for work in works_by_layer[spec.layer] if work.experts)
            group = _MatrixGroup(
                site=tensor.site,
                pinned=tensor.pinned,
                type=tensor.type,
                only_logit_rows=spec.name == model.head.anchor or (spec.layer or 0) >= num_writing,
                experts=experts,
            )
            weight_format = FORMATS[tensor.type]
            nbytes = tensor.total_bytes / model.tp_size
            self._bytes[group] += round(nbytes)
            self._weights[group] += round(nbytes / (weight_format.nbytes / weight_format.block))

    @cached_property
    def _multiplied(self) -> list[TensorSpec]:
        model = self._plan.model
        specs = (model.tensors[name] for name in self._plan.tensors if name in model.tensors)
        return list(filter(model.multiplies, specs))

    def speed(self, prompt: int, gen: int, depth: int, streams: int) -> Speed:
        """As `bench` measures it: all streams prefill, and then all decode."""
        chunk = self._plan.capacity.steps[-1].tokens
        full_chunks, rest = divmod(prompt * streams, chunk)
        prefill: Seconds = defaultdict(float)
        for count, tokens in ((full_chunks, chunk), (1, rest)):
            if count and tokens:
                step = self.seconds(tokens, ceil_div(tokens, prompt), depth + prompt / 2)
                for limit, seconds in step.items():
                    prefill[limit] += count * seconds
        decode = self.seconds(streams, streams, depth + prompt + gen / 2)
        return Speed(
            prompt=prompt,
            depth=depth,
            streams=streams,
            prefill_tps=_five_digits(prompt * streams / sum(prefill.values())),
            decode_tps=_five_digits(streams / sum(decode.values())),
            prefill_bottleneck=max(prefill, key=prefill.__getitem__),
            bottleneck=max(decode, key=decode.__getitem__),
        )

    def typical_seconds(self) -> float:
        speed = self.speed(_TYPICAL_PROMPT, _TYPICAL_ANSWER, depth=0, streams=1)
        return _TYPICAL_PROMPT / speed.prefill_tps + _TYPICAL_ANSWER / speed.decode_tps

    def bytes_read(self, tokens: int, depth: float) -> float:
        """By all devices, in a decode step of so many sequences."""
        total = sum(
            nbytes * group.touched_fraction(tokens) for group, nbytes in self._bytes.items()
        )
        for (works, _), count in self._layers.items():
            total += count * sum(self._state_bytes(work, tokens, depth) for work in works)
        return total * self._plan.model.tp_size

    def seconds(
        self, tokens: int, sequences: int, depth: float, every_logit: bool = False
    ) -> Seconds:
        """One step of `tokens` in all, each of which attends to `depth` tokens."""
        seconds: Seconds = defaultdict(float)
        logit_rows = tokens if every_logit else sequences
        for group in self._bytes:
            rates = self._rates[group.site]
            if rates.gemm:
                reading, computing = self._gemm_matmul_seconds(rates.gemm, group, tokens)
            else:
                rows = logit_rows if group.only_logit_rows else tokens
                reading, computing = self._matmul_seconds(rates, group, rows)
            _add(seconds, rates, reading, computing, over_link=group.pinned)
        for (works, site), count in self._layers.items():
            rates = self._rates[site]
            if rates.gemm:
                reading = self._gemm_layer_seconds(rates.gemm, works, tokens, sequences, depth)
                computing = 0.0
                launching = rates.gemm.layer_launch_seconds(works, tokens, sequences)
            else:
                state_bytes = sum(self._state_bytes(work, sequences, depth) for work in works)
                operations = sum(_state_operations(work, tokens, depth) for work in works)
                reading = state_bytes / rates.bandwidth
                computing = operations / rates.attention_operations
                launching = rates.layer_launch_seconds(works)
            skipped = self._skipping_layers[works, site] * (1 - logit_rows / tokens)
            _add(seconds, rates, count * reading, (count - skipped) * computing, over_link=False)
            seconds["launch overhead"] += count * launching
        if not self._ideal:
            logits = logit_rows * self._plan.model.head.output_size
            head_rates = self._rates[self._plan.head_site]
            seconds["launch overhead"] += head_rates.step_overhead_seconds(logits)
            seconds["transfers between devices"] += self._transfer_seconds(tokens)
        return seconds

    def _matmul_seconds(self, rates: Rates, group: _MatrixGroup, rows: int) -> tuple[float, float]:
        """The times to read the group's matrices, and to compute with them."""
        touched = group.touched_fraction(rows)
        rows_per_matrix = rows * group.active_fraction / touched
        touched *= self._expert_imbalance(group, rows)
        if group.pinned:
            crossing_link = self._bytes[group] * touched * gpu_passes(rows_per_matrix)
            reading = crossing_link / link_rate(self._plan.profile, self._ideal)
        else:
            reading = self._bytes[group] * touched / rates.bandwidth
        per_weight = rates.seconds_per_weight(group.type, rows_per_matrix)
        return reading, self._weights[group] * touched * per_weight

    def _gemm_matmul_seconds(
        self, gemm: GemmTimes, group: _MatrixGroup, tokens: int
    ) -> tuple[float, float]:
        """As `_matmul_seconds`, for the gemm kernels."""
        step = gemm.padded_step(tokens)
        touched = group.touched_fraction(tokens)
        passes = 1.0
        rows = step.logit_rows if group.only_logit_rows else step.tokens
        if group.experts and group.active_fraction < 1:
            passes, rows = gemm.expert_passes(tokens, group.experts, touched)
        imbalance = self._expert_imbalance(group, tokens)
        computing = self._weights[group] * passes * gemm.seconds_per_weight(rows)
        if group.pinned:  # a copy crosses the link first, and nothing runs meanwhile
            copying = self._bytes[group] * touched / link_rate(self._plan.profile)
            return (copying + computing) * imbalance, 0
        return self._bytes[group] * passes / gemm.bandwidth * imbalance, computing * imbalance

    def _gemm_layer_seconds(
        self, gemm: GemmTimes, works: tuple[Work, ...], tokens: int, sequences: int, depth: float
    ) -> float:
        """All of a layer but its matrix multiplications. Memory bandwidth limits it."""
        seconds = gemm.elementwise_seconds(works, self._plan.model.hidden_size, tokens)
        for work in works:
            if work.attention:
                keys = sparse_costs.attended_keys(work, depth)
                seconds += gemm.attention_seconds(work.attention, tokens, sequences, keys)
                seconds += sparse_costs.gemm_gathered_bytes(work, tokens, depth) / gemm.bandwidth
            elif work.recurrence:  # each pass of its loop goes over the state three times
                state_bytes = self._state_bytes(work, recurrence_passes(tokens, sequences), depth)
                seconds += 3 * state_bytes / gemm.bandwidth
        return seconds

    def _expert_imbalance(self, group: _MatrixGroup, rows: int) -> float:
        """Under expert parallelism, a step waits for the GPU whose experts were chosen most."""
        experts = group.experts
        if not experts or experts.num_local_experts == experts.num_experts or self._ideal:
            return 1
        tp_size = self._plan.model.tp_size
        touched = group.touched_fraction(rows)
        mean = experts.num_local_experts * touched
        # The expected maximum of `tp_size` binomial counts, relative to their mean.
        return min(1 + math.sqrt(1.3 * math.log(tp_size) * (1 - touched) / mean), tp_size)

    def _state_bytes(self, work: Work, sequences: int, depth: float) -> float:
        """What a block reads and writes of its KV cache or recurrent state."""
        total = sparse_costs.indexer_cache_bytes(work, self._plan.kv_cache_type, sequences, depth)
        if heads := work.attention:
            visible = min(sparse_costs.attended_keys(work, depth), heads.sliding_window or depth)
            total += sequences * visible * heads.page_bytes(self._plan.kv_cache_type) / PAGE_SIZE
        if work.recurrence:
            total += 2 * 4 * sequences * work.recurrence.state_size
        return total

    def _transfer_seconds(self, tokens: int) -> float:
        profile = self._plan.profile
        activation_bytes = 4 * tokens * self._plan.model.hidden_size
        if ALL_GPUS in self._rates:
            all_reduces = sum(
                count * work.all_reduces
                for (works, _), count in self._layers.items()
                for work in works
            )
            latency = _ALL_REDUCE_SECONDS
            if not profile.link.peers:
                latency *= 3
            if profile.cluster:
                latency *= 3
            return all_reduces * (latency + 2 * activation_bytes / peer_rate(profile))
        if not self._site_crossings:
            return 0
        rate = link_rate(profile) if CPU in self._rates else peer_rate(profile)
        return self._site_crossings * (_CROSSING_SECONDS + 2 * activation_bytes / rate)

    @cached_property
    def _site_crossings(self) -> int:
        """How often a step moves from one site to another."""
        plan = self._plan
        if len(self._rates) == 1:
            return 0

        def running_order(spec: TensorSpec) -> tuple[int, Role, bool]:
            layer = len(plan.model.layers) if spec.layer is None else spec.layer
            return layer, spec.role, spec.is_output

        matrices = sorted(self._multiplied, key=running_order)
        sites = [plan.embedding_site, *(plan.tensors[spec.name].site for spec in matrices)]
        return sum(site != next_site for site, next_site in pairwise(sites))


def _state_operations(work: Work, tokens: int, depth: float) -> float:
    """The arithmetic of attention or of a recurrence."""
    total = sparse_costs.indexer_operations(work, tokens, depth)
    if heads := work.attention:
        visible = min(sparse_costs.attended_keys(work, depth), heads.sliding_window or depth)
        total += 2 * tokens * heads.num_heads * (heads.head_dim + heads.v_head_dim) * visible
    if work.recurrence:
        total += work.recurrence.operations_per_value * tokens * work.recurrence.state_size
    return total


def _add(seconds: Seconds, rates: Rates, reading: float, computing: float, over_link: bool) -> None:
    """Counts overlapping reading and computing under whichever takes longer."""
    if reading <= computing:
        limit = f"{rates.device} compute"
    elif over_link:
        limit = "host link"
    else:
        limit = f"{rates.device} memory bandwidth"
    seconds[limit] += rates.overlapped(reading, computing)


def _five_digits(value: float) -> float:
    return float(f"{value:.5g}")
