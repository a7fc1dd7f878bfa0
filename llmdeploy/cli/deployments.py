"""The commands that plan, start, watch and stop deployments."""

import json
import os
import sys
import time
from collections import deque
from pathlib import Path
from typing import Annotated, TextIO

import typer

from llmdeploy.cli import render
from llmdeploy.cli.arguments import (
    JsonOption,
    RankOption,
    RecipeOrPlanArgument,
    SetOption,
    resolve_rank,
)
from llmdeploy.cli.process_setup import prepare_process
from llmdeploy.cli.render_plan import show_plan
from llmdeploy.deploy.changes import name_clash, pending_changes
from llmdeploy.deploy.foreground import claim_memory
from llmdeploy.deploy.planning import DesiredDeployment, memory_by_pool, plan_deployment
from llmdeploy.deploy.records import all_records, find_record, log_file, require_record
from llmdeploy.errors import InputError, MachineError
from llmdeploy.plans.plan import Plan
from llmdeploy.plans.saved import plan_as_json, save_plan
from llmdeploy.progress import log
lazy from llmdeploy.deploy import lifecycle
lazy from llmdeploy.deploy.lifecycle import deploy
lazy from llmdeploy.runner.startup import follow
lazy from llmdeploy.serve.batch import run_batch
lazy from llmdeploy.serve.server import serve
lazy from llmdeploy.serve.startup import announce_ready
lazy from llmdeploy.serve.terminal_chat import run_chat

commands = typer.Typer()
NameArgument = Annotated[str, typer.Argument(help="As `status` lists it.")]
_LOG_POLL_SECONDS = 0.2


@commands.command("plan")
def plan_command(
    recipe: RecipeOrPlanArgument,
    settings: SetOption = None,
    as_json: JsonOption = False,
    out: Annotated[Path | None, typer.Option(help="Save the plan, for `apply`.")] = None,
) -> None:
    """Show what will fit and how fast it will run. Reads headers only, and starts nothing."""
    desired = plan_deployment(recipe, settings or [])
    # A saved plan must not depend on what else happens to be running now.
    plan = desired.alone if out else desired.plan
    if out and plan.fits:  # It is saved first, since whoever reads the output may stop early.
        save_plan(plan, out)
    if as_json:
        print(plan_as_json(plan))
    else:
        show_plan(plan)
    _print_pending_changes(desired, file=sys.stderr if as_json else sys.stdout)
    for notice in plan.notices:
        log.warning(notice)
    if not plan.fits:
        raise MachineError(plan.shortfall())


def _print_pending_changes(desired: DesiredDeployment, file: TextIO) -> None:
    """Says what `apply --detach` would do to the running deployment of this name, if any."""
    name = desired.plan.name
    record = find_record(name)
    if not record or not record.process():
        return
    details = pending_changes(record, desired)
    if not details:
        verdict = "Applying would change nothing."
    elif clash := name_clash(record, desired):
        verdict = "`apply --detach` would refuse:"
        details = [clash]
    else:
        verdict = "`apply --detach` would change:"
    print(f"\n{name} is running. {verdict}", *details, sep="\n  ", file=file)


@commands.command()
def apply(
    recipe: RecipeOrPlanArgument,
    settings: SetOption = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once it serves.")] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Stop another recipe's deployment of this name.")
    ] = False,
    rank: RankOption = None,
    input_path: Annotated[Path | None, typer.Option("--input", help="A batch's requests.")] = None,
    output_path: Annotated[
        Path | None, typer.Option("--output", help="Its results; resumes.")
    ] = None,
) -> None:
    """Load and compile the plan, then serve it in the recipe's mode."""
    desired = plan_deployment(recipe, settings or [], replacing=detach)
    plan = desired.plan
    rank = resolve_rank(plan, rank)
    if (input_path or output_path) and plan.serving.mode != "batch":
        raise InputError("--input and --output need serving.mode: batch")
    if replace and not detach:
        raise InputError("--replace needs --detach")
    if detach:
        record = deploy(desired, rank, replace=replace)
        print(record.url or record.name)
        return
    with claim_memory(plan.name, memory_by_pool(plan, rank)):
        prepare_process(plan)
        _run_in_foreground(plan, rank, input_path=input_path, output_path=output_path)


def _run_in_foreground(
    plan: Plan, rank: int, *, input_path: Path | None, output_path: Path | None
) -> None:
    if rank != 0:  # Only rank 0 takes requests. The other hosts run the steps that it sends them.
        follow(plan, rank, on_ready=lambda: announce_ready(""))
    elif plan.serving.mode == "server":
        serve(plan)
    elif plan.serving.mode == "chat":
        run_chat(plan)
    else:
        run_batch(plan, input_path, output_path)


@commands.command()
def status(as_json: JsonOption = False) -> None:
    """List the deployments that `apply --detach` has started."""
    rows = [record.status() for record in all_records()]
    if as_json:
        print(json.dumps(rows, indent=1))
    else:
        render.show_status(rows)


@commands.command()
def logs(
    name: NameArgument,
    num_lines: Annotated[
        int | None, typer.Option("--lines", "-n", min=0, help="Only the last so many.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until it is destroyed.")
    ] = False,
) -> None:
    """Print a deployment's log."""
    require_record(name)
    path = log_file(name)
    with path.open(encoding="utf-8", errors="replace") as file:
        sys.stdout.writelines(file if num_lines is None else deque(file, maxlen=num_lines))
        while follow and path.exists():
            was_rotated = os.fstat(file.fileno()).st_size < file.tell()
            if was_rotated:
                file.seek(0)
            print(file.read(), end="", flush=True)
            time.sleep(_LOG_POLL_SECONDS)


@commands.command()
def destroy(name: NameArgument) -> None:
    """Stop a deployment and forget it. Models stay."""
    lifecycle.destroy(name)
    log.info("Destroyed %s", name)
