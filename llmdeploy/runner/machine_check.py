"""Checks that this machine is the one that a Plan was made for. Imports no JAX."""

import math
from collections.abc import Mapping

from llmdeploy.errors import MachineError
from llmdeploy.planner.memory import gpu_pool_bytes, pinned_pool_bytes
from llmdeploy.plans.plan import Memory, Plan
from llmdeploy.plans.sites import CPU, host_pool
from llmdeploy.runner.cluster_access import check_cluster_access
from llmdeploy.spec import machine
from llmdeploy.units import format_bytes


def check_machine(plan: Plan, rank: int = 0) -> None:
    """Raises an error if this machine cannot run the plan as host `rank`."""
    check_cluster_access(plan)
    if not plan.fits:
        raise MachineError(plan.shortfall())
    if plan.kernels.on_gpu:
        _check_gpus(plan, rank)
    _check_host_memory(plan, rank)
    if _uses_cpu_kernels(plan):
        _check_processor(plan)


def local_gpu_memory(plan: Plan, rank: int) -> list[Memory]:
    """Returns the planned memory of each GPU of host `rank`."""
    profile = plan.profile
    local_gpus = [
        index for index in range(len(profile.cards)) if profile.rank_of_gpu(index) == rank
    ]
    return [plan.memory[f"gpu:{index}"] for index in local_gpus]


def _check_gpus(plan: Plan, rank: int) -> None:
    architecture = plan.kernels.target
    cards = machine.cards()
    pools = local_gpu_memory(plan, rank)
    suitable_cards = [card for card in cards[: len(pools)] if card.architecture == architecture]
    if len(suitable_cards) < len(pools):
        expected = f"{plan.profile.gpus[0].name} ({architecture})"
        if len(pools) > 1:
            expected = f"{len(pools)} x {expected}"
        found = ", ".join(f"{card.name} ({card.architecture})" for card in cards) or "no GPU"
        reason = f"it has {found}, not {expected}. `--set profile=auto` plans for it"
        raise wrong_machine_error(plan, reason)
    for card, pool in zip(cards, pools, strict=False):
        if pool.total > card.allocatable:
            sizes = f"{format_bytes(card.allocatable)} for {format_bytes(pool.total)}"
            raise wrong_machine_error(plan, f"its {card.name} has {sizes}")
    if not machine.has_plugin(plan.kernels.backend):
        raise missing_plugin_error(plan)


def _check_host_memory(plan: Plan, rank: int) -> None:
    needed = plan.memory[host_pool(rank)].total
    installed = machine.memory_bytes()
    if needed > installed:
        reason = f"it has {format_bytes(installed)} of memory for {format_bytes(needed)}"
        raise wrong_machine_error(plan, reason)


def _uses_cpu_kernels(plan: Plan) -> bool:
    if plan.cpu_kernels.family != "cpu":
        return False
    projector_on_cpu = plan.projector is not None and plan.projector.site == CPU
    return CPU in plan.sites or projector_on_cpu or not plan.kernels.on_gpu


def _check_processor(plan: Plan) -> None:
    kernels = plan.cpu_kernels
    if kernels.target not in machine.instruction_sets():
        raise wrong_machine_error(plan, f"its processor lacks {kernels.target}")
    usable = machine.usable_threads()
    if kernels.threads > usable:
        raise wrong_machine_error(plan, f"it has {usable} usable cores, not {kernels.threads}")


def allocator_settings(plan: Plan, rank: int, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment variables that size XLA's memory pools for the plan.

    Those that the user has set are left out. By default, JAX would take three quarters of each
    card, and pin at most 64 GiB of host memory.
    """
    pools_and_cards = zip(local_gpu_memory(plan, rank), machine.cards(), strict=False)
    used = [(pool, card) for pool, card in pools_and_cards if pool.total]
    for pool, card in used:
        if pool.total > card.free:
            raise MachineError(
                f"the {card.name} has {format_bytes(card.free)} free for "
                f"{format_bytes(pool.total)}: other programs hold {format_bytes(card.used)}"
            )
    pinned_gib = math.ceil(pinned_pool_bytes(plan) / 2**30)
    settings = {"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": str(pinned_gib)}
    # JAX refuses to start if the fraction is set under its older name as well.
    if used and not environment.get("XLA_PYTHON_CLIENT_MEM_FRACTION"):
        fraction = max(gpu_pool_bytes(pool) / card.allocatable for pool, card in used)
        settings["XLA_CLIENT_MEM_FRACTION"] = f"{fraction:.6f}"
        # XLA preallocates the same fraction of every card. If one of them lacks the room for
        # that, memory is allocated on demand instead.
        for pool, card in used:
            excess_bytes = int(fraction * card.allocatable) - gpu_pool_bytes(pool)
            spare_bytes = min(card.free, pool.capacity) - pool.total
            if excess_bytes > spare_bytes and plan.kernels.backend == "cuda":
                settings["XLA_PYTHON_CLIENT_ALLOCATOR"] = "cuda_async"
                settings["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return {name: value for name, value in settings.items() if not environment.get(name)}


def missing_plugin_error(plan: Plan) -> MachineError:
    advice = machine.install_advice(plan.kernels.backend, plan.kernels.target)
    return MachineError(f"{plan.kernels.backend} support is not installed. Install it {advice}")


def wrong_machine_error(plan: Plan, reason: str) -> MachineError:
    return MachineError(f"this machine is not the profile '{plan.profile.name}': {reason}")
