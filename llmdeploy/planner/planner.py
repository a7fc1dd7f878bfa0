"""Turns a recipe, a profile and a model's header into a Plan."""

from __future__ import annotations

import math
from collections.abc import Iterator

from llmdeploy.checkpoint.header import Header
from llmdeploy.checkpoint.source import inspect
from llmdeploy.errors import InputError, RecipeError
from llmdeploy.models.architectures import describe
from llmdeploy.models.description import Description, is_matrix
from llmdeploy.planner.kernel_choice import check_addressable, choose_kernels, step_shapes
from llmdeploy.planner.memory import count_memory
from llmdeploy.planner.plan import Capacity, Interface, Kernels, PlacedTensor, Plan
from llmdeploy.planner.speed import Work, predict
from llmdeploy.spec.loading import Loaded
from llmdeploy.spec.recipe import Recipe
from pallas_kernels.formats import FORMATS
from pallas_kernels.layout import packed_shape

DEFAULT_PARALLEL = 4
LARGEST_DEFAULT_CONTEXT, SMALLEST_DEFAULT_CONTEXT = 32768, 2048
_SHARE_FOR_A_DEFAULT = 0.8  # of host memory: a context that nobody asked for must not crowd it


def make_plan(loaded: Loaded) -> Plan:
    try:
        return _plan(loaded)
    except RecipeError as error:
        raise loaded.document.error(error.key, str(error)) from None


def _plan(loaded: Loaded) -> Plan:
    recipe, profile = loaded.recipe, loaded.profile
    source, header = inspect(recipe)
    model = describe(header)
    kernels = choose_kernels(recipe, profile, model)
    tensors = _place(header, model, kernels)
    for capacity in _capacities(recipe, model, kernels):
        memory = count_memory(model, tensors, kernels, capacity, profile)
        share = {device: _SHARE_FOR_A_DEFAULT if device == "host" else 1 for device in memory}
        if all(pool.total <= pool.capacity * share[device] for device, pool in memory.items()):
            break
    check_addressable(model, tensors, kernels, capacity)
    notices = loaded.notices
    if capacity.context > model.trained_context:
        notices += (
            f"The model was trained on {model.trained_context} tokens, fewer than the context.",
        )
    return Plan(
        name=recipe.name,
        fits=all(pool.total <= pool.capacity for pool in memory.values()),
        memory=memory,
        predicted=predict(Work(model, tensors, capacity.cache_type), kernels, profile),
        notices=notices,
        source=source,
        weights=recipe.model.weights,
        profile=profile,
        kernels=kernels,
        capacity=capacity,
        serving=Interface(**{key: getattr(recipe.serving, key) for key in Interface.model_fields}),
        model=model,
        tensors=tensors,
    )


def _place(header: Header, model: Description, kernels: Kernels) -> dict[str, PlacedTensor]:
    placed = {}
    for name, info in header.tensors.items():
        parts, words = model.parts(name, info.shape), 0
        if parts and info.type not in FORMATS:
            raise InputError(
                f"{header.name}: {name} is {info.type}, which is not supported; "
                f"llmdeploy runs {', '.join(FORMATS)}"
            )
        for shape in (part.shape for part in parts.values()):
            matrix = is_matrix(name, shape)
            words += math.prod(packed_shape(kernels.layout(info.type), shape) if matrix else shape)
        nbytes = {kernels.device: 4 * words} if parts else {}
        placed[name] = PlacedTensor(type=info.type, shape=info.shape, bytes=nbytes)
    return placed


def _capacities(recipe: Recipe, model: Description, kernels: Kernels) -> Iterator[Capacity]:
    """What the recipe states or, where it states no context, ever smaller ones."""
    serving = recipe.serving
    parallel = serving.parallel or (1 if serving.mode == "chat" else DEFAULT_PARALLEL)
    context = serving.context or min(
        model.trained_context,
        LARGEST_DEFAULT_CONTEXT,
        serving.cache_tokens or model.trained_context,
    )
    while True:
        yield Capacity(
            context=context,
            parallel=parallel,
            cache_tokens=serving.cache_tokens or context * parallel,
            cache_type=recipe.quantization.kv_cache,
            steps=step_shapes(kernels, context, parallel),
        )
        if serving.context or serving.cache_tokens or context <= SMALLEST_DEFAULT_CONTEXT:
            return
        context = max(context // 2, SMALLEST_DEFAULT_CONTEXT)
