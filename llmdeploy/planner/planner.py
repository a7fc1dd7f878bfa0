"""Turns a recipe, a profile and a model's header into a Plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from pydantic import ValidationError

from llmdeploy.arch.architectures import describe
from llmdeploy.arch.config import layer_of
from llmdeploy.arch.parts import parts_of
from llmdeploy.arch.tensor_parallel import divide
from llmdeploy.checkpoint.header import Header
from llmdeploy.checkpoint.source import inspect
from llmdeploy.errors import InputError, RecipeError
from llmdeploy.planner.draft_model import drafter_for
from llmdeploy.planner.kernel_choice import check_addressable, check_sizes, choose_kernels
from llmdeploy.planner.memory import Limits, excess
from llmdeploy.planner.placement import Tensors
from llmdeploy.planner.projector import Choices
from llmdeploy.planner.rules import catch
from llmdeploy.planner.search import Search, crowds_out_weights, is_clearly_better
from llmdeploy.planner.speed import predict
from llmdeploy.planner.weight_types import type_problem
from llmdeploy.plans.plan import CPU, HOST, Capacity, Caught, Kernels, ModelPlan, Plan
from llmdeploy.spec.loading import Loaded
from llmdeploy.spec.profile import Profile
from llmdeploy.spec.recipe import (
    Interface,
    Model,
    Quantization,
    Recipe,
    Rule,
    Sampling,
    Serving,
    Split,
)

_STORED_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


def make_plan(loaded: Loaded, taken: Mapping[str, int] | None = None) -> Plan:
    """`taken` is the memory of each pool that other deployments hold."""
    try:
        return _plan(loaded, taken or {})
    except RecipeError as error:
        raise loaded.document.error(error.key, str(error)) from None


def _plan(loaded: Loaded, taken: Mapping[str, int]) -> Plan:
    recipe = loaded.recipe
    speculative = recipe.serving.speculative
    blank, header = _unplaced(recipe, loaded.profile)
    draft = _draft(recipe, loaded.profile, header)
    seeing = Choices(recipe, blank) if recipe.model.projector else None
    caught = catch(
        recipe.placement, _loaded_names(blank, header) + (seeing.names if seeing else [])
    )
    ruled = {
        n: rule.to for rule, names in zip(recipe.placement, caught, strict=True) for n in names
    }
    if recipe.gpu_layers is not None:
        first = len(blank.model.layers) - recipe.gpu_layers
        numbered = ((name, layer_of(name)) for name in header.tensors)
        ruled = {
            name: CPU for name, layer in numbered if layer is not None and layer < first
        } | ruled
    splits = _splits(recipe, blank, [any(n in header.tensors for n in names) for names in caught])
    limits = Limits(recipe.gpu_memory.value if recipe.gpu_memory else None, taken)

    def search_with(kernels: Kernels) -> Search:
        own = blank.model_copy(update={"kernels": kernels})
        tensors = [Tensors(_split(own, header, split), header.tensors, ruled) for split in splits]
        return Search(recipe, tensors, draft, seeing.allowed(ruled) if seeing else [None], limits)

    search = search_with(blank.kernels)
    best = search.best()
    if crowds_out_weights(best):
        lean_search = search_with(blank.kernels.model_copy(update={"dequantized_bytes": 0}))
        if is_clearly_better(lean := lean_search.best(), best):
            search, best = lean_search, lean
    network, fits = best.network, not excess(best.memory)
    _check_placed(network)
    notices = loaded.notices
    if network.capacity.context > (trained := network.model.trained_context_length):
        notices += (f"The model was trained on {trained} tokens, fewer than the context.",)
    held = network.tensors | (best.projector.tensors if best.projector else {})
    sizes = {name: sum(tensor.bytes.values()) for name, tensor in held.items()}
    return Plan(
        **dict(network),
        name=recipe.name,
        default_name=loaded.default_name,
        fits=fits,
        memory=best.memory,
        predicted=predict(network),
        rules=tuple(
            Caught(
                rule=_spelled(rule),
                to=rule.to,
                tensors=len(names),
                bytes=sum(map(sizes.__getitem__, names)),
            )
            for rule, names in zip(recipe.placement, caught, strict=True)
        ),
        remedies=() if fits else search.remedies(network.capacity),
        notices=notices,
        profile_commits=loaded.commits,
        serving=_interface(recipe.serving, header),
        projector=best.projector,
        speculation=speculative.type if speculative else None,
        draft=draft(network.capacity) if draft else None,
    )


def _interface(serving: Serving, header: Header) -> Interface:
    """Sampling settings come from the recipe, else from the model's file if they are sane."""
    sampling = serving.sampling
    for name, key in _STORED_SAMPLING.items():
        value = header.metadata.get(f"general.sampling.{key}")
        if name not in serving.sampling.model_fields_set and isinstance(value, int | float):
            with suppress(ValidationError):
                sampling = Sampling(**sampling.model_dump() | {name: round(value, 6)})
    return Interface(
        **{key: getattr(serving, key) for key in Interface.model_fields} | {"sampling": sampling}
    )


