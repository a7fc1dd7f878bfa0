"""Whether this machine is the one that a Plan was made for. Imports no JAX."""

from __future__ import annotations

from llmdeploy.errors import MachineError
from llmdeploy.planner.plan import CPU, Memory, Plan, format_bytes, host_pool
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
        if pool.total > card.bytes:
            raise mismatch(
                plan,
                f"its {card.name} has {format_bytes(card.bytes)} for {format_bytes(pool.total)}",
            )
    if not machine.has_plugin(kernels.backend):
        raise not_installed(plan)


def not_installed(plan: Plan) -> MachineError:
    advice = machine.install_advice(plan.kernels.backend, plan.kernels.target)
    return MachineError(f"{plan.kernels.backend} support is not installed. Install it {advice}")


def mismatch(plan: Plan, reason: str) -> MachineError:
    return MachineError(f"this machine is not the profile '{plan.profile.name}': {reason}")
