"""Which kernels run a model on a profile, and the sizes that the step is compiled for."""

from __future__ import annotations

from llmdeploy.arch.config import DeltaNet, LatentAttention, ModelConfig
from llmdeploy.errors import InputError, RecipeError
from llmdeploy.plans.plan import CPU, Capacity, Kernels, ModelPlan, StepShape, format_bytes
from llmdeploy.spec.profile import Profile
from llmdeploy.spec.recipe import Family, Recipe
from pallas_kernels.gpu_sizes import MOST_DEQUANTIZED_BYTES
from pallas_kernels.heads import CACHE_BLOCK, CACHE_TYPES

# The CPU kernels skip padding, so they need few sizes; plain XLA and cuBLAS compute all of it.
_STEP_TOKENS = {
    "cpu": (1, 4, 16, 64, 128, 512),
    "xla": (1, 4, 16, 64, 256),
    "gemm": (1, 2, 4, 8, 128, 512, 1024, 2048),
    "pallas": (1, 4, 8, 16, 32, 64, 256, 512, 1024, 2048),
}
# What the sizes of a layer must be multiples of: matrices' columns, key heads, then value heads.
_MULTIPLES = {"cpu": (16, 16, 16), "xla": (1, 1, 1), "gemm": (1, 1, 1), "pallas": (1, 32, 64)}
_DEQUANTIZED_SHARE = 0.04  # of a card, at most
_CHUNK = 64  # tokens
_MOST_GUESSES = 60  # in one step
_LARGEST_GPU_ARRAY = 8 << 30  # bytes; the kernels index with 32 bits
# Hopper has every route. More processors would mean more blocks, which the emulator runs in turn.
_EMULATED_CARD = {"target": "sm_90", "processors": 2}


def choose_kernels(recipe: Recipe, profile: Profile) -> tuple[Kernels, Kernels]:
    """The plan's kernels, and those for what it leaves to the CPU."""
    gpu, host, best = profile.gpu, profile.host, profile.best_kernels
    family = best if recipe.kernels == "auto" else recipe.kernels
    is_emulated = gpu is not None and gpu.backend == "emulated"
    if family == "pallas" and best != "pallas" and not is_emulated:
        raise RecipeError(
            ("kernels",),
            "pallas needs an NVIDIA GPU of sm_80 or later, and the profile "
            f"{profile.name} has {gpu.architecture if gpu else 'no GPU'}",
        )
    if family == "gemm" and gpu is None:
        raise RecipeError(
            ("kernels",), f"gemm needs a GPU, and the profile {profile.name} has none"
        )
    on_cpu = Kernels(
        family="xla" if recipe.kernels == "xla" else "cpu",
        backend="cpu",
        target=host.instruction_set,
        threads=host.cores,
        decode_threads=min(host.decode_threads or host.cores, host.cores),
    )
    if is_emulated and family != "pallas":
        return on_cpu.model_copy(update={"backend": "emulated", "family": family}), on_cpu
    if gpu is None or family == "cpu":
        return on_cpu, on_cpu
    on_gpu = Kernels(
        family=family,
        backend=gpu.backend,
        target=gpu.architecture,
        threads=host.cores,
        processors=gpu.processors,
    )
    if family == "pallas":
        share = int(_DEQUANTIZED_SHARE * min(card.memory.value for card in profile.cards))
        own = {"tiles": profile.tiles, "dequantized_bytes": min(share, MOST_DEQUANTIZED_BYTES)}
        on_gpu = on_gpu.model_copy(update=own | _EMULATED_CARD if is_emulated else own)
    return on_gpu, on_cpu


def check_sizes(family: Family, model: ModelConfig, cache_type: str) -> None:
    columns, key, value = _MULTIPLES[family]
    for layer in set(model.layers):
        mixer, experts = layer.mixer, layer.experts
        widths = [
            model.hidden_size,
            layer.hidden,
            *((experts.hidden, experts.shared_hidden) if experts else ()),
        ]
        needs = [("widths", size, columns) for size in widths]
        if isinstance(mixer, DeltaNet):
            needs.append(("states", mixer.delta.head_dim, key))
        else:
            heads = mixer.heads
            needs += [("heads", heads.head_dim, key), ("values", heads.v_head_dim, value)]
            needs.append(("rotary parts", heads.rotary_dim, 4 if family == "pallas" else 2))
            if CACHE_TYPES[cache_type].quantized and heads.head_dim % CACHE_BLOCK:
                raise RecipeError(
                    ("quantization", "kv_cache"),
                    f"{cache_type} needs a head size that is a multiple of "
                    f"{CACHE_BLOCK}, and this model's is {heads.head_dim}",
                )
        if isinstance(mixer, LatentAttention):
            needs += [
                ("widths", size, columns)
                for size in (mixer.query_rank, mixer.plain_size, mixer.output_size)
            ]
        for what, size, multiple in needs:
            if size % multiple:
                raise InputError(
                    f"the {family} kernels need {what} in multiples of {multiple}, and this model "
                    f"has {size}. Set `kernels: xla` to run it on the slower reference kernels"
                )


def check_addressable(network: ModelPlan) -> None:
    model, kernels = network.model, network.kernels
    on_gpus = ((name, t) for name, t in network.tensors.items() if t.site != CPU)
    sizes = {name: sum(tensor.bytes.values()) // model.tp_size for name, tensor in on_gpus}
    layers = (x for x, site in zip(model.layers, network.layer_sites, strict=True) if site != CPU)
    sizes["one layer's cache"] = max(map(network.capacity.state_bytes, layers), default=0)
    name = max(sizes, key=sizes.__getitem__)
    if kernels.family == "pallas" and sizes[name] > _LARGEST_GPU_ARRAY:
        limit = format_bytes(_LARGEST_GPU_ARRAY)
        raise InputError(f"{name} takes {format_bytes(sizes[name])}, past the GPU kernels' {limit}")


def step_shapes(
    kernels: Kernels, capacity: Capacity, image_embed_dim: int
) -> tuple[StepShape, ...]:
    sizes, parallel = _STEP_TOKENS[kernels.family], capacity.parallel
    rows = parallel + min(parallel * capacity.draft_tokens, _MOST_GUESSES)
    enough = next((size for size in sizes if size >= capacity.context * parallel), sizes[-1])
    # Sizes between a step of decoding and a real chunk of a prompt earn no compile time.
    decode = next((size for size in sizes if size >= rows), sizes[-1])
    kept = [size for size in sizes if size <= enough and (size <= decode or size >= _CHUNK)]
    if kept[-1] < (whole_image := capacity.image_span + parallel) and capacity.image_span:
        kept.append(whole_image + -whole_image % _CHUNK)
    return tuple(
        StepShape(
            tokens=n,
            sequences=min(n, parallel),
            logit_rows=min(n, rows),
            image_embed_dim=image_embed_dim * (n >= min(_CHUNK, kept[-1])),
        )
        for n in kept
    )
