"""Plans against what is already running on this machine."""

import hashlib
import os
from dataclasses import dataclass

from llmdeploy.checkpoint.digests import cached_digest, content_digest
from llmdeploy.deploy.foreground import live_claims
from llmdeploy.deploy.records import all_records
from llmdeploy.errors import InputError
from llmdeploy.planner.occupancy import Neighbour, beside_others
from llmdeploy.planner.planner import make_plan
from llmdeploy.plans.plan import Plan
from llmdeploy.plans.saved import check_pins, local_files, read_plan
from llmdeploy.plans.serialization import to_saved
from llmdeploy.plans.sites import CPU, HOST, host_pool
from llmdeploy.runner.machine_check import local_gpu_memory
from llmdeploy.spec.loading import load_recipe


@dataclass(frozen=True)
class DesiredDeployment:
    """The deployment that a command asks for."""

    alone: Plan  # on an empty machine
    plan: Plan  # beside the other deployments
    origin: str  # the absolute path of the recipe or the saved plan, or a built-in recipe's name

    def identity(self, *, read_files: bool = True) -> str:
        """It changes with the recipe, the profile and the model's files, and with nothing else.

        Without `read_files` it is quick, and a file written since its last hashing counts as new.
        """
        digest = content_digest if read_files else cached_digest
        digests = [digest(path) for path in local_files(self.alone)]
        text = to_saved(self.alone).model_dump_json(exclude={"notices", "digests"}) + repr(digests)
        return hashlib.sha256(text.encode()).hexdigest()


def plan_deployment(name: str, settings: list[str], *, replacing: bool = True) -> DesiredDeployment:
    """With `replacing`, the deployment of the same name would give its memory back."""
    loaded = None
    if saved := read_plan(name):
        if settings:
            raise InputError("--set applies to a recipe, not to a saved plan")
        alone = check_pins(saved)
        origin = os.path.abspath(name)
    else:
        loaded = load_recipe(name, settings)
        alone = make_plan(loaded)
        origin = loaded.origin
    return DesiredDeployment(
        alone, beside_others(alone, loaded, _neighbours(alone, replacing)), origin
    )


def _neighbours(plan: Plan, replacing: bool) -> list[Neighbour]:
    """The detached deployments, and this user's other `apply` processes."""

    def by_our_pools(memory: dict[str, int]) -> dict[str, int]:
        return {pool: memory.get(_physical_name(pool), 0) for pool in plan.memory}

    neighbours = [
        Neighbour(
            name=record.name,
            pid=record.pid,
            memory=by_our_pools(record.memory),
            ready=record.ready_file.exists(),
            replaced=replacing and record.name == plan.name,
        )
        for record in all_records()
        if record.pid != os.getpid() and record.process()
    ]
    deployment_pids = {neighbour.pid for neighbour in neighbours}  # those have a claim too
    return neighbours + [
        Neighbour(
            name=f"{claim.name} in process {claim.pid}",
            pid=claim.pid,
            memory=by_our_pools(claim.memory),
            ready=True,
            replaced=False,
        )
        for claim in live_claims()
        if claim.pid not in deployment_pids
    ]


def _physical_name(pool: str) -> str:
    """A pool's name for the whole machine. Each process numbers the GPUs that it sees from 0."""
    if not pool.startswith("gpu:"):
        return pool
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    number = int(pool.removeprefix("gpu:"))
    card = visible[number].strip() if number < len(visible) else ""
    return f"gpu:{card}" if card else pool


def memory_by_pool(plan: Plan, rank: int) -> dict[str, int]:
    """What the plan holds on one host, by the pools' physical names."""
    pools = [] if plan.kernels.backend == CPU else local_gpu_memory(plan, rank)
    gpus = {_physical_name(f"gpu:{n}"): pool.total for n, pool in enumerate(pools)}
    return gpus | {HOST: plan.memory[host_pool(rank)].total}
