"""The commands that measure speed: `bench` and `tune`."""

import json
import os
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Annotated

import typer

import llmdeploy
from llmdeploy.cli import render
from llmdeploy.cli.arguments import JsonOption, RecipeArgument, SetOption
from llmdeploy.cli.process_setup import prepare_process
from llmdeploy.errors import InputError
from llmdeploy.progress import log
from llmdeploy.spec.loading import load_recipe
from llmdeploy.spec.values import parse_token_count
lazy from llmdeploy.bench.measure import (
    Case,
    load_tasks,
    measure_case,
    measure_task,
    plan_for_cases,
)
lazy from llmdeploy.tune.command import tune_plan

_DEFAULT_TUNED_PROFILE = Path("tuned.toml")


def _counts_option(description: str) -> typer.models.OptionInfo:
    """Returns an option whose value is for `_parse_counts`."""
    return typer.Option(metavar="N,..", help=description)


def bench(
    recipe: RecipeArgument,
    settings: SetOption = None,
    prompt: Annotated[str, _counts_option("Prompt tokens of each stream.")] = "512",
    gen: Annotated[int, typer.Option(min=1, help="Tokens that each stream generates.")] = 64,
    depth: Annotated[str, _counts_option("Tokens already held before the prompt.")] = "0",
    streams: Annotated[str, _counts_option("Requests run at once.")] = "1",
    repeat: Annotated[int, typer.Option(min=1, help="Runs of each case.")] = 3,
    as_json: JsonOption = False,
) -> None:
    """Time the program that `apply` would run."""
    combinations = product(
        _parse_counts("--prompt", prompt, minimum=1),
        _parse_counts("--depth", depth, minimum=0),
        _parse_counts("--streams", streams, minimum=1),
    )
    cases = [
        Case(prompt=prompt_tokens, gen=gen, depth=depth_tokens, streams=num_streams)
        for prompt_tokens, depth_tokens, num_streams in combinations
    ]
    plan = plan_for_cases(load_recipe(recipe, settings or ()), cases)
    prepare_process(plan)
    with llmdeploy.load(plan) as llm:
        log.info("Timing %s on %s", plan.name, llm.backend)
        case_rows = [measure_case(llm, case, repeat) for case in cases]
        task_rows = []
        if plan.speculation:  # What speculation gains depends on the text, so real tasks are run.
            task_rows = [
                measure_task(llm, name, text, repeat) for name, text in load_tasks().items()
            ]
    if as_json:
        print(json.dumps([*map(asdict, case_rows), *map(asdict, task_rows)], indent=1))
    else:
        render.show_bench(case_rows)
        render.show_tasks(task_rows)


def tune(
    recipe: RecipeArgument,
    settings: SetOption = None,
    out: Annotated[
        Path, typer.Option(help="The profile to write, or to add to.")
    ] = _DEFAULT_TUNED_PROFILE,
    tokens: Annotated[str | None, _counts_option("Only the steps of these sizes.")] = None,
) -> None:
    """Find the fastest routes and tile settings on this card, and write them to a profile."""
    plan = llmdeploy.plan(recipe, settings or ())
    if plan.kernels.family != "pallas":
        raise InputError(
            f"only the pallas kernels have settings, and this plan runs {plan.kernels.family}"
        )
    os.environ["JAX_PLATFORMS"] = "cpu"  # Only the tuner's worker processes open the GPU.
    step_sizes = _parse_counts("--tokens", tokens, minimum=1) if tokens else None
    tune_plan(plan, out, step_sizes)
    log.info("Use it with `profile: %s`", out)


def _parse_counts(option: str, text: str, *, minimum: int) -> list[int]:
    """Reads a list such as "1,512,4k"."""
    try:
        counts = [parse_token_count(part) for part in text.split(",")]
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None
    if min(counts) < minimum:
        raise InputError(f"{option} must be at least {minimum}")
    return counts
