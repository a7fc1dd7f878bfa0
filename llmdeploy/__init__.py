"""Plan and serve quantized GGUF models from a recipe."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llmdeploy.errors import InputError, LlmdeployError, MachineError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from llmdeploy.llm.api import LLM
    from llmdeploy.plans.plan import Plan
    from llmdeploy.spec.loading import RecipeLike

__all__ = ["InputError", "LlmdeployError", "MachineError", "load", "plan"]


def plan(recipe: RecipeLike, settings: Sequence[str] = ()) -> Plan:
    """Plans a recipe (a path, a built-in name or a dict), with `--set` style `settings`."""
    from llmdeploy.planner.planner import make_plan
    from llmdeploy.spec.loading import load_recipe

    return make_plan(load_recipe(recipe, settings))


def load(recipe: RecipeLike | Plan, settings: Sequence[str] = ()) -> LLM:
    """Loads and compiles a recipe, a Plan or a saved one. Close the result, or use `with`."""
    from llmdeploy.llm.api import LLM
    from llmdeploy.planner.occupancy import plan_here
    from llmdeploy.plans.plan import Plan
    from llmdeploy.plans.saved import check_pins, read_plan
    from llmdeploy.spec.loading import load_recipe

    if saved := read_plan(recipe):
        recipe = check_pins(saved)
    if not isinstance(recipe, Plan):
        recipe = plan_here(load_recipe(recipe, settings))
    elif settings:
        raise InputError("settings apply to a recipe, not to a finished plan")
    return LLM(recipe)
