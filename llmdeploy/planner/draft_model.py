"""Plans the draft model of speculative decoding. It lies whole on the first device."""

from dataclasses import dataclass

from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import RecipeError
from llmdeploy.planner.placement import Placer
from llmdeploy.planner.unplaced import UnplacedModel, read_model
from llmdeploy.plans.capacity import Capacity
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.spec.profile import Profile
from llmdeploy.spec.recipe import Model, Quantization, Recipe

_MAX_DIFFERING_TOKENS = 1024  # two files of one tokenizer may differ in their padding tokens


@dataclass(frozen=True)
class DraftModel:
    unplaced: UnplacedModel

    def plan_for(self, target: Capacity) -> ModelPlan:
        """It has the target's pages and steps, without images and with one row of logits each."""
        steps = tuple(
            step.model_copy(update={"logit_rows": step.sequences, "image_embed_dim": 0})
            for step in target.steps
        )
        capacity = target.model_copy(
            update={"steps": steps, "prefix_cache": False, "host_cache_tokens": 0}
        )
        return next(Placer(unplaced=self.unplaced, capacity=capacity).candidates()).plan


def draft_model_of(recipe: Recipe, profile: Profile, target: Header) -> DraftModel | None:
    speculative = recipe.serving.speculative
    if not speculative or not speculative.source:
        return None
    model = Model(
        source=speculative.source, revision=speculative.revision, weights=recipe.model.weights
    )
    quantization = Quantization(weights=speculative.weights, kv_cache=recipe.quantization.kv_cache)
    draft_recipe = recipe.model_copy(update={"model": model, "quantization": quantization})
    try:
        plan, header = read_model(draft_recipe, profile)
    except RecipeError as error:
        key = "weights" if error.key == ("quantization", "weights") else "source"
        raise RecipeError(("serving", "speculative", key), str(error)) from None
    if problem := plan.model.generation_problem:
        raise RecipeError(("serving", "speculative", "source"), f"this model {problem}")
    _check_same_vocabulary(header, target)
    return DraftModel(UnplacedModel(plan, header.tensors, recipe_places={}))


def _check_same_vocabulary(draft: Header, target: Header) -> None:
    draft_tokens = draft.metadata.get("tokenizer.ggml.tokens", [])
    target_tokens = target.metadata.get("tokenizer.ggml.tokens", [])
    differing = abs(len(draft_tokens) - len(target_tokens))
    differing += sum(a != b for a, b in zip(draft_tokens, target_tokens, strict=False))
    if differing > min(_MAX_DIFFERING_TOKENS, len(target_tokens) // 100):
        problem = f"its vocabulary differs from the model's in {differing:,} tokens"
        raise RecipeError(("serving", "speculative", "source"), problem)
