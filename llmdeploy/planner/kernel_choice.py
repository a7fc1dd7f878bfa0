"""Which kernels run a model on a profile, and the sizes that the step is compiled for."""

from llmdeploy.errors import RecipeError
from llmdeploy.plans.capacity import Capacity, StepShape
from llmdeploy.plans.model_plan import Kernels
from llmdeploy.spec.profile import Profile
from llmdeploy.spec.recipe import KernelFamily, Recipe
from pallas_kernels.arithmetic import round_up
from pallas_kernels.gpu_sizes import MAX_DEQUANTIZED_BYTES

# The CPU kernels skip padding, so they need few sizes; plain XLA and cuBLAS compute all of it.
_STEP_TOKENS = {
    "cpu": (1, 4, 16, 64, 128, 512),
    "xla": (1, 4, 16, 64, 256),
    "gemm": (1, 2, 4, 8, 128, 512, 1024, 2048),
    "pallas": (1, 4, 8, 16, 32, 64, 256, 512, 1024, 2048),
}
_SMALLEST_PREFILL_STEP = 64  # tokens
_SMALLEST_POOLING_STEP = 16
_MAX_DRAFT_TOKENS_PER_STEP = 60  # of all requests together
_MAX_DEQUANTIZED_FRACTION = 0.04  # of a card's memory
# Hopper has every route. More processors would mean more blocks, which the emulator runs in turn.
_EMULATED_CARD = {"target": "sm_90", "processors": 2}


def choose_kernels(recipe: Recipe, profile: Profile) -> tuple[Kernels, Kernels]:
    """The plan's kernels, and those for what it leaves to the CPU."""
    gpu = profile.gpu
    host = profile.host
    family = profile.best_kernels if recipe.kernels == "auto" else recipe.kernels
    _check_profile_has(family, profile)
    cpu_kernels = Kernels(
        family="xla" if family == "xla" else "cpu",
        backend="cpu",
        target=host.instruction_set,
        threads=host.cores,
        decode_threads=min(host.decode_threads or host.cores, host.cores),
    )
    if gpu and gpu.backend == "emulated" and family != "pallas":
        return cpu_kernels.model_copy(update={"backend": "emulated", "family": family}), cpu_kernels
    if gpu is None or family == "cpu":
        return cpu_kernels, cpu_kernels
    kernels = Kernels(
        family=family,
        backend=gpu.backend,
        target=gpu.architecture,
        threads=host.cores,
        processors=gpu.processors,
    )
    if family == "pallas":
        smallest_card = min(card.memory.value for card in profile.cards)
        limit = min(int(_MAX_DEQUANTIZED_FRACTION * smallest_card), MAX_DEQUANTIZED_BYTES)
        kernels = kernels.model_copy(update={"tiles": profile.tiles, "dequantized_bytes": limit})
        if gpu.backend == "emulated":
            kernels = kernels.model_copy(update=_EMULATED_CARD)
    return kernels, cpu_kernels


def _check_profile_has(family: KernelFamily, profile: Profile) -> None:
    gpu = profile.gpu
    if family == "gemm" and gpu is None:
        raise RecipeError(
            ("kernels",), f"gemm needs a GPU, and the profile {profile.name} has none"
        )
    if family == "pallas" and not (gpu and (gpu.runs_pallas or gpu.backend == "emulated")):
        raise RecipeError(
            ("kernels",),
            "pallas needs an NVIDIA GPU of sm_80 or later, and the profile "
            f"{profile.name} has {gpu.architecture if gpu else 'no GPU'}",
        )


def largest_prefill_step(kernels: Kernels) -> int:
    return _STEP_TOKENS[kernels.family][-1]


def pooling_step_shapes(kernels: Kernels, context: int, parallel: int) -> tuple[StepShape, ...]:
    """A pooled text must fit one step, so the sizes go on up to the context."""
    sizes = [size for size in _STEP_TOKENS[kernels.family] if size >= _SMALLEST_POOLING_STEP]
    while sizes[-1] < context:
        sizes.append(min(4 * sizes[-1], round_up(context, _SMALLEST_PREFILL_STEP)))
    return tuple(
        StepShape(tokens=size, sequences=min(size, parallel), logit_rows=min(size, parallel))
        for size in sizes
    )


def step_shapes(
    kernels: Kernels, capacity: Capacity, image_embed_dim: int
) -> tuple[StepShape, ...]:
    parallel = capacity.parallel
    logit_rows = parallel + min(parallel * capacity.draft_tokens, _MAX_DRAFT_TOKENS_PER_STEP)
    all_sizes = _STEP_TOKENS[kernels.family]

    def size_that_holds(tokens: int) -> int:
        return next((size for size in all_sizes if size >= tokens), all_sizes[-1])

    largest_useful = size_that_holds(capacity.context * parallel)
    largest_decode = size_that_holds(logit_rows)
    # A size between the largest decode step and a real chunk of a prompt is not worth compiling.
    sizes = [
        size
        for size in all_sizes
        if size <= largest_useful and (size <= largest_decode or size >= _SMALLEST_PREFILL_STEP)
    ]
    # An image whose tokens attend to each other must fit one step, beside the decoding requests.
    if (
        capacity.bidirectional_image_tokens
        and sizes[-1] < capacity.bidirectional_image_tokens + parallel
    ):
        sizes.append(
            round_up(capacity.bidirectional_image_tokens + parallel, _SMALLEST_PREFILL_STEP)
        )
    smallest_with_images = min(_SMALLEST_PREFILL_STEP, sizes[-1])
    return tuple(
        StepShape(
            tokens=size,
            sequences=min(size, parallel),
            logit_rows=min(size, logit_rows),
            image_embed_dim=image_embed_dim if size >= smallest_with_images else 0,
        )
        for size in sizes
    )
