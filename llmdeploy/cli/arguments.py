"""The arguments and options that several commands share."""

from typing import Annotated

import typer

from llmdeploy.errors import InputError
from llmdeploy.plans.plan import Plan

RecipeArgument = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or a built-in name.")
]
RecipeOrPlanArgument = Annotated[
    str, typer.Argument(metavar="RECIPE|PLAN", help="A recipe, or a saved plan.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the recipe."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RankOption = Annotated[
    int | None,
    typer.Option(min=0, envvar="LLMDEPLOY_RANK", help="This host's number, if there are several."),
]


def resolve_rank(plan: Plan, rank: int | None) -> int:
    """Returns this host's rank. `--rank` may be left out only if the plan has a single host."""
    num_hosts = plan.profile.num_hosts
    if rank is None and num_hosts == 1:
        return 0
    if rank is None or rank >= num_hosts:
        noun = "host" if num_hosts == 1 else "hosts"
        raise InputError(f"the profile has {num_hosts} {noun}, so give a --rank below that")
    return rank
