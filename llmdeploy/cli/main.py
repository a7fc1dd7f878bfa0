"""The `llmdeploy` command. Results go to standard output, all else to standard error."""

from __future__ import annotations

import io
import json
import logging
import os
import signal
import sys
from contextlib import suppress
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Annotated, cast

import tomli_w
import typer
from rich.console import Console

import llmdeploy
from llmdeploy.cli import deployments, render
from llmdeploy.cli.arguments import AsJson, RecipeName, Settings, for_this_process
from llmdeploy.credentials import hide_from_process_list, redacted
from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.progress import log
from llmdeploy.spec.loading import builtin_names, load_profile, load_recipe
from llmdeploy.spec.profile import Profile
from llmdeploy.spec.recipe import json_schema
from llmdeploy.spec.values import parse_tokens

app = typer.Typer(
    help="Plan and serve quantized GGUF models from a recipe.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(deployments.commands)
profiles = typer.Typer(help="Hardware profiles.", no_args_is_help=True)
app.add_typer(profiles, name="profile")


def _counts(description: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="N,..", help=description)


@app.command()
def bench(
    recipe: RecipeName,
    settings: Settings = None,
    prompt: Annotated[str, _counts("Prompt tokens of each stream.")] = "512",
    gen: Annotated[int, typer.Option(min=1, help="Tokens that each stream generates.")] = 64,
    depth: Annotated[str, _counts("Tokens already held before the prompt.")] = "0",
    streams: Annotated[str, _counts("Requests run at once.")] = "1",
    repeat: Annotated[int, typer.Option(min=1, help="Runs of each case.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Time the program that `apply` would run."""
    from llmdeploy.bench.measure import Case, measure, measure_task, sized_for, tasks

    sweep = product(
        _parse("prompt", prompt, 1), _parse("depth", depth, 0), _parse("streams", streams, 1)
    )
    cases = [Case(p, gen, d, s) for p, d, s in sweep]
    made = for_this_process(sized_for(load_recipe(recipe, settings or ()), cases))
    with llmdeploy.load(made) as llm:
        log.info("Timing %s on %s", made.name, llm.backend)
        rows = [measure(llm, case, repeat) for case in cases]
        real = [measure_task(llm, *task, repeat) for task in tasks().items() if made.speculation]
    if as_json:
        print(json.dumps([*map(asdict, rows), *map(asdict, real)], indent=1))
    else:
        render.show_bench(rows)
        render.show_tasks(real)


@app.command()
def tune(
    recipe: RecipeName,
    settings: Settings = None,
    out: Annotated[Path, typer.Option(help="The profile to write, or to add to.")] = Path(
        "tuned.toml"
    ),
    tokens: Annotated[str | None, _counts("Only the steps of these sizes.")] = None,
) -> None:
    """Find the fastest routes and tile settings on this card, and write them to a profile."""
    made = llmdeploy.plan(recipe, settings or ())
    if made.kernels.family != "pallas":
        raise InputError(
            f"only the pallas kernels have settings, and this plan runs {made.kernels.family}"
        )
    os.environ["JAX_PLATFORMS"] = "cpu"  # only the workers open the card
    from llmdeploy.tune.command import tune_plan

    tune_plan(made, out, _parse("tokens", tokens, 1) if tokens else None)
    log.info("Use it with `profile: %s`", out)


@app.command()
def schema() -> None:
    """Print the JSON Schema of recipes, for editors."""
    print(json.dumps(json_schema(), indent=1))


@profiles.command("list")
def list_profiles() -> None:
    """List the built-in profiles."""
    render.show_profiles([load_profile(name)[0] for name in builtin_names("profiles")])


@profiles.command("show")
def show_profile(
    name: Annotated[str, typer.Argument(help="A name, or a .toml path.")] = "auto",
) -> None:
    """Print a profile as TOML, with everything that it extends filled in."""
    _print_profile(load_profile(name)[0])


@profiles.command("probe")
def probe_profile() -> None:
    """Measure this machine, and print a profile that is fit to commit."""
    from llmdeploy.tune.probe import probe

    found, notices, _ = load_profile("auto")
    for notice in notices:
        log.warning(notice)
    _print_profile(probe(found), without="name")


def _print_profile(profile: Profile, without: str = "") -> None:
    print(f"# Kernels: {profile.best_kernels}. Ever run on such hardware: {profile.ever_run}.")
    print(tomli_w.dumps({k: v for k, v in profile.as_data().items() if k != without}), end="")


def _parse(option: str, text: str, least: int) -> list[int]:
    try:
        counts = [parse_tokens(part) for part in text.split(",")]
    except ValueError as error:
        raise InputError(f"--{option}: {error}") from None
    if min(counts) < least:
        raise InputError(f"--{option} must be at least {least}")
    return counts


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        render.show_message(record.getMessage(), prominent=record.levelno >= logging.WARNING)


def main() -> None:
    hide_from_process_list()
    for stream in (sys.stdout, sys.stderr):
        cast(io.TextIOWrapper, stream).reconfigure(encoding="utf-8", errors="backslashreplace")
    log.addHandler(_Stderr())
    log.setLevel(logging.INFO)
    log.propagate = False
    # An exception, so that a half-written file is removed on the way out.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        app()
    except (LlmdeployError, OSError) as error:
        message = redacted(f"error: {error}")  # an OSError may quote an address as a path
        Console(stderr=True).print(message, markup=False, highlight=False, soft_wrap=True)
        status = error.status if isinstance(error, LlmdeployError) else 1
    except SystemExit as ending:
        if not ending.code or not isinstance(ending.code, int):
            raise
        status = ending.code
    # A compiler's thread or a lost peer must not hold up the end. All else has been unwound.
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)
