"""What differs in planning an embedding model or a reranker: no text outlives its step."""

from llmdeploy.arch.config import ModelConfig
from llmdeploy.errors import RecipeError
from llmdeploy.planner.kernel_choice import largest_prefill_step, pooling_step_shapes
from llmdeploy.plans.capacity import Capacity
from llmdeploy.plans.model_plan import Kernels
from llmdeploy.spec.recipe import Recipe

_SHORT_TEXT_TOKENS = 8  # by default, a step has room for as many such texts as fill it


def pooling_capacity(
    kernels: Kernels, context: int, parallel: int | None, cache_type: str
) -> Capacity:
    """`parallel` is the most texts in a step. Each of them starts on a page of its own."""
    parallel = parallel or largest_prefill_step(kernels) // _SHORT_TEXT_TOKENS
    steps = pooling_step_shapes(kernels, context, parallel)
    return Capacity(
        context=context,
        parallel=parallel,
        cache_tokens=steps[-1].tokens,
        cache_type=cache_type,
        steps=steps,
        spare_pages=parallel,
    )


def check_pooling_recipe(recipe: Recipe, model: ModelConfig) -> None:
    """Refuses the keys that only a model that generates text could honour."""
    serving = recipe.serving
    stated = {
        ("serving", "mode"): serving.mode == "chat",
        ("serving", "speculative"): serving.speculative,
        ("serving", "cache_tokens"): serving.cache_tokens,
        ("serving", "host_cache_tokens"): serving.host_cache_tokens,
        ("model", "projector"): recipe.model.projector,
    }
    for key, value in stated.items():
        if value:
            raise RecipeError(key, f"the model {model.generation_problem}")
    max_positions = model.embedding.max_positions
    if max_positions and (serving.context or 0) > max_positions:
        raise RecipeError(("serving", "context"), f"the model has only {max_positions} positions")
