"""A function as stages on several devices, with the moves between them, and running that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
from jax.sharding import Sharding

from llmdeploy.runner.transfer import is_local, move


@dataclass(frozen=True)
class Stage:
    """One program for XLA."""

    function: Any  # of flat arrays
    place: Sharding
    inputs: list[jax.ShapeDtypeStruct]
    donated: tuple[int, ...]  # the inputs that it updates in place
    outputs: int


@dataclass(frozen=True)
class Move:
    source: Sharding
    target: jax.ShapeDtypeStruct


@dataclass(frozen=True)
class Instruction:
    work: int | Move  # a number names a stage
    inputs: tuple[int, ...]  # registers
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Schedule:
    """Each array has a register. The first ones hold the arguments: weights, state, inputs."""

    stages: list[Stage]
    instructions: list[Instruction]
    arguments: int
    registers: int
    results: list[int]  # registers; the last `state_arrays` of them are the new state
    state_arrays: int

    def last_uses(self) -> list[list[int]]:
        """For each instruction, the temporaries that can be freed after it."""
        last = {r: i for i, instruction in enumerate(self.instructions) for r in instruction.inputs}
        spent: list[list[int]] = [[] for _ in self.instructions]
        for register in last.keys() - {*range(self.arguments), *self.results}:
            spent[last[register]].append(register)
        return spent


class Staged:
    """Compiles and runs this host's part of a schedule, given each place's compiler options."""

    def __init__(self, schedule: Schedule, options: Mapping[Sharding, Mapping[str, Any]]) -> None:
        self.schedule = schedule
        self.traced: dict[int, tuple[Sharding, Any]] = {}
        self.compiled: dict[int, Future[jax.stages.Compiled]] = {}
        for number, stage in enumerate(schedule.stages):
            if is_local(stage.place):
                jitted = jax.jit(
                    stage.function,
                    donate_argnums=stage.donated,
                    compiler_options=dict(options[stage.place]),
                )
                self.traced[number] = stage.place, jitted.trace(*stage.inputs)

    @property
    def moved(self) -> list[jax.ShapeDtypeStruct]:
        """What goes from one place to another."""
        works = (instruction.work for instruction in self.schedule.instructions)
        return [work.target for work in works if isinstance(work, Move)]

    def compile(self, pool: Executor) -> None:
        """Starts compiling. The first call waits for it."""
        self.compiled = {key: pool.submit(t.lower().compile) for key, (_, t) in self.traced.items()}

    def scratch(self) -> Counter[Sharding]:
        """XLA's own count of a stage's temporaries and new outputs, at most, in each place."""
        most: Counter[Sharding] = Counter()
        for key, (place, _) in self.traced.items():
            sizes: Any = self.compiled[key].result().memory_analysis()
            fresh = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
            most[place] = max(most[place], sizes.temp_size_in_bytes + fresh)
        return most

    def _callable(self, work: int | Move) -> Callable[..., Any]:
        if isinstance(work, Move):
            return partial(move, work.source, work.target)
        if work in self.traced:
            return self.compiled[work].result()
        held_by_another_host = [None] * self.schedule.stages[work].outputs
        return lambda *_: held_by_another_host

    @cached_property
    def _code(self) -> list[tuple[Any, tuple[int, ...], tuple[int, ...], list[int]]]:
        pairs = zip(self.schedule.instructions, self.schedule.last_uses(), strict=True)
        return [(self._callable(i.work), i.inputs, i.outputs, spent) for i, spent in pairs]

    def __call__(self, weights: list[Any], state: list[Any], *inputs: Any) -> list[Any]:
        """Takes and returns leaves. `state` is updated; a result held by another host is None."""
        held = [*weights, *state, *inputs]
        held += [None] * (self.schedule.registers - len(held))
        for work, sources, targets, spent in self._code:
            for register, value in zip(targets, work(*[held[r] for r in sources]), strict=True):
                held[register] = value
            for register in spent:
                held[register] = None
        results = [held[register] for register in self.schedule.results]
        count = len(results) - self.schedule.state_arrays
        state[:] = results[count:]
        return results[:count]
