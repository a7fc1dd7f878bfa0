"""How a model may be split among GPUs: by layers, or by tensor or expert parallelism."""

from collections.abc import Sequence

from llmdeploy.arch.tensor_parallel import shard_where_possible
from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import RecipeError
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.plans.sites import CPU, HOST
from llmdeploy.spec.recipe import Recipe, SplitMode


def allowed_splits(
    recipe: Recipe, plan: ModelPlan, rules_on_model: Sequence[int]
) -> list[SplitMode | None]:
    """None is the first GPU alone. Rules outside `rules_on_model` match only the projector."""
    num_gpus = 0 if plan.kernels.backend == CPU else len(plan.profile.cards)
    # Under tensor parallelism the whole step runs on all GPUs, so no rule may name a single site.
    naming_a_site = [i for i in rules_on_model if recipe.placement[i].to not in ("gpu", HOST)]
    _check_gpus_exist(recipe, plan, num_gpus, rules_on_model)
    if recipe.split == "expert" and not plan.model.has_experts:
        raise RecipeError(("split",), "this model has no experts")
    if recipe.split in ("tensor", "expert") and naming_a_site:
        problem = f"a {recipe.split} split computes on all GPUs together, so use gpu or host"
        raise RecipeError(("placement", naming_a_site[-1], "to"), problem)

    if recipe.split != "auto":
        return [recipe.split]
    if num_gpus < 2:
        return [None]
    if recipe.shares:
        return ["layer"]
    splits: list[SplitMode | None] = []
    if not plan.profile.cluster and not naming_a_site:
        splits.append(None)
    splits.append("layer")
    if not naming_a_site and recipe.gpu_layers is None:
        splits.append("tensor")
        if plan.model.has_experts:
            splits.append("expert")
    return splits


def _check_gpus_exist(
    recipe: Recipe, plan: ModelPlan, num_gpus: int, rules_on_model: Sequence[int]
) -> None:
    cluster = plan.profile.cluster
    gpus = "1 GPU" if num_gpus == 1 else f"{num_gpus} GPUs"
    available = f"this plan has {gpus} (profile {plan.profile.name})"
    for i, rule in enumerate(recipe.placement):
        key = ("placement", i, "to")
        if rule.to.startswith("gpu") and int(rule.to.partition(":")[2] or 0) >= num_gpus:
            raise RecipeError(key, f"there is no {rule.to}: {available}")
        if rule.to == CPU and num_gpus and cluster and i in rules_on_model:
            raise RecipeError(key, "with several hosts, use host instead of cpu")
    if any(recipe.shares[max(num_gpus, 1) :]):
        raise RecipeError(("shares",), f"there are more shares than GPUs: {available}")
    if recipe.gpu_layers is not None and (recipe.split in ("tensor", "expert") or cluster):
        raise RecipeError(("gpu_layers",), "this split or profile can leave nothing to the CPU")
    if recipe.split != "auto" and num_gpus < 2:
        raise RecipeError(("split",), f"a {recipe.split} split needs several GPUs, and {available}")


def apply_split(plan: ModelPlan, header: Header, split: SplitMode | None) -> ModelPlan:
    model = plan.model
    if split in ("tensor", "expert"):
        model = shard_where_possible(
            model,
            tp_size=len(plan.profile.cards),
            expert_parallel=split == "expert",
            in_file=header.tensors,
        )
    return plan.model_copy(update={"split": split, "model": model})
