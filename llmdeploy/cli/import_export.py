"""`import` makes a recipe from a llama.cpp command. `export` hands one to systemd or Kubernetes."""

import os
from typing import Annotated

import typer

from llmdeploy.cli.arguments import (
    RankOption,
    RecipeArgument,
    RecipeOrPlanArgument,
    SetOption,
    resolve_rank,
)
from llmdeploy.errors import InputError, MachineError
from llmdeploy.planner.planner import make_plan
from llmdeploy.plans.plan import Plan
from llmdeploy.plans.saved import check_pins, read_plan
from llmdeploy.runner.cluster_access import check_cluster_access
from llmdeploy.spec.loading import load_recipe
lazy from llmdeploy.deploy.kubernetes import render_manifests
lazy from llmdeploy.deploy.llama_import import import_command
lazy from llmdeploy.deploy.systemd import render_unit, settings_for_unit

commands = typer.Typer()
export_commands = typer.Typer(help="Print a unit or a manifest.", no_args_is_help=True)
commands.add_typer(export_commands, name="export")


# These settings keep typer from reading llama.cpp's flags as its own options.
@commands.command(
    "import", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}
)
def import_(command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]) -> None:
    """Print the recipe for a llama-server, llama-cli or llama-bench command line."""
    print(import_command(command), end="")


@export_commands.command("systemd")
def export_systemd(
    recipe: RecipeOrPlanArgument, settings: SetOption = None, rank: RankOption = None
) -> None:
    """Print a service that runs this installation as this user."""
    settings = settings or []
    saved_plan = None if settings else read_plan(recipe)
    plan = check_pins(saved_plan) if saved_plan else make_plan(load_recipe(recipe, settings))
    _check_exportable(plan)
    check_cluster_access(plan)
    apply_arguments = [os.path.abspath(recipe) if os.path.isfile(recipe) else recipe]
    if not saved_plan:
        for setting in settings_for_unit(plan, settings):
            apply_arguments += ["--set", setting]
    print(render_unit(plan, apply_arguments, resolve_rank(plan, rank)), end="")


@export_commands.command("kubernetes")
def export_kubernetes(
    recipe: RecipeArgument,
    settings: SetOption = None,
    image: Annotated[str, typer.Option(help="An image with llmdeploy installed.")] = "llmdeploy",
) -> None:
    """Print manifests with the recipe, a Service, storage and the pods."""
    loaded = load_recipe(recipe, settings or ())
    plan = make_plan(loaded)
    _check_exportable(plan)
    print(render_manifests(loaded, plan, image), end="")


def _check_exportable(plan: Plan) -> None:
    if plan.serving.mode != "server":
        raise InputError(f"only a server can be exported, and the mode is {plan.serving.mode}")
    if not plan.fits:
        raise MachineError(plan.shortfall())