def _unplaced(recipe: Recipe, profile: Profile) -> tuple[ModelPlan, Header]:
    source, header = inspect(recipe)
    speculative = recipe.serving.speculative
    model = describe(header, drafting=speculative is not None and speculative.type == "mtp")
    kernels, cpu_kernels = choose_kernels(recipe, profile)
    check_sizes(kernels.family, model, recipe.quantization.kv_cache)
    network = ModelPlan(
        capacity=Capacity(context=1, parallel=1, cache_tokens=1, cache_type="f16", steps=()),
        layer_sites=(),
        tensors={},
        source=source,
        weights=recipe.model.weights,
        profile=profile,
        kernels=kernels,
        cpu_kernels=cpu_kernels,
        split=None,
        model=model,
    )
    return network, header


def _draft(
    recipe: Recipe, profile: Profile, target: Header
) -> Callable[[Capacity], ModelPlan] | None:
    if not (speculative := recipe.serving.speculative) or not speculative.source:
        return None
    own = {
        "model": Model(
            source=speculative.source, revision=speculative.revision, weights=recipe.model.weights
        ),
        "quantization": Quantization(
            weights=speculative.weights, kv_cache=recipe.quantization.kv_cache
        ),
    }
    try:
        blank, header = _unplaced(recipe.model_copy(update=own), profile)
    except RecipeError as error:
        key = "weights" if error.key == ("quantization", "weights") else "source"
        raise RecipeError(("serving", "speculative", key), str(error)) from None
    _loaded_names(blank, header)
    return drafter_for(blank, header, target)


def _loaded_names(network: ModelPlan, header: Header) -> list[str]:
    names = [name for name, t in header.tensors.items() if parts_of(network.model, name, t.shape)]
    for name in names:
        kind = header.tensors[name].type
        if problem := type_problem(kind, network):
            raise InputError(f"{header.name}: {name} is {kind}, {problem}")
    return names


def _splits(recipe: Recipe, network: ModelPlan, of_model: Sequence[bool]) -> list[Split | None]:
    """The splits that the recipe allows. Rules not `of_model` catch only the projector."""
    profile = network.profile
    cards = 0 if network.kernels.backend == CPU else len(profile.cards)
    has = f"this plan has {cards} GPU{'s' * (cards != 1)} (profile {profile.name})"
    apart = None  # a rule that names a site, which a step on all GPUs together cannot leave for
    for i, rule in enumerate(recipe.placement):
        if rule.to.startswith("gpu") and int(rule.to[4:] or 0) >= cards:
            raise RecipeError(("placement", i, "to"), f"there is no {rule.to}: {has}")
        if rule.to == CPU and cards and profile.cluster and of_model[i]:
            raise RecipeError(("placement", i, "to"), "with several hosts, use host instead of cpu")
        apart = i if of_model[i] and rule.to not in ("gpu", HOST) else apart
    if any(recipe.shares[max(cards, 1) :]):
        raise RecipeError(("shares",), f"there are more shares than GPUs: {has}")
    if recipe.gpu_layers is not None and (recipe.split in ("tensor", "expert") or profile.cluster):
        raise RecipeError(("gpu_layers",), "this split or profile can leave nothing to the CPU")
    if recipe.split != "auto" and cards < 2:
        raise RecipeError(("split",), f"a {recipe.split} split needs several GPUs, and {has}")
    sparse = any(layer.experts for layer in network.model.layers)
    if recipe.split == "expert" and not sparse:
        raise RecipeError(("split",), "this model has no experts")
    if recipe.split in ("tensor", "expert") and apart is not None:
        problem = f"a {recipe.split} split computes on all GPUs together, so use gpu or host"
        raise RecipeError(("placement", apart, "to"), problem)
    if recipe.split != "auto" or (recipe.shares and cards > 1):
        return ["layer" if recipe.split == "auto" else recipe.split]
    if cards < 2:
        return [None]
    together: list[Split | None] = ["tensor", "expert"] if sparse else ["tensor"]
    alone: list[Split | None] = [] if profile.cluster or apart is not None else [None]
    return [*alone, "layer", *(together if apart is None and recipe.gpu_layers is None else [])]


def _split(network: ModelPlan, header: Header, split: Split | None) -> ModelPlan:
    model = network.model
    if split in ("tensor", "expert"):
        model = divide(model, header.tensors, split, len(network.profile.cards))
    return network.model_copy(update={"split": split, "model": model})


def _check_placed(network: ModelPlan) -> None:
    check_addressable(network)
    if CPU in network.sites:
        check_sizes(network.cpu_kernels.family, network.model, network.capacity.cache_type)
    site = network.head_site
    if network.profile.cluster and ":" in site and network.profile.host_of(int(site[4:])):
        raise InputError(f"rank 0 serves, so {network.model.head} must be on one of its GPUs")


def _spelled(rule: Rule) -> str:
    ranges = ",".join(f"{a}-{b}" if b > a else str(a) for a, b in rule.layers or ())
    return " in ".join(filter(None, (rule.match or rule.regex, ranges and f"layers {ranges}")))
