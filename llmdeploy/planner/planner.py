"""Turns a recipe, a profile and a model's header into a Plan."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from pydantic import ValidationError

from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import InputError, RecipeError
from llmdeploy.planner.cache_size import with_grown_caches
from llmdeploy.planner.draft_model import draft_model_of
from llmdeploy.planner.kernel_limits import addressing_problem, check_sizes
from llmdeploy.planner.memory import Limits, excess
from llmdeploy.planner.placement import Candidate
from llmdeploy.planner.pooling import check_pooling_recipe
from llmdeploy.planner.prediction import predict
from llmdeploy.planner.projector import Projector
from llmdeploy.planner.rules import describe_rule, match_rules
from llmdeploy.planner.search import Search, crowds_out_weights, is_clearly_better
from llmdeploy.planner.splits import allowed_splits, apply_split
from llmdeploy.planner.unplaced import UnplacedModel, read_model
from llmdeploy.plans.model_plan import Kernels, ModelPlan
from llmdeploy.plans.plan import Plan, RuleMatch
from llmdeploy.plans.sites import ALL_GPUS, CPU, cards_of
from llmdeploy.spec.loading import LoadedRecipe
from llmdeploy.spec.recipe import Recipe, Sampling, Serving, ServingInterface
from llmdeploy.text.vocabulary import check_tokenizer

# The recipe's sampling keys, and their names under `general.sampling.` in a GGUF file.
_GGUF_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


def make_plan(
    loaded: LoadedRecipe,
    taken: Mapping[str, int] | None = None,
    installed_host_memory: int | None = None,
) -> Plan:
    """For the machine that will run it, `Limits` explains what the last two arguments say."""
    gpu_memory = loaded.recipe.gpu_memory
    limits = Limits(gpu_memory.value if gpu_memory else None, taken or {}, installed_host_memory)
    try:
        return _make_plan(loaded, limits)
    except RecipeError as error:
        raise loaded.document.error(error.key, str(error)) from None


def _make_plan(loaded: LoadedRecipe, limits: Limits) -> Plan:
    recipe = loaded.recipe
    unplaced, header = read_model(recipe, loaded.profile)
    check_tokenizer(header)
    if unplaced.model.pooling_head:
        check_pooling_recipe(recipe, unplaced.model)
    draft = draft_model_of(recipe, loaded.profile, header)
    projector = Projector(recipe, unplaced) if recipe.model.projector else None

    names = [name for name in header.tensors if name in unplaced.model.tensors]
    matches = match_rules(recipe.placement, names + (projector.tensor_names if projector else []))
    recipe_places = _recipe_places(recipe, unplaced, matches)
    rules_on_model = [i for i, matched in enumerate(matches) if header.tensors.keys() & matched]
    splits = allowed_splits(recipe, unplaced, rules_on_model)

    def search_with(kernels: Kernels) -> Search:
        plan = unplaced.model_copy(update={"kernels": kernels})
        return Search(
            recipe=recipe,
            models=[
                UnplacedModel(apply_split(plan, header, split), header.tensors, recipe_places)
                for split in splits
            ],
            draft=draft,
            projectors=projector.plans(recipe_places) if projector else [None],
            limits=limits,
        )

    search = search_with(unplaced.kernels)
    best = search.best()
    if crowds_out_weights(best):
        without_gemm_route = search_with(
            unplaced.kernels.model_copy(update={"dequantized_bytes": 0})
        )
        alternative = without_gemm_route.best()
        if is_clearly_better(alternative, best):
            search = without_gemm_route
            best = alternative
    best = with_grown_caches(search, best)
    plan = best.plan
    _check_placement(plan, header)

    fits = not excess(best.memory)
    notices = loaded.notices
    trained_context = plan.model.trained_context_length
    if plan.capacity.context > trained_context:
        notices += (f"The model was trained on {trained_context} tokens, fewer than the context.",)
    predicted = predict(plan)
    if fits and (with_q8_cache := search.with_q8_cache(best)):
        notices += (
            "A q8_0 cache would keep the model on the GPU, and decode a predicted "
            f"{predict(with_q8_cache.plan).decode_tps:,.1f} tokens/s instead of "
            f"{predicted.decode_tps:,.1f}: --set quantization.kv_cache=q8_0",
        )
    speculative = recipe.serving.speculative
    return Plan(
        **dict(plan),
        name=recipe.name,
        default_name=loaded.default_name,
        fits=fits,
        memory=best.memory,
        predicted=predicted,
        rules=_rule_matches(recipe, matches, best),
        remedies=() if fits else search.remedies(plan.capacity),
        notices=notices,
        profile_commits=loaded.commits,
        serving=_interface(recipe.serving, header),
        projector=best.projector,
        speculation=speculative.type if speculative else None,
        draft=draft.plan_for(plan.capacity) if draft else None,
    )


def _recipe_places(
    recipe: Recipe, unplaced: ModelPlan, matches: Sequence[Sequence[str]]
) -> dict[str, str]:
    """The place of each tensor that the recipe decides: by `gpu_layers`, or by a rule over that."""
    places = {}
    if recipe.gpu_layers is not None:
        first_on_gpu = len(unplaced.model.layers) - recipe.gpu_layers
        for name, spec in unplaced.model.tensors.items():
            if spec.layer is not None and spec.layer < first_on_gpu:
                places[name] = CPU
    for rule, names in zip(recipe.placement, matches, strict=True):
        places |= dict.fromkeys(names, rule.to)
    return places


def _rule_matches(
    recipe: Recipe, matches: Sequence[Sequence[str]], best: Candidate
) -> tuple[RuleMatch, ...]:
    tensors = best.plan.tensors | (best.projector.tensors if best.projector else {})
    return tuple(
        RuleMatch(
            rule=describe_rule(rule),
            to=rule.to,
            tensors=len(names),
            bytes=sum(tensors[name].total_bytes for name in names),
        )
        for rule, names in zip(recipe.placement, matches, strict=True)
    )


def _interface(serving: Serving, header: Header) -> ServingInterface:
    """Sampling settings come from the recipe, else from the model's file if they are valid."""
    sampling = serving.sampling
    for name, key in _GGUF_SAMPLING_KEYS.items():
        value = header.metadata.get(f"general.sampling.{key}")
        if name not in serving.sampling.model_fields_set and isinstance(value, int | float):
            with suppress(ValidationError):
                sampling = Sampling(**sampling.model_dump() | {name: round(value, 6)})
    fields = {name: getattr(serving, name) for name in ServingInterface.model_fields}
    return ServingInterface(**fields | {"sampling": sampling})


def _check_placement(plan: ModelPlan, header: Header) -> None:
    if problem := addressing_problem(plan):
        raise InputError(problem)
    if CPU in plan.sites:
        check_sizes(plan.cpu_kernels.family, plan.model, header.tensors, plan.capacity.cache_type)
    if plan.profile.cluster and plan.head_site not in (CPU, ALL_GPUS):
        (card,) = cards_of(plan.head_site, plan.profile)
        if plan.profile.rank_of_gpu(card) != 0:
            head = plan.model.head.anchor
            raise InputError(f"rank 0 serves, so {head} must be on one of its GPUs")
