"""Grows the KV cache and the host cache into the memory that a placement leaves free."""

from bisect import bisect_left

from llmdeploy.errors import RecipeError
from llmdeploy.planner.kernel_limits import addressing_problem
from llmdeploy.planner.memory import excess
from llmdeploy.planner.placement import Candidate
from llmdeploy.planner.search import MAX_FRACTION_OF_HOST, Search
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.plans.sites import CPU, HOST

_GROWTH_TOKENS = 1024
# A saved plan should still start after a desktop has taken a little more of the card.
_MAX_FRACTION_OF_GPU = 0.98
_MAX_HOST_CACHE_POOLS = 4  # a default host cache is at most so many times the pool


def with_grown_caches(search: Search, candidate: Candidate) -> Candidate:
    """A size that the recipe states stays as it is."""
    serving = search.recipe.serving
    problem = _host_cache_problem(candidate.plan)
    if serving.host_cache_tokens and problem:
        raise RecipeError(("serving", "host_cache_tokens"), problem)
    if excess(candidate.memory) or candidate.plan.model.pooling_head:
        return candidate
    if not serving.cache_tokens:
        candidate = _with_grown_pool(search, candidate)
    wants_default = serving.host_cache_tokens is None and serving.mode != "chat"
    if wants_default and not problem and _has_memory_of_its_own(candidate.plan):
        candidate = _with_default_host_cache(search, candidate)
    return candidate


def _with_grown_pool(search: Search, smallest: Candidate) -> Candidate:
    """It stops once every slot has a whole context, which leaves the rest to other programs."""
    capacity = smallest.plan.capacity
    largest = capacity.context * capacity.parallel
    sizes = [*range(capacity.context, largest, _GROWTH_TOKENS), largest]

    def is_too_large(cache_tokens: int) -> bool:
        candidate = search.resized(smallest, cache_tokens=cache_tokens)
        for name, pool in candidate.memory.items():
            fraction = MAX_FRACTION_OF_HOST if name.startswith(HOST) else _MAX_FRACTION_OF_GPU
            has_grown = pool.total > smallest.memory[name].total
            if has_grown and pool.total > fraction * pool.capacity:
                return True
        return bool(excess(candidate.memory) or addressing_problem(candidate.plan))

    first_too_large = bisect_left(sizes, True, lo=1, key=is_too_large)
    return search.resized(smallest, cache_tokens=sizes[first_too_large - 1])


def _with_default_host_cache(search: Search, without: Candidate) -> Candidate:
    """It takes at most half of what each host has free.

    It halves until it fits, so that a small change in free memory seldom changes the plan.
    """
    installed = search.limits.installed_host_memory

    def takes_at_most_half(candidate: Candidate) -> bool:
        for name, pool in candidate.memory.items():
            before = without.memory[name].total
            free = min(pool.capacity, installed or pool.capacity) - before
            if name.startswith(HOST) and pool.total - before > free / 2:
                return False
        return True

    tokens = _MAX_HOST_CACHE_POOLS * without.plan.capacity.cache_tokens
    while tokens >= _GROWTH_TOKENS:
        candidate = search.resized(without, host_cache_tokens=tokens)
        if takes_at_most_half(candidate):
            return candidate
        tokens //= 2
    return without


def _host_cache_problem(plan: ModelPlan) -> str | None:
    if not plan.capacity.prefix_cache:
        return "a host cache is part of the prefix cache, which serving.prefix_cache turns off"
    if set(plan.layer_sites) == {CPU}:
        return "the KV cache is in host memory already, so raise serving.cache_tokens instead"
    if not plan.page_bytes:
        return "this model has no layer of full attention, and so no pages to keep"
    return None


def _has_memory_of_its_own(plan: ModelPlan) -> bool:
    """Whether its GPUs' memory is apart from the host's, so that a second tier adds any."""
    return plan.kernels.on_gpu and plan.profile.link.kind != "shared"
