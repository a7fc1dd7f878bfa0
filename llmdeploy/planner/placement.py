"""The placements worth predicting: layers dealt out to the GPUs, less what must leave to fit."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product

from llmdeploy.arch.tensors import Role
from llmdeploy.planner.memory import Limits, Usage, count_memory
from llmdeploy.planner.unplaced import OffloadUnit, Places, UnplacedModel, never_loaded
from llmdeploy.plans.capacity import Capacity
from llmdeploy.plans.model_plan import ModelPlan, ProjectorPlan
from llmdeploy.plans.plan import Memory
from llmdeploy.plans.sites import ALL_GPUS, CPU, GPU, HOST, pools_of

# The site of each layer before any offloading. None stands for the embedding and the head.
HomeSites = Mapping[int | None, str]
_OFFLOAD_ROUNDS = 3  # moving tensors moves a little scratch too, so one round may not be enough


@dataclass(frozen=True)
class Candidate:
    plan: ModelPlan
    memory: dict[str, Memory]
    projector: ProjectorPlan | None = None

    @property
    def offloaded_bytes(self) -> int:
        """The weights that are off the GPUs. The embedding does not count, as it costs no speed."""
        tensors = self.plan.tensors
        return sum(
            tensors[name].total_bytes
            for name, spec in self.plan.model.tensors.items()
            if tensors[name].place in (CPU, HOST) and spec.role != Role.EMBEDDING
        )


@dataclass(kw_only=True)
class Placer:
    """Places a model's tensors, for one split and one capacity."""

    unplaced: UnplacedModel
    capacity: Capacity
    split_ratios: Sequence[float] = ()  # of a layer split; by default, by each GPU's free memory
    other_models: Sequence[Usage] = ()  # the memory of a draft model or a projector
    limits: Limits = Limits()

    @cached_property
    def _plan(self) -> ModelPlan:
        return self.unplaced.plan.model_copy(update={"capacity": self.capacity})

    def candidates(self) -> Iterator[Candidate]:
        """First all on the GPUs. If that does not fit, each way of offloading until it does."""
        all_on_gpu = self._candidate(self._home_sites, offloaded={})
        yield all_on_gpu
        profile = self._plan.profile
        host = all_on_gpu.memory[HOST]
        shared_memory_is_full = profile.link.kind == "shared" and host.total >= host.capacity
        overflow = _gpu_overflow(all_on_gpu)
        if not overflow or shared_memory_is_full:
            return
        # A step on all GPUs together, or on several hosts, cannot leave for the CPU.
        gpus_only = self._plan.split in ("tensor", "expert") or profile.cluster
        targets = [HOST] if gpus_only else [HOST, CPU]
        for target, order in product(targets, self.unplaced.offload_orders):
            to_free = Counter(overflow)
            for _ in range(_OFFLOAD_ROUNDS):
                candidate = self._candidate(self._home_sites, self._offload(order, target, to_free))
                remaining = _gpu_overflow(candidate)
                if not remaining:
                    break
                to_free.update(remaining)
            yield candidate

    @cached_property
    def _home_sites(self) -> HomeSites:
        layers = [None, *range(len(self._plan.model.layers))]
        if self._plan.split == "layer":
            return self._split_by_layers(self._candidate(dict.fromkeys(layers, GPU), offloaded={}))
        if self._plan.kernels.backend == CPU:
            return dict.fromkeys(layers, CPU)
        return dict.fromkeys(layers, ALL_GPUS if self._plan.split else GPU)

    def _split_by_layers(self, on_first_gpu: Candidate) -> HomeSites:
        """Each GPU takes a run of layers, and a layer goes where its middle byte falls."""
        model = self._plan.model
        layer_bytes: Counter[int | None] = Counter()
        for i, layer in enumerate(model.layers):
            layer_bytes[i] = self._plan.state_bytes(layer)
        for name, spec in model.tensors.items():
            layer_bytes[spec.layer] += on_first_gpu.plan.tensors[name].bytes.get(GPU, 0)
        total = layer_bytes.total()
        ratios = self.split_ratios or self._room_for_layers(on_first_gpu.memory, total)
        ends = [end / sum(ratios) * total for end in accumulate(ratios)]

        def gpu_at(offset: float) -> str:
            return f"gpu:{min(sum(end <= offset for end in ends), len(ends) - 1)}"

        sites: dict[int | None, str] = {None: gpu_at(0)}
        filled = layer_bytes[None]
        for i in range(len(model.layers)):
            sites[i] = gpu_at(filled + layer_bytes[i] / 2)
            filled += layer_bytes[i]
        return sites

    def _room_for_layers(self, memory: Mapping[str, Memory], model_bytes: int) -> list[float]:
        """`memory` has the whole model on the first GPU, which also holds any other models."""
        first = memory[GPU]
        rooms: list[float] = []
        for pool in pools_of(ALL_GPUS, self._plan.profile):
            overhead = first.total - model_bytes if pool == GPU else first.scratch + first.reserve
            rooms.append(max(1, memory[pool].capacity - overhead))
        return rooms

    def _candidate(self, home_sites: HomeSites, offloaded: Places) -> Candidate:
        model = self._plan.model
        recipe_places = self.unplaced.recipe_places
        tensors = {}
        for name, info in self.unplaced.in_file.items():
            spec = model.tensors.get(name)
            if spec is None:
                tensors[name] = never_loaded(info)
                continue
            home = home_sites[model.tensors[spec.anchor].layer]
            place = (
                recipe_places.get(name)
                or recipe_places.get(spec.anchor)
                or offloaded.get(spec.anchor, home)
            )
            # A vector is too small to be worth a trip over the link, unless a rule asks for it.
            pinned = place == HOST and home != CPU and (spec.is_matrix or name in recipe_places)
            site = home if place in ("gpu", HOST) else place
            tensors[name] = self.unplaced.tensor_at(name, site, pinned)
        layer_sites = tuple(tensors[model.layer_anchor(i)].site for i in range(len(model.layers)))
        plan = self._plan.model_copy(update={"tensors": tensors, "layer_sites": layer_sites})
        return Candidate(plan, count_memory(plan, self.other_models, self.limits))

    def _offload(self, order: list[OffloadUnit], target: str, to_free: Counter[str]) -> Places:
        """Moves units until every GPU fits, then takes back any that the last one made room for."""
        to_free = to_free.copy()
        moved = []
        for unit in order:
            freed = self._bytes_freed(unit, target)
            if any(to_free[pool] > 0 for pool in freed):
                to_free.subtract(freed)
                moved.append((unit, freed))
        places: dict[str, str] = {}
        for unit, freed in reversed(moved):
            if all(to_free[pool] + nbytes <= 0 for pool, nbytes in freed.items()):
                to_free.update(freed)
            else:
                places |= {spec.name: target for spec in unit}
        return places

    def _bytes_freed(self, unit: OffloadUnit, target: str) -> Counter[str]:
        model = self._plan.model
        layer = unit[0].layer
        home = self._home_sites[layer]
        freed: Counter[str] = Counter()
        for spec in unit:
            freed.update(self.unplaced.tensor_at(spec.name, home).bytes)
            # A layer that attends on the CPU takes its KV cache along.
            if target == CPU and layer is not None and spec.name == model.layer_anchor(layer):
                freed[home] += self._plan.state_bytes(model.layers[layer])
        return freed


def _gpu_overflow(candidate: Candidate) -> dict[str, int]:
    """The bytes by which each GPU is too small."""
    return {
        name: pool.total - pool.capacity
        for name, pool in candidate.memory.items()
        if pool.total > pool.capacity and not name.startswith(HOST)
    }
