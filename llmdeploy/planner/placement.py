"""The placements worth predicting: layers dealt to GPUs, less what has to go to fit."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, product

from llmdeploy.arch.config import (
    EMBEDDING,
    DeltaNet,
    ModelConfig,
    block_of,
    is_matrix,
    layer_of,
)
from llmdeploy.arch.parts import parts_of
from llmdeploy.checkpoint.header import TensorInfo
from llmdeploy.planner.memory import Limits, Usage, count_memory
from llmdeploy.plans.plan import (
    ALL_GPUS,
    CPU,
    GPU,
    HOST,
    Memory,
    ModelPlan,
    PlacedTensor,
    ProjectorPlan,
    pools_of,
)
from pallas_kernels.layout import packed_shape

Places = Mapping[str, str]  # a tensor's name to `gpu`, `gpu:N`, `host` or `cpu`
Unit = list[str]  # matrices that move together


@dataclass(frozen=True)
class Candidate:
    network: ModelPlan
    memory: dict[str, Memory]
    projector: ProjectorPlan | None = None


@dataclass
class Tensors:
    """A model's tensors under one split, with all that does not depend on the context."""

    blank: ModelPlan  # without placement
    stored: Mapping[str, TensorInfo]
    ruled: Places
    _placed: dict[tuple[str, str, bool], PlacedTensor] = field(default_factory=dict)

    @cached_property
    def anchors(self) -> dict[str, str]:
        """Each tensor that is loaded, and the matrix whose site it follows if no rule says."""
        model = self.blank.model
        loaded = (name for name, info in self.stored.items() if parts_of(model, name, info.shape))
        return {name: self._anchor(name) for name in loaded}

    def _anchor(self, name: str) -> str:
        model, weight = self.blank.model, f"{name.rpartition('.')[0]}.weight"
        if weight in self.stored and is_matrix(weight, self.stored[weight].shape):
            return weight
        if (layer := layer_of(name)) is None:
            return model.head if name.startswith("output") else mixer_output(model, 0)
        if block_of(name) == "mixer":
            return mixer_output(model, layer)
        return f"blk.{layer}.{'ffn_gate_inp' if model.layers[layer].experts else 'ffn_down'}.weight"

    def placed(self, name: str, site: str, pinned: bool = False) -> PlacedTensor:
        if (key := (name, site, pinned)) not in self._placed:
            info, pools, blank = self.stored[name], Counter[str](), self.blank
            for part in parts_of(blank.model, name, info.shape).values():
                shape = part.shape
                if is_matrix(name, info.shape):
                    shape = packed_shape(blank.kernels_at(site).layout(info.type), shape)
                for pool in pools_of(site, blank.profile, pinned):
                    pools[pool] += 4 * math.prod(shape)
            self._placed[key] = PlacedTensor(info.type, info.shape, site, pinned, dict(pools))
        return self._placed[key]

    @cached_property
    def orders(self) -> list[list[Unit]]:
        """Orders in which to give matrices up. What a token reads least of always goes first."""
        model, units = self.blank.model, defaultdict[tuple[str, int, bool], Unit](list)
        for name in dict.fromkeys(self.anchors.values()):
            if name not in self.ruled and (layer := layer_of(name)) is not None:
                block = block_of(name)
                units[block, layer, block == "experts" and "ffn_down" in name].append(name)
        experts, dense, mixers = (
            [units[key] for key in sorted(units) if key[0] == block]
            for block in ("experts", "dense", "mixer")
        )
        layers = sorted(mixers + dense, key=lambda unit: layer_of(unit[0]) or 0)
        looked_up = [[EMBEDDING]] * (not model.tied and EMBEDDING not in self.ruled)
        head = [[model.head]] * (model.head not in self.ruled)
        firsts = [experts + looked_up, looked_up + experts][: 1 + bool(experts and looked_up)]
        return [first + rest + head for first, rest in product(firsts, (dense + mixers, layers))]


def mixer_output(model: ModelConfig, layer: int) -> str:
    recurrent = isinstance(model.layers[layer].mixer, DeltaNet)
    return f"blk.{layer}.{'ssm_out' if recurrent else 'attn_output'}.weight"


