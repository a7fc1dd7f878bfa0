"""`llmdeploy tune`: from a Plan to a profile with the tile settings that suit this card."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w

from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.plans.plan import Plan
from llmdeploy.progress import stage
from llmdeploy.runner.kernel_check.calls import Call, projector_calls, step_calls
from llmdeploy.runner.kernel_check.outline import outline
from llmdeploy.runner.kernel_check.workers import JobFailed
from llmdeploy.runner.machine_check import check_machine
from llmdeploy.spec.loading import load_profile
from llmdeploy.spec.profile import Profile
from llmdeploy.spec.syntax import read_toml
from llmdeploy.storage import replacing
from llmdeploy.tune.measurements import Measurements, card_workers
from llmdeploy.tune.search import Search
from pallas_kernels.tiles import Tile


def tune_plan(plan: Plan, out: Path, tokens: Sequence[int] | None) -> None:
    sizes = [shape.tokens for shape in plan.capacity.steps]
    if set(tokens or ()) - set(sizes):
        raise InputError(f"--tokens: this plan's steps have the sizes {', '.join(map(str, sizes))}")
    if out.exists():
        load_profile(str(out))  # refuses to replace a file that is anything else
    elif not out.parent.is_dir():
        raise InputError(f"--out: {out.parent} is not a folder")
    check_machine(plan)
    uses = calls_of(plan, tokens)
    if not any(outline(plan.kernels, call).keys for call in uses):
        raise InputError("this plan computes nothing on a GPU, so there is nothing to tune")
    with card_workers(plan, uses) as workers:
        measurements = Measurements(plan.kernels, workers)
        search = Search(plan.kernels, uses, measurements, partial(save_tile, plan.profile, out))
        with stage("Choosing routes", None):
            search.choose_routes()
        with stage("Choosing settings", None):
            search.choose_settings()
        if search.unusable:
            raise LlmdeployError(
                f"no route gives the reference's result for {', '.join(sorted(search.unusable))}. "
                f"{_cause(plan, measurements, search)}Use --set kernels=gemm on this card"
            )


def calls_of(plan: Plan, tokens: Sequence[int] | None = None) -> Counter[Call]:
    """With how often the steps make each. Decoding one token comes first, then the largest step."""
    uses: Counter[Call] = Counter()
    for network in filter(None, (plan, plan.draft)):
        first, *others = network.capacity.steps
        for shape in (first, *reversed(others)):
            if not tokens or shape.tokens in tokens:
                uses.update(step_calls(network, shape))
    if plan.projector and not tokens:
        uses.update(projector_calls(plan.projector))
    return uses


def save_tile(profile: Profile, out: Path, key: str, tile: Tile) -> None:
    """Each winner is saved at once, so that an interrupted search keeps what it has found."""
    fresh: dict[str, Any] = profile.as_data() | {"name": out.stem}
    data = read_toml(out).data if out.exists() else fresh
    data["tiles"] = data.get("tiles", {}) | {key: asdict(tile)}
    with replacing(out) as partial:
        partial.write_text(tomli_w.dumps(data), encoding="utf-8")


def _cause(plan: Plan, measurements: Measurements, search: Search) -> str:
    """If the current settings do not even run, as when the driver is at fault, this says why."""
    try:
        for call in search.calls[search.unusable[0]]:
            measurements.seconds(plan.kernels, call)
    except JobFailed as error:
        return f"{str(error).splitlines()[0]}. "
    return ""
