"""A language model before placement, with all that stays the same while the planner searches."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from llmdeploy.arch.from_header import read_model_config
from llmdeploy.arch.tensors import Role, TensorSpec
from llmdeploy.checkpoint.header import Header, TensorInfo
from llmdeploy.checkpoint.source import inspect_source
from llmdeploy.errors import InputError
from llmdeploy.planner.adapters import with_adapters
from llmdeploy.planner.kernel_choice import choose_kernels
from llmdeploy.planner.kernel_limits import check_sizes, weight_type_problem
from llmdeploy.planner.model_overrides import with_overrides
from llmdeploy.plans.capacity import Capacity
from llmdeploy.plans.model_plan import Kernels, ModelPlan, PlacedTensor
from llmdeploy.plans.sites import CPU, pools_of
from llmdeploy.spec.profile import Profile
from llmdeploy.spec.recipe import Recipe

Places = Mapping[str, str]  # from a tensor's name to `gpu`, `gpu:N`, `host` or `cpu`
OffloadUnit = list[TensorSpec]  # matrices of one layer that leave the GPU together


def read_model(recipe: Recipe, profile: Profile) -> tuple[ModelPlan, Header]:
    """A plan that has its model and kernels, but no capacity or placement yet."""
    source, header = inspect_source(recipe)
    header, adapters = with_adapters(with_overrides(header, recipe.model), recipe.model)
    speculative = recipe.serving.speculative
    model = read_model_config(
        header, with_mtp_layer=bool(speculative and speculative.type == "mtp")
    )
    kernels, cpu_kernels = choose_kernels(recipe, profile)
    plan = ModelPlan(
        source=source,
        adapters=adapters,
        weights=recipe.model.weights,
        profile=profile,
        kernels=kernels,
        cpu_kernels=cpu_kernels,
        model=model,
        split=None,
        capacity=Capacity(context=1, parallel=1, cache_tokens=1, cache_type="f16", steps=()),
        layer_sites=(),
        tensors={},
    )
    for name, info in header.tensors.items():
        problem = weight_type_problem(info.type, plan) if name in model.tensors else None
        if problem:
            raise InputError(f"{header.name}: {name} is {info.type}, {problem}")
    check_sizes(kernels.family, model, header.tensors, recipe.quantization.kv_cache)
    return plan, header


def place_tensor(
    spec: TensorSpec, type_name: str, site: str, kernels: Kernels, profile: Profile, *, pinned: bool
) -> PlacedTensor:
    """Counts the tensor's bytes at a site, exactly as the loader allocates them."""
    words = 0  # both packed matrices and float32 arrays have four bytes for each element
    for weight in spec.weights:
        words += math.prod(
            kernels.packed_shape(weight, type_name) if spec.is_matrix else weight.shape
        )
    by_pool: Counter[str] = Counter()
    for pool in pools_of(site, profile, pinned):
        by_pool[pool] += 4 * words
    return PlacedTensor(type_name, spec.shape, site, pinned, dict(by_pool))


def never_loaded(info: TensorInfo) -> PlacedTensor:
    return PlacedTensor(info.type, info.shape, CPU, pinned=False, bytes={})


@dataclass
class UnplacedModel:
    """The model under one split."""

    plan: ModelPlan
    in_file: Mapping[str, TensorInfo]
    recipe_places: Places  # what the recipe has decided
    _placed: dict[tuple[str, str, bool], PlacedTensor] = field(default_factory=dict)

    def tensor_at(self, name: str, site: str, pinned: bool = False) -> PlacedTensor:
        key = (name, site, pinned)
        if key not in self._placed:
            self._placed[key] = place_tensor(
                self.plan.model.tensors[name],
                self.in_file[name].type,
                site,
                self.plan.kernels_at(site),
                self.plan.profile,
                pinned=pinned,
            )
        return self._placed[key]

    @cached_property
    def offload_orders(self) -> list[list[OffloadUnit]]:
        """The orders worth trying, in which to move matrices off the GPU.

        What a token reads least of goes first: experts and the embedding, either way round. Then
        come all dense networks before any attention, or else whole layers. The head goes last.
        """
        model = self.plan.model
        experts = self._offload_units(Role.EXPERTS)
        dense = self._offload_units(Role.FEED_FORWARD)
        attention = self._offload_units(Role.ATTENTION)
        by_layer = sorted(attention + dense, key=lambda unit: unit[0].layer or 0)
        outside = [spec for unit in self._offload_units(Role.EMBEDDING) for spec in unit]
        embedding = [[spec] for spec in outside if not model.multiplies(spec)]
        head = [[spec] for spec in outside if model.multiplies(spec)]
        head += self._offload_units(Role.HEAD)
        beginnings = [experts + embedding]
        if experts and embedding:
            beginnings.append(embedding + experts)
        return [
            beginning + rest + head
            for beginning in beginnings
            for rest in (dense + attention, by_layer)
        ]

    def _offload_units(self, role: Role) -> list[OffloadUnit]:
        """One for each layer. Experts are large, so their down projection is a unit of its own."""
        units: dict[tuple[int, bool], OffloadUnit] = defaultdict(list)
        for spec in self.plan.model.tensors.values():
            if spec.role == role and spec.is_matrix and spec.name not in self.recipe_places:
                is_output = self.plan.model.tensors[spec.anchor].is_output
                units[spec.layer or 0, role == Role.EXPERTS and is_output].append(spec)
        return [units[key] for key in sorted(units)]