@dataclass
class Placer:
    """Places tensors for one capacity."""

    tensors: Tensors
    blank: ModelPlan
    shares: Sequence[float]
    guests: Sequence[Usage]
    limits: Limits

    def candidates(self) -> Iterator[Candidate]:
        yield (whole := self._candidate(self._homes, {}))
        host, shared = whole.memory[HOST], self.blank.profile.link.kind == "shared"
        if not (over := self._over(whole)) or shared and host.total >= host.capacity:
            return
        spread = self.blank.split in ("tensor", "expert") or self.blank.profile.cluster
        for target, order in product([HOST] if spread else [HOST, CPU], self.tensors.orders):
            shed = Counter(over)
            for _ in range(3):  # moving tensors moves a little scratch too
                candidate = self._candidate(self._homes, self._shed(order, target, shed))
                if not (still := self._over(candidate)):
                    break
                shed.update(still)
            yield candidate

    @cached_property
    def _homes(self) -> dict[int | None, str]:
        """The site of each layer, and of the model's two ends."""
        blank, layers = self.blank, [None, *range(len(self.blank.model.layers))]
        if blank.split != "layer":
            site = CPU if blank.kernels.backend == CPU else ALL_GPUS if blank.split else GPU
            return dict.fromkeys(layers, site)
        first = self._candidate(dict.fromkeys(layers, GPU), {})
        sizes = Counter[int | None](
            dict(enumerate(map(blank.capacity.state_bytes, blank.model.layers)))
        )
        for name, tensor in first.network.tensors.items():
            sizes[layer_of(name)] += tensor.bytes.get(GPU, 0)
        shares = self.shares or self._rooms(first.memory, sizes.total())
        ends = [end / sum(shares) * sizes.total() for end in accumulate(shares)]
        homes, filled = {}, 0
        for layer in layers:
            middle = 0 if layer is None else filled + sizes[layer] / 2
            homes[layer] = f"gpu:{min(sum(end <= middle for end in ends), len(ends) - 1)}"
            filled += sizes[layer]
        return homes

    def _rooms(self, memory: Mapping[str, Memory], model_bytes: int) -> list[float]:
        """Each GPU's memory for layers. The first also holds the guests."""
        first, pools = memory[GPU], pools_of(ALL_GPUS, self.blank.profile)
        fixed = [first.total - model_bytes] + [first.scratch + first.reserve] * (len(pools) - 1)
        return [max(1, memory[pool].capacity - n) for pool, n in zip(pools, fixed, strict=True)]

    def _candidate(self, homes: Mapping[int | None, str], moved: Places) -> Candidate:
        tensors, ruled, placed = self.tensors, self.tensors.ruled, {}
        for name, info in tensors.stored.items():
            if (anchor := tensors.anchors.get(name)) is None:
                placed[name] = PlacedTensor(info.type, info.shape, CPU, False, {})
                continue
            home = homes[layer_of(anchor)]
            place = ruled.get(name) or ruled.get(anchor) or moved.get(anchor, home)
            # A vector is too small to be worth a trip over the link, unless a rule asks for it.
            pinned = place == HOST and home != CPU and (name == anchor or name in ruled)
            placed[name] = tensors.placed(name, home if place in ("gpu", HOST) else place, pinned)
        model = self.blank.model
        sites = tuple(placed[mixer_output(model, i)].site for i in range(len(model.layers)))
        network = self.blank.model_copy(update={"tensors": placed, "layer_sites": sites})
        return Candidate(network, count_memory(network, self.guests, self.limits))

    def _over(self, candidate: Candidate) -> dict[str, int]:
        pools = ((name, pool.total - pool.capacity) for name, pool in candidate.memory.items())
        return {name: over for name, over in pools if over > 0 and not name.startswith(HOST)}

    def _shed(self, order: list[Unit], target: str, over: Counter[str]) -> Places:
        """Moves units until every GPU fits, then takes back any that the last one made room for."""
        over, gone = over.copy(), []
        for unit in order:
            freed = self._freed(unit, target)
            if any(over[pool] > 0 for pool in freed):
                over.subtract(freed)
                gone.append((unit, freed))
        moved: dict[str, str] = {}
        for unit, freed in reversed(gone):
            if all(over[pool] + nbytes <= 0 for pool, nbytes in freed.items()):
                over.update(freed)
            else:
                moved |= dict.fromkeys(unit, target)
        return moved

    def _freed(self, unit: Unit, target: str) -> Counter[str]:
        model, layer = self.blank.model, layer_of(unit[0])
        home, freed = self._homes[layer], Counter[str]()
        for name in unit:
            freed.update(self.tensors.placed(name, home).bytes)
        if target == CPU and layer is not None and mixer_output(model, layer) in unit:
            freed[home] += self.blank.capacity.state_bytes(model.layers[layer])
        return freed
