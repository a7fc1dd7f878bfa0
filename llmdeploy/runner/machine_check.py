"""Whether this machine is the one that a Plan was made for. Imports no JAX."""

from __future__ import annotations

import math
from collections.abc import Mapping

from llmdeploy.errors import MachineError
from llmdeploy.planner.memory import gpu_pool_bytes, pinned_pool_bytes
from llmdeploy.plans.plan import CPU, Memory, Plan, format_bytes, host_pool
from llmdeploy.spec import machine


def check_machine(plan: Plan, rank: int = 0) -> None:
    if not plan.fits:
        raise MachineError(plan.shortfall())
    if plan.kernels.on_gpu:
        _check_cards(plan, rank)
    if (needed := plan.memory[host_pool(rank)].total) > (present := machine.memory_bytes()):
        raise mismatch(plan, f"it has {format_bytes(present)} of memory for {format_bytes(needed)}")
    kernels, sites = plan.cpu_kernels, {*plan.sites, plan.projector and plan.projector.site}
    if kernels.family == "cpu" and (CPU in sites or not plan.kernels.on_gpu):
        if kernels.target not in machine.instruction_sets():
            raise mismatch(plan, f"its processor lacks {kernels.target}")
        if kernels.threads > (usable := machine.usable_threads()):
            raise mismatch(plan, f"it has {usable} usable cores, not {kernels.threads}")


def local_pools(plan: Plan, rank: int) -> list[Memory]:
    """Of one host's GPUs."""
    profile = plan.profile
    return [
        plan.memory[f"gpu:{n}"] for n in range(len(profile.cards)) if profile.host_of(n) == rank
    ]


def _check_cards(plan: Plan, rank: int) -> None:
    kernels, cards, pools = plan.kernels, machine.cards(), local_pools(plan, rank)
    if len(cards) < len(pools) or any(
        c.architecture != kernels.target for c in cards[: len(pools)]
    ):
        wanted = (
            f"{len(pools)} x " * (len(pools) > 1)
            + f"{plan.profile.gpus[0].name} ({kernels.target})"
        )
        found = ", ".join(f"{card.name} ({card.architecture})" for card in cards) or "no GPU"
        raise mismatch(plan, f"it has {found}, not {wanted}. `--set profile=auto` plans for it")
    for card, pool in zip(cards, pools, strict=False):
        if pool.total > card.allocatable:
            sizes = f"{format_bytes(card.allocatable)} for {format_bytes(pool.total)}"
            raise mismatch(plan, f"its {card.name} has {sizes}")
    if not machine.has_plugin(kernels.backend):
        raise not_installed(plan)


def allocator_settings(plan: Plan, rank: int, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that size XLA's pools for the plan, except those that the user has set.

    Left alone, JAX takes three quarters of each card and pins at most 64 GiB.
    """
    pairs = zip(local_pools(plan, rank), machine.cards(), strict=False)
    used = [(pool, card) for pool, card in pairs if pool.total]
    for pool, card in used:
        if pool.total > card.free:
            raise MachineError(
                f"the {card.name} has {format_bytes(card.free)} free for "
                f"{format_bytes(pool.total)}: other programs hold {format_bytes(card.used)}"
            )
    pinned = math.ceil(pinned_pool_bytes(plan) / 2**30)
    settings = {"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": str(pinned)}
    # JAX refuses to start if the fraction is set under its older name as well.
    if used and not environment.get("XLA_PYTHON_CLIENT_MEM_FRACTION"):
        fraction = max(gpu_pool_bytes(pool) / card.allocatable for pool, card in used)
        settings["XLA_CLIENT_MEM_FRACTION"] = f"{fraction:.6f}"
        # XLA takes the same fraction of every card. If one lacks that, allocate as needed.
        crowded = any(
            int(fraction * card.allocatable) - gpu_pool_bytes(pool)
            > min(card.free, pool.capacity) - pool.total
            for pool, card in used
        )
        if crowded and plan.kernels.backend == "cuda":
            settings["XLA_PYTHON_CLIENT_ALLOCATOR"] = "cuda_async"
            settings["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return {name: value for name, value in settings.items() if not environment.get(name)}


def not_installed(plan: Plan) -> MachineError:
    advice = machine.install_advice(plan.kernels.backend, plan.kernels.target)
    return MachineError(f"{plan.kernels.backend} support is not installed. Install it {advice}")


def mismatch(plan: Plan, reason: str) -> MachineError:
    return MachineError(f"this machine is not the profile '{plan.profile.name}': {reason}")
