"""Plan and serve quantized GGUF models from a recipe."""

from collections.abc import Sequence

from llmdeploy.errors import InputError, LlmdeployError, MachineError
lazy from llmdeploy.llm.api import LLM
lazy from llmdeploy.planner.occupancy import plan_here
lazy from llmdeploy.planner.planner import make_plan
lazy from llmdeploy.plans.plan import Plan
lazy from llmdeploy.plans.saved import check_pins, read_plan
lazy from llmdeploy.spec.loading import RecipeLike, load_recipe

__all__ = ["InputError", "LlmdeployError", "MachineError", "load", "plan"]


def plan(recipe: RecipeLike, settings: Sequence[str] = ()) -> Plan:
    """Plans a recipe (a path, a built-in name or a dict), with `--set` style `settings`."""
    return make_plan(load_recipe(recipe, settings))


def load(recipe: RecipeLike | Plan, settings: Sequence[str] = ()) -> LLM:
    """Loads and compiles a recipe, a Plan or a saved one. Close the result, or use `with`."""
    if saved := read_plan(recipe):
        recipe = check_pins(saved)
    if not isinstance(recipe, Plan):
        recipe = plan_here(load_recipe(recipe, settings))
    elif settings:
        raise InputError("settings apply to a recipe, not to a finished plan")
    return LLM(recipe)
