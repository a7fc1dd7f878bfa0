"""Plans around the memory that this machine's GPUs have already given to other processes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llmdeploy.errors import MachineError
from llmdeploy.planner.memory import Limits, pool_capacities, usable_bytes
from llmdeploy.planner.planner import make_plan
from llmdeploy.plans.plan import Plan
from llmdeploy.plans.sites import HOST
from llmdeploy.spec import machine
from llmdeploy.spec.loading import LoadedRecipe
from llmdeploy.units import format_bytes

# A desktop's use of its card wavers. A new plan leaves it one or two such margins to grow by, and
# so mostly stays the same from one start to the next.
_MARGIN = 128 << 20
_SAME_CARD_FRACTION = 0.95  # a card with less of the profile's memory is another model


@dataclass(frozen=True)
class Neighbour:
    """A live deployment on this machine."""

    name: str
    pid: int
    memory: Mapping[str, int]  # what it has planned, by the names of the new plan's pools
    ready: bool
    replaced: bool  # it will give its memory back


def plan_here(loaded: LoadedRecipe) -> Plan:
    """A plan for this process to run now."""
    return beside_others(make_plan(loaded), loaded)


def beside_others(
    alone: Plan, loaded: LoadedRecipe | None, neighbours: Sequence[Neighbour] = ()
) -> Plan:
    """`alone` is the plan for an empty machine.

    With its recipe as `loaded`, it is planned again. Without, only whether it fits can change.
    """
    cards = _cards_of(alone)
    if alone.profile.cluster or not _is_this_machine(alone, cards):
        return alone
    staying = [neighbour for neighbour in neighbours if not neighbour.replaced]
    taken = {
        pool: sum(neighbour.memory.get(pool, 0) for neighbour in staying) for pool in alone.memory
    }
    notices = []
    if any(taken.values()):
        names = ", ".join(neighbour.name for neighbour in staying)
        notices.append(f"Other deployments ({names}) hold {_amounts(taken)}.")
    by_other_programs = {}
    for number, (card, gpu) in enumerate(zip(cards, alone.profile.cards, strict=False)):
        if card.memory is None or card.memory < _SAME_CARD_FRACTION * gpu.memory.value:
            continue
        pool = f"gpu:{number}"
        held = _held_by_other_programs(card, pool, neighbours)
        # The driver's part may be smaller than the planner allows, and the card larger.
        lacking = held - (card.allocatable - usable_bytes(alone.profile, gpu))
        if lacking > 0:
            by_other_programs[pool] = held
            taken[pool] += (lacking // _MARGIN + 2) * _MARGIN if loaded else lacking
    if any(by_other_programs.values()):
        notices.append(f"Other programs hold {_amounts(by_other_programs)}.")
    # A built-in profile's host may have more memory than this one, which a host cache must not use.
    installed = machine.memory_bytes()
    host_is_smaller = installed < alone.memory[HOST].capacity and alone.capacity.host_cache_tokens
    if not any(taken.values()) and not host_is_smaller:
        return alone
    plan = make_plan(loaded, taken, installed) if loaded else _with_less_memory(alone, taken)
    return plan.model_copy(update={"notices": tuple(dict.fromkeys([*plan.notices, *notices]))})


def _cards_of(plan: Plan) -> list[machine.DetectedGpu]:
    try:
        return machine.cards() if plan.kernels.on_gpu else []
    except MachineError:  # a broken driver must not stop planning for another machine
        return []


def _is_this_machine(plan: Plan, cards: Sequence[machine.DetectedGpu]) -> bool:
    if plan.kernels.on_gpu:
        return any(card.architecture == plan.kernels.target for card in cards)
    return plan.profile.host.name == machine.processor_name()


def _held_by_other_programs(
    card: machine.DetectedGpu, pool: str, neighbours: Sequence[Neighbour]
) -> int:
    """What is in use, less the plans of deployments that stay and all that others give back."""
    by_pid = machine.memory_by_process(card) if neighbours and card.used else {}
    held = card.used
    for neighbour in neighbours:
        planned = neighbour.memory.get(pool, 0)
        # In a container, the driver lists no process or gives it another pid.
        actual = by_pid.get(neighbour.pid, planned if neighbour.ready else 0)
        held -= actual if neighbour.replaced else min(actual, planned)
    return max(0, held)


def _with_less_memory(plan: Plan, taken: Mapping[str, int]) -> Plan:
    """A saved plan may have made room for the same neighbours already, so nothing is subtracted."""
    totals = {name: pool.total for name, pool in plan.memory.items()}
    available = pool_capacities(plan, Limits(taken=taken), totals)
    memory = {
        name: pool.model_copy(update={"capacity": min(pool.capacity, available[name])})
        for name, pool in plan.memory.items()
    }
    fits = all(pool.total <= pool.capacity for pool in memory.values())
    return plan.model_copy(update={"memory": memory, "fits": fits})


def _amounts(held: Mapping[str, int]) -> str:
    return ", ".join(f"{format_bytes(nbytes)} of {pool}" for pool, nbytes in held.items() if nbytes)
