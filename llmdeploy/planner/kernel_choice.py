"""Which kernels run a model on a profile, and the sizes that the step is compiled for."""

from __future__ import annotations

from llmdeploy.errors import InputError
from llmdeploy.models.description import Description
from llmdeploy.planner.plan import Kernels, StepShape
from llmdeploy.spec.profile import Profile
from llmdeploy.spec.recipe import Family, Recipe
from pallas_kernels.heads import CACHE_BLOCK, CACHE_TYPES

# The CPU kernels skip padding, so they need few sizes; plain XLA computes all of it.
_STEP_TOKENS = {
    "cpu": (1, 4, 16, 64, 512),
    "xla": (1, 4, 16, 64, 256),
    "pallas": (1, 4, 8, 16, 32, 64, 256, 2048),
}
_MULTIPLES = {"cpu": (32, 16), "xla": (1, 1), "pallas": (64, 64)}  # of widths, and of head sizes


def choose_kernels(recipe: Recipe, profile: Profile, model: Description) -> Kernels:
    gpu, host, best = profile.gpu, profile.host, profile.best_kernels
    family = best if recipe.kernels == "auto" else recipe.kernels
    if family == "pallas" and best != "pallas":
        raise InputError(
            "kernels: pallas needs an NVIDIA GPU of sm_80 or later, and the profile "
            f"{profile.name} has {gpu.architecture if gpu else 'no GPU'}"
        )
    _check_sizes(family, model, recipe.quantization.kv_cache)
    if gpu is None or family == "cpu":
        return Kernels(
            family=family, backend="cpu", target=host.instruction_set, threads=host.cores
        )
    return Kernels(
        family=family,
        backend=gpu.backend,
        target=gpu.architecture,
        threads=host.cores,
        processors=gpu.processors,
        tiles=profile.tiles if family == "pallas" else {},
    )


def _check_sizes(family: Family, model: Description, cache_type: str) -> None:
    width, head = _MULTIPLES[family]
    for layer in set(model.layers):
        heads = layer.heads
        if CACHE_TYPES[cache_type].quantized and heads.size % CACHE_BLOCK:
            raise InputError(
                f"kv_cache: {cache_type} needs a head size that is a multiple of {CACHE_BLOCK}, "
                f"and this model's is {heads.size}"
            )
        widths = (model.width, layer.hidden, heads.queries * heads.size, heads.keys * heads.size)
        if any(size % width for size in widths) or heads.size % head:
            raise InputError(
                f"the {family} kernels need widths that are multiples of {width} and a head size "
                f"that is one of {head}; this model has {widths} and {heads.size}. "
                "Set `kernels: xla` to run it on the slower reference kernels"
            )


def step_shapes(kernels: Kernels, context: int, parallel: int) -> tuple[StepShape, ...]:
    sizes = _STEP_TOKENS[kernels.family]
    enough = next((size for size in sizes if size >= context * parallel), sizes[-1])
    # Sizes between one token for each request and a real chunk of a prompt earn no compile time.
    decode = next(size for size in sizes if size >= parallel)
    kept = [size for size in sizes if size <= enough and (size <= decode or size >= 64)]
    return tuple(StepShape(tokens=size, sequences=min(size, parallel)) for size in kept)
