"""The arguments that several commands share."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from llmdeploy.errors import InputError
from llmdeploy.plans.plan import Plan
from llmdeploy.runner.cluster_access import check_cluster_access

RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or a built-in name.")
]
RecipeOrPlan = Annotated[
    str, typer.Argument(metavar="RECIPE|PLAN", help="A recipe, or a saved plan.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the recipe."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Rank = Annotated[
    int | None,
    typer.Option(min=0, envvar="LLMDEPLOY_RANK", help="This host's number, if there are several."),
]


def rank_in(plan: Plan, rank: int | None) -> int:
    hosts = plan.profile.hosts
    if (rank is None and hosts > 1) or (rank or 0) >= hosts:
        raise InputError(
            f"the profile has {hosts} host{'s' * (hosts > 1)}, so give a --rank below that"
        )
    return rank or 0


def for_this_process(plan: Plan) -> Plan:
    """Keeps JAX from starting any backend but the Plan's. Call it before JAX is imported."""
    check_cluster_access(plan)
    os.environ["JAX_PLATFORMS"] = f"{plan.kernels.backend}," * plan.kernels.on_gpu + "cpu"
    if plan.profile.cluster:
        _keep_stdout_for_results()
    return plan


def _keep_stdout_for_results() -> None:
    """Gloo announces its connections on file descriptor 1, which would corrupt JSON there."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)
