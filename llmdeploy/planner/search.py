"""Finds the fastest split and placement that fit, and the context if the recipe states none.

Unless the recipe states its size, the KV cache holds one context here. `cache_size.py` grows it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from llmdeploy.planner.draft_model import DraftModel
from llmdeploy.planner.kernel_choice import step_shapes
from llmdeploy.planner.memory import (
    Limits,
    Usage,
    count_memory,
    excess,
    language_model_usage,
    projector_usage,
)
from llmdeploy.planner.placement import Candidate, Placer
from llmdeploy.planner.pooling import pooling_capacity
from llmdeploy.planner.speed import StepCosts
from llmdeploy.planner.unplaced import UnplacedModel
from llmdeploy.plans.capacity import Capacity
from llmdeploy.plans.model_plan import ProjectorPlan
from llmdeploy.plans.sites import HOST
from llmdeploy.spec.recipe import Recipe
from pallas_kernels.heads import CACHE_BLOCK

_DEFAULT_PARALLEL = 4
# An unstated context starts at the baseline and doubles. If the baseline does not fit, it halves.
_BASELINE_CONTEXT = 4096
_SMALLEST_DEFAULT_CONTEXT = 2048
_LARGEST_DEFAULT_CONTEXT_ON_CPU = 32768
_LARGEST_DEFAULT_CONTEXT_ON_GPU = 131072
_LARGEST_DEFAULT_POOLING_CONTEXT = 8192
# A context that nobody asked for must not crowd the host, or push many weights off the GPU.
MAX_FRACTION_OF_HOST = 0.8
_TOLERATED_SLOWDOWN = 1.03
_SMALLEST_ADVISED_CONTEXT = 512
_QUANTIZED_CACHE_TYPES = ("q8_0", "q4_0")
_SPARE_CHECKPOINTS = 2  # a conversation that fills the cache still has room for its two
_PROJECTOR_ON_CPU_PENALTY = 1.05  # a projector leaves the GPU only if text gains more than this


@dataclass(kw_only=True)
class Search:
    recipe: Recipe
    models: Sequence[UnplacedModel]  # the model under each split that is allowed
    draft: DraftModel | None
    projectors: Sequence[ProjectorPlan | None]  # at each site where it may run, the best first
    limits: Limits

    def best(self) -> Candidate:
        """If nothing fits, the candidate that comes closest."""
        serving = self.recipe.serving
        if serving.context:
            return self._fastest(serving.context)
        plan = self.models[0].plan
        largest = min(
            plan.model.trained_context_length,
            _LARGEST_DEFAULT_CONTEXT_ON_GPU
            if plan.kernels.on_gpu
            else _LARGEST_DEFAULT_CONTEXT_ON_CPU,
        )
        if plan.model.pooling_head:
            largest = min(largest, _LARGEST_DEFAULT_POOLING_CONTEXT)
        if serving.cache_tokens:
            return self._fastest(min(largest, serving.cache_tokens))
        best = self._fastest(min(largest, _BASELINE_CONTEXT))
        if excess(best.memory):
            return self._fastest(min(largest, _SMALLEST_DEFAULT_CONTEXT))
        tolerated_seconds = _TOLERATED_SLOWDOWN * self._seconds(best)
        for context in reversed(_halvings(largest, _BASELINE_CONTEXT + 1)):
            candidate = self._fastest(context)
            if excess(candidate.memory) or _crowds_host(candidate, best):
                break
            if self._seconds(candidate) > tolerated_seconds:
                break
            best = candidate
        return best

    def remedies(self, failed: Capacity) -> tuple[str, ...]:
        """Changes to the recipe, each of which is enough to make it fit."""
        context = failed.context
        stated_cache_tokens = self.recipe.serving.cache_tokens
        power_of_two_below = 1 << ((context - 1).bit_length() - 1)
        contexts = _halvings(power_of_two_below, _SMALLEST_ADVISED_CONTEXT)
        cache_types = ["f16", *_QUANTIZED_CACHE_TYPES] if self._can_quantize_cache() else ["f16"]
        cache_tokens = stated_cache_tokens or context
        # Each key of the recipe, its argument of `_capacity`, and its values from the mildest on.
        options: list[tuple[str, str, Sequence[Any]]] = [
            ("serving.context", "context", contexts),
            ("quantization.kv_cache", "cache_type", cache_types),
            ("serving.parallel", "parallel", _halvings(failed.parallel // 2, 1)),
            ("serving.cache_tokens", "cache_tokens", _halvings(cache_tokens // 2, context)),
        ]
        remedies = []
        for key, argument, values in options:
            if value := self._mildest_that_fits(context, argument, values):
                remedies.append(f"--set {key}={value}")
        if failed.host_cache_tokens:
            without_host_cache = failed.model_copy(update={"host_cache_tokens": 0})
            if self._fits(without_host_cache):
                remedies.append("--set serving.host_cache_tokens=0")
        if remedies:
            return tuple(remedies)
        for smaller in [context, *contexts]:  # no single change is enough
            if self._fits(self._capacity(smaller, parallel=1, cache_tokens=smaller)):
                remedy = f"--set serving.context={smaller} --set serving.parallel=1"
                if stated_cache_tokens:
                    remedy += f" --set serving.cache_tokens={smaller}"
                return (remedy,)
        return ()

    def _mildest_that_fits(self, context: int, argument: str, values: Sequence[Any]) -> Any:
        def fits(value: Any) -> bool:
            return self._fits(self._capacity(**{"context": context, argument: value}))

        if not values or not fits(values[-1]):
            return None
        return next(filter(fits, values))

    def _capacity(
        self, context: int, *, parallel: int = 0, cache_tokens: int = 0, cache_type: str = ""
    ) -> Capacity:
        """What is not given comes from the recipe."""
        serving = self.recipe.serving
        plan = self.models[0].plan
        cache_type = cache_type or self.recipe.quantization.kv_cache
        if plan.model.pooling_head:
            return pooling_capacity(plan.kernels, context, parallel or serving.parallel, cache_type)
        default_parallel = 1 if serving.mode == "chat" else _DEFAULT_PARALLEL
        parallel = parallel or serving.parallel or default_parallel
        vision = self.projectors[0].model if self.projectors[0] else None
        capacity = Capacity(
            context=context,
            parallel=parallel,
            cache_tokens=cache_tokens or serving.cache_tokens or context,
            host_cache_tokens=serving.host_cache_tokens or 0,
            cache_type=cache_type,
            steps=(),
            prefix_cache=serving.prefix_cache,
            bidirectional_image_tokens=vision.max_image_tokens
            if vision and vision.family.bidirectional
            else 0,
            draft_tokens=serving.speculative.max_draft_tokens if serving.speculative else 0,
        )
        steps = step_shapes(plan.kernels, capacity, plan.model.image_embed_dim if vision else 0)
        return capacity.model_copy(update={"steps": steps})

    def _candidates(self, capacity: Capacity) -> Iterator[Candidate]:
        for projector, unplaced in product(self.projectors, self.models):
            plan = unplaced.plan.model_copy(update={"capacity": capacity})
            spare_pages = capacity.spare_pages
            if capacity.prefix_cache:
                spare_pages = _SPARE_CHECKPOINTS * plan.checkpoint_pages
            with_spare_pages = capacity.model_copy(update={"spare_pages": spare_pages})
            placer = Placer(
                unplaced=unplaced,
                capacity=with_spare_pages,
                split_ratios=self.recipe.shares,
                other_models=self._other_models(with_spare_pages, projector),
                limits=self.limits,
            )
            for candidate in placer.candidates():
                yield replace(candidate, projector=projector)

    def _other_models(self, capacity: Capacity, projector: ProjectorPlan | None) -> list[Usage]:
        usages = [language_model_usage(self.draft.plan_for(capacity))] if self.draft else []
        if projector:
            usages.append(projector_usage(projector, capacity.parallel))
        return usages

    def resized(self, candidate: Candidate, **sizes: int) -> Candidate:
        """Changes fields of its capacity, and leaves every tensor where it is."""
        capacity = candidate.plan.capacity.model_copy(update=sizes)
        plan = candidate.plan.model_copy(update={"capacity": capacity})
        other_models = self._other_models(capacity, candidate.projector)
        return replace(candidate, plan=plan, memory=count_memory(plan, other_models, self.limits))

    def with_q8_cache(self, candidate: Candidate) -> Candidate | None:
        """Returns the plan with a q8_0 cache, if that keeps weights on the GPUs that left them."""
        capacity = candidate.plan.capacity
        if not candidate.plan.kernels.on_gpu or not candidate.offloaded_bytes:
            return None
        if capacity.cache_type in _QUANTIZED_CACHE_TYPES or not self._can_quantize_cache():
            return None
        smaller = self._fastest(capacity.context, cache_type="q8_0")
        return None if excess(smaller.memory) or smaller.offloaded_bytes else smaller

    def _can_quantize_cache(self) -> bool:
        all_heads = self.models[0].plan.model.attention_heads
        return all(heads.head_dim % CACHE_BLOCK == 0 for heads in all_heads)

    def _seconds(self, candidate: Candidate) -> float:
        seconds = StepCosts(candidate.plan).typical_seconds()
        if candidate.projector is not self.projectors[0]:
            return seconds * _PROJECTOR_ON_CPU_PENALTY
        return seconds

    def _fits(self, capacity: Capacity) -> bool:
        return any(not excess(candidate.memory) for candidate in self._candidates(capacity))

    def _fastest(self, context: int, cache_type: str = "") -> Candidate:
        """Among those that fit, or else among those that come closest."""
        candidates = list(self._candidates(self._capacity(context, cache_type=cache_type)))
        least_excess = min(excess(candidate.memory) for candidate in candidates)
        closest = [
            candidate for candidate in candidates if excess(candidate.memory) == least_excess
        ]
        return closest[0] if len(closest) == 1 else min(closest, key=self._seconds)


def _crowds_host(larger: Candidate, smaller: Candidate) -> bool:
    """Whether a larger context's KV cache would take too much of the host's memory."""
    host = larger.memory[HOST]
    has_grown = host.cache > 0 and host.total > smaller.memory[HOST].total
    return has_grown and host.total > MAX_FRACTION_OF_HOST * host.capacity


def crowds_out_weights(candidate: Candidate) -> bool:
    """Whether the model might lie on the GPUs whole, but for the scratch of the GEMM route."""
    missing = candidate.offloaded_bytes + excess(candidate.memory)
    return 0 < missing <= 2 * candidate.plan.kernels.dequantized_bytes


def is_clearly_better(candidate: Candidate, other: Candidate) -> bool:
    if excess(candidate.memory) != excess(other.memory):
        return excess(candidate.memory) < excess(other.memory)
    seconds = StepCosts(candidate.plan).typical_seconds()
    return _TOLERATED_SLOWDOWN * seconds < StepCosts(other.plan).typical_seconds()


def _halvings(start: int, smallest: int) -> list[int]:
    values = []
    while start >= smallest:
        values.append(start)
        start //= 2
    return values
