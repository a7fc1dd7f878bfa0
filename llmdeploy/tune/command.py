"""`llmdeploy tune`: from a Plan to a profile with the tile settings that suit this card."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w

from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.plans.plan import Plan
from llmdeploy.progress import progress_stage
from llmdeploy.runner.kernel_check.call_summary import summarize
from llmdeploy.runner.kernel_check.op_call import OpCall
from llmdeploy.runner.kernel_check.plan_calls import projector_calls, step_calls
from llmdeploy.runner.machine_check import check_machine
from llmdeploy.runner.workers import JobFailed
from llmdeploy.spec.loading import load_profile
from llmdeploy.spec.profile import Profile
from llmdeploy.spec.syntax import read_toml
from llmdeploy.storage import atomic_write
from llmdeploy.tune.measurements import Measurements, gpu_worker_pool
from llmdeploy.tune.search import TileSearch
from pallas_kernels.tiles import Tile


def tune_plan(plan: Plan, out: Path, tokens: Sequence[int] | None) -> None:
    """Writes the profile `out`. With `tokens`, only the steps of those sizes are tuned."""
    _check_arguments(plan, out, tokens)
    check_machine(plan)
    call_counts = count_calls(plan, tokens)
    if not any(summarize(plan.kernels, call).tile_keys for call in call_counts):
        raise InputError("this plan computes nothing on a GPU, so there is nothing to tune")
    with gpu_worker_pool(plan, call_counts) as workers:
        measurements = Measurements(plan.kernels, workers)
        save = partial(save_tile, plan.profile, out)
        search = TileSearch(plan.kernels, call_counts, measurements, save=save)
        with progress_stage("Choosing routes", None):
            search.choose_routes()
        with progress_stage("Choosing settings", None):
            search.choose_settings()
        if search.failed_keys:
            keys = ", ".join(sorted(search.failed_keys))
            raise LlmdeployError(
                f"no route gives the reference's result for {keys}. "
                f"{_explain_failure(plan, measurements, search)}Use --set kernels=gemm on this card"
            )


def _check_arguments(plan: Plan, out: Path, tokens: Sequence[int] | None) -> None:
    sizes = [shape.tokens for shape in plan.capacity.steps]
    if tokens and not set(tokens) <= set(sizes):
        raise InputError(f"--tokens: this plan's steps have the sizes {', '.join(map(str, sizes))}")
    if out.exists():
        load_profile(str(out))  # raises, so that a file which is not a profile is never replaced
    elif not out.parent.is_dir():
        raise InputError(f"--out: {out.parent} is not a folder")


def count_calls(plan: Plan, tokens: Sequence[int] | None = None) -> Counter[OpCall]:
    """Counts how often the plan's steps make each call, if each step runs once.

    The calls come in order of importance: those that decode one token, then the other steps' from
    the largest down. With `tokens`, only the steps of those sizes count.
    """
    call_counts: Counter[OpCall] = Counter()
    for model_plan in filter(None, (plan, plan.draft)):
        smallest, *larger = model_plan.capacity.steps
        for shape in (smallest, *reversed(larger)):
            if not tokens or shape.tokens in tokens:
                call_counts.update(step_calls(model_plan, shape))
    if plan.projector and not tokens:
        call_counts.update(projector_calls(plan.projector))
    return call_counts


def save_tile(profile: Profile, out: Path, key: str, tile: Tile) -> None:
    """Adds one key's settings to `out`, which starts as a copy of `profile` if it is new.

    Each winner is saved at once, so that an interrupted search keeps what it has found.
    """
    data: dict[str, Any]
    data = read_toml(out).data if out.exists() else profile.as_data() | {"name": out.stem}
    data["tiles"] = data.get("tiles", {}) | {key: asdict(tile)}
    with atomic_write(out) as temporary:
        temporary.write_text(tomli_w.dumps(data), encoding="utf-8")


def _explain_failure(plan: Plan, measurements: Measurements, search: TileSearch) -> str:
    """If the current settings do not even run, as when the driver is at fault, this says why."""
    try:
        for call in search.calls_by_key[search.failed_keys[0]]:
            measurements.wait_for_seconds(plan.kernels, call)
    except JobFailed as error:
        return f"{str(error).splitlines()[0]}. "
    return ""
