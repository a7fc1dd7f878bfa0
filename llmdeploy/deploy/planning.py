"""Plans against what is already running on this machine."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llmdeploy.checkpoint.digests import content_digest, remembered_digest
from llmdeploy.deploy.foreground import live_claims
from llmdeploy.deploy.records import Record, every_record
from llmdeploy.errors import InputError
from llmdeploy.planner.occupancy import Neighbour, beside_others
from llmdeploy.planner.planner import make_plan
from llmdeploy.plans.plan import CPU, HOST, Plan, host_pool
from llmdeploy.plans.saved import check_pins, local_files, read_plan
from llmdeploy.runner.machine_check import local_pools
from llmdeploy.spec.loading import load_recipe

_COMPARED = {
    "source",
    "weights",
    "kernels",
    "capacity",
    "split",
    "serving",
    "speculation",
    "profile",
}


@dataclass(frozen=True)
class Wanted:
    """`alone` is the plan on an empty machine, and `plan` that beside the other deployments."""

    alone: Plan
    plan: Plan
    origin: str  # the absolute path of the recipe or the saved plan, or a built-in recipe's name

    def identity(self, *, read_files: bool = True) -> str:
        """It changes with the recipe, the profile and the model's files, and with nothing else.

        Without `read_files` it is quick, and a file written since its last hashing counts as new.
        """
        digest = content_digest if read_files else remembered_digest
        digests = [digest(path) for path in local_files(self.alone)]
        text = self.alone.model_dump_json(exclude={"notices", "digests"}) + repr(digests)
        return hashlib.sha256(text.encode()).hexdigest()


def wanted_from(name: str, settings: list[str], *, replacing: bool = True) -> Wanted:
    """With `replacing`, the deployment of the same name would give its memory back."""
    if saved := read_plan(name):
        if settings:
            raise InputError("--set applies to a recipe, not to a saved plan")
        alone, loaded = check_pins(saved), None
        origin = os.path.abspath(name)
    else:
        alone = make_plan(loaded := load_recipe(name, settings))
        origin = loaded.origin
    live = (r for r in every_record() if r.pid != os.getpid() and r.process())
    neighbours = [
        Neighbour(
            name=record.name,
            pid=record.pid,
            memory={pool: record.memory.get(_physical(pool), 0) for pool in alone.memory},
            ready=record.ready_file.exists(),
            replaced=replacing and record.name == alone.name,
        )
        for record in live
    ]
    # A deployment's process has a claim too.
    counted = {each.pid for each in neighbours}
    neighbours += [
        Neighbour(
            name=f"{claim.name} in process {claim.pid}",
            pid=claim.pid,
            memory={pool: claim.memory.get(_physical(pool), 0) for pool in alone.memory},
            ready=True,
            replaced=False,
        )
        for claim in live_claims()
        if claim.pid not in counted
    ]
    return Wanted(alone, beside_others(alone, loaded, neighbours), origin)


def _physical(pool: str) -> str:
    """Each process numbers the GPUs that it may see from 0."""
    visible = [each.strip() for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    number = int(pool.partition(":")[2] or 0)
    return f"gpu:{visible[number]}" if "gpu" in pool and any(visible[number : number + 1]) else pool


def memory_of(plan: Plan, rank: int) -> dict[str, int]:
    pools = [] if plan.kernels.backend == CPU else local_pools(plan, rank)
    gpus = {_physical(f"gpu:{n}"): pool.total for n, pool in enumerate(pools)}
    return gpus | {HOST: plan.memory[host_pool(rank)].total}


def name_clash(record: Record, wanted: Wanted) -> str | None:
    """Why `wanted` must not replace a deployment: it has that name only by its file's name."""
    new = wanted.plan
    if not new.default_name or not record.origin or _same_file(record.origin, wanted.origin):
        return None
    # A saved plan does not say which recipe it came from, so go by what it serves, and where.
    if any(map(_readable_plan, (record.origin, wanted.origin))):
        old = _readable_plan(record.plan_file)
        if old and _service(old) == _service(new):
            return None
    return (
        f"the deployment '{record.name}' runs {record.origin}, and {wanted.origin} has the same "
        "name only by default. To run both, give this recipe its own `name` and `serving.port`. "
        "To stop the other, add --replace."
    )


def _same_file(first: str, second: str) -> bool:
    return first == second or (
        os.path.isabs(first) and os.path.realpath(first) == os.path.realpath(second)
    )


def _service(plan: Plan) -> tuple[str, str | None, int]:
    return plan.source.location, plan.source.file, plan.serving.port


def _readable_plan(path: str | os.PathLike[str]) -> Plan | None:
    """A deployment must stay replaceable even if this release cannot read its plan."""
    try:
        return read_plan(path)
    except InputError:
        return None


def changes(record: Record, wanted: Wanted) -> list[str]:
    """What applying would change about a deployment that is running."""
    if record.identity == wanted.identity(read_files=False):
        return []
    old, new = _readable_plan(record.plan_file), wanted.plan
    if old is None:
        return ["its plan is lost"]
    before, after = (dict(_settings(plan)) for plan in (old, new))
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    found = [f"{key}: {before.get(key, 'none')} -> {after.get(key, 'none')}" for key in keys]
    for what in ("type", "place"):
        pairs = (
            (getattr(old.tensors[n], what), getattr(t, what))
            for n, t in new.tensors.items()
            if n in old.tensors
        )
        found += [
            f"{what} of {n} tensors: {a} -> {b}" for (a, b), n in Counter(pairs).items() if a != b
        ]
    return found or ["the model's files have changed"]


def _settings(plan: Plan) -> Iterator[tuple[str, Any]]:
    def flat(key: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            yield from (
                pair for name, item in value.items() for pair in flat(f"{key}.{name}", item)
            )
        elif not key.endswith(".steps"):
            yield key.removeprefix(".").replace("capacity.", "serving."), value

    guests: Any = {name: {"source"} for name in ("draft", "projector")}
    return flat(
        "",
        plan.model_dump(
            mode="json", include=dict.fromkeys(_COMPARED, True) | guests, exclude_none=True
        ),
    )
