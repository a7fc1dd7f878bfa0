"""The commands that plan, start, watch and hand over deployments."""

from __future__ import annotations

import json
import os
import sys
import time
from collections import deque
from pathlib import Path
from typing import Annotated

import typer

from llmdeploy.cli import render
from llmdeploy.cli.arguments import (
    AsJson,
    Rank,
    RecipeName,
    RecipeOrPlan,
    Settings,
    for_this_process,
    rank_in,
)
from llmdeploy.deploy import records
from llmdeploy.deploy.foreground import claiming
from llmdeploy.deploy.planning import changes, memory_of, name_clash, wanted_from
from llmdeploy.errors import InputError, MachineError
from llmdeploy.planner.planner import make_plan
from llmdeploy.plans.plan import Plan
from llmdeploy.plans.saved import check_pins, read_plan, save_plan
from llmdeploy.progress import log
from llmdeploy.runner.cluster_access import check_cluster_access
from llmdeploy.spec.loading import load_recipe

commands = typer.Typer()
exports = typer.Typer(help="Print a unit or a manifest.", no_args_is_help=True)
commands.add_typer(exports, name="export")
Name = Annotated[str, typer.Argument(help="As `status` lists it.")]


@commands.command()
def plan(
    recipe: RecipeOrPlan,
    settings: Settings = None,
    as_json: AsJson = False,
    out: Annotated[Path | None, typer.Option(help="Save the plan, for `apply`.")] = None,
) -> None:
    """Show what will fit and how fast it will run. Reads headers only, and starts nothing."""
    wanted = wanted_from(recipe, settings or [])
    made = wanted.alone if out else wanted.plan
    if out and made.fits:  # first, since whoever reads the output may stop early
        save_plan(made, out)
    if as_json:
        print(made.model_dump_json(indent=1))
    else:
        render.show_plan(made)
    if (record := records.find(made.name)) and record.process():
        found = changes(record, wanted)
        verdict = "`apply --detach` would change:" if found else "Applying would change nothing."
        if found and (clash := name_clash(record, wanted)):
            verdict, found = "`apply --detach` would refuse:", [clash]
        print(
            f"\n{made.name} is running. {verdict}",
            *found,
            sep="\n  ",
            file=sys.stderr if as_json else None,
        )
    for notice in made.notices:
        log.warning(notice)
    if not made.fits:
        raise MachineError(made.shortfall())


@commands.command()
def apply(
    recipe: RecipeOrPlan,
    settings: Settings = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once it serves.")] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Stop another recipe's deployment of this name.")
    ] = False,
    rank: Rank = None,
    source: Annotated[Path | None, typer.Option("--input", help="A batch's requests.")] = None,
    target: Annotated[Path | None, typer.Option("--output", help="Its results; resumes.")] = None,
) -> None:
    """Load and compile the plan, then serve it in the recipe's mode."""
    wanted = wanted_from(recipe, settings or [], replacing=detach)
    made, rank = wanted.plan, rank_in(wanted.plan, rank)
    if (source or target) and made.serving.mode != "batch":
        raise InputError("--input and --output need serving.mode: batch")
    if replace and not detach:
        raise InputError("--replace needs --detach")
    if detach:
        from llmdeploy.deploy.lifecycle import deploy

        record = deploy(wanted, rank, replace=replace)
        return print(record.url or record.name)
    with claiming(made.name, memory_of(made, rank)):
        _run(for_this_process(made), rank, source, target)


def _run(made: Plan, rank: int, source: Path | None, target: Path | None) -> None:
    if rank:
        from llmdeploy.runner.startup import follow
        from llmdeploy.serve.listening import announce_ready

        follow(made, rank, on_ready=lambda: announce_ready(""))
    elif made.serving.mode == "server":
        from llmdeploy.serve.server import serve

        serve(made)
    elif made.serving.mode == "chat":
        from llmdeploy.serve.chat import run_chat

        run_chat(made)
    else:
        from llmdeploy.serve.batch import run_batch

        run_batch(made, source, target)


@commands.command()
def status(as_json: AsJson = False) -> None:
    """List the deployments that `apply --detach` has started."""
    rows = [record.status() for record in records.every_record()]
    if as_json:
        print(json.dumps(rows, indent=1))
    else:
        render.show_status(rows)


@commands.command()
def logs(
    name: Name,
    lines: Annotated[
        int | None, typer.Option("--lines", "-n", min=0, help="Only the last so many.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until it is destroyed.")
    ] = False,
) -> None:
    """Print a deployment's log."""
    if not records.find(name):
        raise records.unknown(name)
    with (path := records.log_file(name)).open(encoding="utf-8", errors="replace") as file:
        sys.stdout.writelines(file if lines is None else deque(file, lines))
        while follow and path.exists():
            if os.fstat(file.fileno()).st_size < file.tell():  # it has been rotated
                file.seek(0)
            print(file.read(), end="", flush=True)
            time.sleep(0.2)


@commands.command()
def destroy(name: Name) -> None:
    """Stop a deployment and forget it. Models stay."""
    from llmdeploy.deploy import lifecycle

    lifecycle.destroy(name)
    log.info("Destroyed %s", name)


@commands.command(
    "import", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}
)
def import_(command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]) -> None:
    """Print the recipe for a llama-server, llama-cli or llama-bench command line."""
    from llmdeploy.deploy.importing import import_command

    print(import_command(command), end="")


@exports.command("systemd")
def export_systemd(recipe: RecipeOrPlan, settings: Settings = None, rank: Rank = None) -> None:
    """Print a service that runs this installation as this user."""
    from llmdeploy.deploy.systemd import unit, unit_settings

    saved, settings = None if settings else read_plan(recipe), settings or []
    made = _servable(check_pins(saved) if saved else make_plan(load_recipe(recipe, settings)))
    check_cluster_access(made)
    pinned = [] if saved else unit_settings(made, settings)
    path = os.path.abspath(recipe) if os.path.isfile(recipe) else recipe
    print(
        unit(made, [path, *(w for s in pinned for w in ("--set", s))], rank_in(made, rank)), end=""
    )


@exports.command("kubernetes")
def export_kubernetes(
    recipe: RecipeName,
    settings: Settings = None,
    image: Annotated[str, typer.Option(help="An image with llmdeploy installed.")] = "llmdeploy",
) -> None:
    """Print manifests with the recipe, a Service, storage and the pods."""
    from llmdeploy.deploy.kubernetes import manifests

    loaded = load_recipe(recipe, settings or ())
    print(manifests(loaded, _servable(make_plan(loaded)), image), end="")


def _servable(made: Plan) -> Plan:
    if made.serving.mode != "server":
        raise InputError(f"only a server can be exported, and the mode is {made.serving.mode}")
    if not made.fits:
        raise MachineError(made.shortfall())
    return made
