"""Finds the fastest split and placement that fit, and the context if the recipe states none."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from llmdeploy.arch.config import EMBEDDING
from llmdeploy.planner.kernel_choice import step_shapes
from llmdeploy.planner.memory import Limits, excess, usage
from llmdeploy.planner.placement import Candidate, Placer, Tensors
from llmdeploy.planner.projector import projector_usage
from llmdeploy.planner.speed import StepCosts
from llmdeploy.plans.plan import CPU, HOST, Capacity, ModelPlan, ProjectorPlan
from llmdeploy.spec.recipe import Recipe
from pallas_kernels.heads import CACHE_BLOCK

DEFAULT_PARALLEL = 4
SMALLEST_DEFAULT_CONTEXT, MODEST_CONTEXT = 2048, 4096
_LARGEST_DEFAULT_CONTEXT = {False: 32768, True: 131072}  # by whether there is a GPU
# A context that nobody asked for must not crowd the host, or push many weights off the GPU.
_SHARE_OF_HOST, _TOLERATED_SLOWDOWN = 0.8, 1.03
_SMALLEST_ADVISED_CONTEXT = 512
_SLOW_IMAGES = 1.05  # a projector leaves the GPU only if text gains more than this


@dataclass
class Search:
    recipe: Recipe
    splits: Sequence[Tensors]
    draft: Callable[[Capacity], ModelPlan] | None
    projectors: Sequence[ProjectorPlan | None]  # where it may run, the best first
    limits: Limits

    def best(self) -> Candidate:
        """If nothing fits, the candidate that comes closest."""
        if context := self.recipe.serving.context:
            return self._fastest(self._capacity(context))[1]
        network = self.splits[0].blank
        context = min(
            network.model.trained_context_length,
            _LARGEST_DEFAULT_CONTEXT[network.kernels.on_gpu],
            self.recipe.serving.cache_tokens or network.model.trained_context_length,
        )
        if self.recipe.serving.cache_tokens:
            return self._fastest(self._capacity(context))[1]
        seconds, best = self._fastest(self._capacity(min(context, MODEST_CONTEXT)))
        if excess(best.memory):
            return self._fastest(self._capacity(min(context, SMALLEST_DEFAULT_CONTEXT)))[1]
        for larger in reversed(list(_halvings(context, MODEST_CONTEXT + 1))):
            slower, candidate = self._fastest(self._capacity(larger))
            host = candidate.memory[HOST]
            grown = host.total - best.memory[HOST].total
            crowded = grown > 0 and host.total > _SHARE_OF_HOST * host.capacity and host.cache
            if excess(candidate.memory) or crowded or slower > _TOLERATED_SLOWDOWN * seconds:
                break
            best = candidate
        return best

    def remedies(self, failed: Capacity) -> tuple[str, ...]:
        """Changes to the recipe, each of which is enough."""
        stated = self.recipe.serving.cache_tokens
        context, parallel, found = failed.context, failed.parallel, []

        def first(key: str, values: Sequence, capacity: Callable[..., Capacity]) -> None:
            if values and self._fits(capacity(values[-1])):
                found.append(f"--set {key}={next(v for v in values if self._fits(capacity(v)))}")

        contexts = list(_halvings(1 << (context - 1).bit_length() - 1, _SMALLEST_ADVISED_CONTEXT))
        first("serving.context", contexts, self._capacity)
        heads = self.splits[0].blank.model.attention_heads
        kinds = ["f16"] + ["q8_0", "q4_0"] * all(h.head_dim % CACHE_BLOCK == 0 for h in heads)
        first("quantization.kv_cache", kinds, lambda kind: self._capacity(context, cache_type=kind))
        streams = list(_halvings(parallel // 2, 1))
        first("serving.parallel", streams, lambda n: self._capacity(context, parallel=n))
        pools = list(_halvings((stated or context * parallel) // 2, context))
        first("serving.cache_tokens", pools, lambda n: self._capacity(context, cache_tokens=n))
        if not found:  # no single change is enough
            for context in [failed.context, *contexts]:
                if self._fits(self._capacity(context, 1, context)):
                    pool = f" --set serving.cache_tokens={context}" * bool(stated)
                    return (f"--set serving.context={context} --set serving.parallel=1{pool}",)
        return tuple(found)

    @cached_property
    def _parallel(self) -> int:
        serving = self.recipe.serving
        return serving.parallel or (1 if serving.mode == "chat" else DEFAULT_PARALLEL)

    def _capacity(
        self, context: int, parallel: int = 0, cache_tokens: int = 0, cache_type: str = ""
    ) -> Capacity:
        serving, parallel = self.recipe.serving, parallel or self._parallel
        blank, vision = self.splits[0].blank, self.projectors[0] and self.projectors[0].vision
        capacity = Capacity(
            context=context,
            parallel=parallel,
            cache_tokens=cache_tokens or serving.cache_tokens or context * parallel,
            cache_type=cache_type or self.recipe.quantization.kv_cache,
            steps=(),
            prefix_cache=serving.prefix_cache,
            image_span=vision.max_image_tokens if vision and vision.family.bidirectional else 0,
            draft_tokens=serving.speculative.most if serving.speculative else 0,
        )
        steps = step_shapes(blank.kernels, capacity, blank.model.hidden_size if vision else 0)
        return capacity.model_copy(update={"steps": steps})

    def _candidates(self, capacity: Capacity) -> Iterator[Candidate]:
        drafts = [usage(self.draft(capacity))] if self.draft else []
        for projector, tensors in product(self.projectors, self.splits):
            blank = tensors.blank.model_copy(update={"capacity": capacity})
            seeing = (
                [projector_usage(projector, blank.model.hidden_size, capacity.parallel)]
                if projector
                else []
            )
            placer = Placer(tensors, blank, self.recipe.shares, drafts + seeing, self.limits)
            yield from (replace(each, projector=projector) for each in placer.candidates())

    def _seconds(self, candidate: Candidate) -> float:
        displaced = candidate.projector is not self.projectors[0]
        return StepCosts(candidate.network).typical_seconds() * (_SLOW_IMAGES if displaced else 1)

    def _fits(self, capacity: Capacity) -> bool:
        return any(not excess(candidate.memory) for candidate in self._candidates(capacity))

    def _fastest(self, capacity: Capacity) -> tuple[float, Candidate]:
        candidates = list(self._candidates(capacity))
        least = min(excess(candidate.memory) for candidate in candidates)
        timed = ((self._seconds(c), c) for c in candidates if excess(c.memory) == least)
        return min(timed, key=lambda pair: pair[0])


def crowds_out_weights(candidate: Candidate) -> bool:
    """Whether the model might lie on the GPUs whole, but for the scratch of the GEMM route."""
    network, limit = candidate.network, candidate.network.kernels.dequantized_bytes
    spilled = sum(
        sum(tensor.bytes.values())
        for name, tensor in network.tensors.items()
        if tensor.place in (CPU, HOST) and name != EMBEDDING
    )
    return 0 < spilled + excess(candidate.memory) <= 2 * limit


def is_clearly_better(candidate: Candidate, other: Candidate) -> bool:
    if excess(candidate.memory) != excess(other.memory):
        return excess(candidate.memory) < excess(other.memory)
    ours, theirs = (StepCosts(each.network).typical_seconds() for each in (candidate, other))
    return _TOLERATED_SLOWDOWN * ours < theirs


def _halvings(start: int, least: int) -> Iterator[int]:
    while start >= least:
        yield start
        start //= 2
