"""Cuts one traced function for several devices, into a stage for each stretch that stays on one.

XLA compiles a program for one kind of device, so the trace is cut by where its weights are: an
operation runs where the largest array that it reads is held, and any other follows the operation
before it. A function whose arrays are all in one place is a single stage.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import groupby
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import Sharding

from llmdeploy.runner.stages import Instruction, Move, Schedule, Stage

Spec = jax.ShapeDtypeStruct


def cut_into_stages(
    function: Callable[..., Any], arguments: Sequence[Any], start: Sharding
) -> Schedule:
    """Traces function(weights, state, *inputs) -> (result, state), which begins at `start`.

    Weights and state carry their sharding. Inputs may, or else they come from the host.
    """
    return _Cutter(function, arguments, start).schedule()


def _place(spec: Spec) -> Sharding | None:
    return spec.sharding and spec.sharding.with_memory_kind("device")


def _reads(equation: Any) -> list[Any]:
    return [atom for atom in equation.invars if isinstance(atom, core.Var)]


class _Cutter:
    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], start: Sharding
    ) -> None:
        specs, tree = jax.tree.flatten(tuple(arguments))
        weights, state = (len(jax.tree.leaves(part)) for part in arguments[:2])

        def flat(*leaves: Any) -> list[Any]:
            return jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves)))

        self._trace = jax.make_jaxpr(flat)(*specs)
        self._start = start
        variables = self._trace.jaxpr.invars
        self._specs = dict(zip(variables, specs, strict=True))
        self._state = set(variables[weights : weights + state])
        self._constants = dict(zip(self._trace.jaxpr.constvars, self._trace.consts, strict=True))
        self._homes = {v: _place(spec) for v, spec in self._specs.items()}
        self._registers = {(v, home): i for i, (v, home) in enumerate(self._homes.items())}
        self._instructions: list[Instruction] = []
        self._stages: list[Stage] = []
        self._stage_numbers: dict[Hashable, int] = {}  # stages that look alike are one

    def schedule(self) -> Schedule:
        self._cut()
        return Schedule(
            stages=self._stages,
            instructions=self._instructions,
            arguments=len(self._specs),
            registers=len(self._registers),
            results=[self._registers[v, self._homes[v]] for v in self._trace.jaxpr.outvars],
            state_arrays=len(self._state),
        )

    def _cut(self) -> None:
        placed = self._in_running_order()
        last_read = {v: i for i, (_, equation) in enumerate(placed) for v in _reads(equation)}
        last_read |= dict.fromkeys(self._trace.jaxpr.outvars, len(placed))
        for place, run in groupby(range(len(placed)), lambda i: placed[i][0]):
            own = list(run)
            self._add_stage(
                place, [placed[i][1] for i in own], lambda v, end=own[-1]: last_read.get(v, 0) > end
            )

    def _in_running_order(self) -> list[tuple[Sharding, Any]]:
        """What follows from the host's inputs alone runs only where it is first needed."""
        placed, place = [], self._start
        free = {*self._constants, *(v for v, home in self._homes.items() if not home)}
        put_off: dict[Any, Any] = {}

        def need(variables: Sequence[Any]) -> None:
            for variable in variables:
                if equation := put_off.get(variable):
                    for made in equation.outvars:
                        put_off.pop(made, None)
                    need(_reads(equation))
                    placed.append((place, equation))

        for equation in self._trace.jaxpr.eqns:
            if free.issuperset(read := _reads(equation)):
                free.update(equation.outvars)
                put_off |= dict.fromkeys(equation.outvars, equation)
                continue
            if held := [v for v in read if self._homes.get(v)]:
                largest = max(held, key=lambda v: (v in self._state, self._specs[v].size))
                place = self._homes[largest] or place
            need(read)
            placed.append((place, equation))
        need(self._trace.jaxpr.outvars)
        return placed

    def _add_stage(
        self, place: Sharding, equations: list[Any], outlives: Callable[..., bool]
    ) -> None:
        made = [v for equation in equations for v in equation.outvars]
        read = dict.fromkeys(v for equation in equations for v in _reads(equation))
        outer = [v for v in read if v in self._homes or v in self._constants]
        constants = [v for v in outer if v in self._constants]
        inputs, outputs = (
            [v for v in outer if v not in self._constants],
            list(filter(outlives, made)),
        )
        if not outputs:
            return
        donated = tuple(i for i, v in enumerate(inputs) if v in self._state and not outlives(v))
        specs = [self._spec_at(v, place) for v in inputs]
        values = [self._constants[v] for v in constants]
        key = (place, donated, tuple(specs), _outline(equations, inputs, outputs, self._constants))
        if key not in self._stage_numbers:
            piece = self._trace.jaxpr.replace(
                constvars=[], invars=[*constants, *inputs], outvars=outputs, eqns=equations
            )

            def stage(*arrays: Any) -> Any:
                return jax.core.eval_jaxpr(piece, [], *values, *arrays)

            self._stage_numbers[key] = len(self._stages)
            self._stages.append(
                Stage(stage, place=place, inputs=specs, donated=donated, outputs=len(outputs))
            )
        sources = tuple(self._register_at(v, place) for v in inputs)
        self._homes |= dict.fromkeys(outputs, place)
        targets = tuple(self._new(v, place) for v in outputs)
        self._instructions.append(Instruction(self._stage_numbers[key], sources, targets))

    def _spec_at(self, variable: Any, place: Sharding) -> Spec:
        if variable in self._specs and self._homes[variable] == place:
            return self._specs[variable]
        if isinstance(place, jax.NamedSharding):  # what is not weights or state is whole on each
            place = place.update(spec=jax.P())
        return Spec(variable.aval.shape, variable.aval.dtype, sharding=place)

    def _register_at(self, variable: Any, place: Sharding) -> int:
        if (home := self._homes[variable]) is None:
            return self._registers[variable, None]
        if (variable, place) not in self._registers:
            spec = self._spec_at(variable, place)
            source, target = self._registers[variable, home], self._new(variable, place)
            self._instructions.append(Instruction(Move(home, spec), (source,), (target,)))
        return self._registers[variable, place]

    def _new(self, variable: Any, place: Sharding) -> int:
        return self._registers.setdefault((variable, place), len(self._registers))


def _outline(
    equations: list[Any], inputs: list[Any], outputs: list[Any], constants: Mapping[Any, Any]
) -> Hashable:
    """Equal for stages that compute the same, such as those of layers that look alike."""
    numbers = {v: i for i, v in enumerate([*inputs, *(v for e in equations for v in e.outvars)])}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Var) and atom in numbers:
            return numbers[atom]
        return atom.aval, np.asarray(
            atom.val if isinstance(atom, core.Literal) else constants[atom]
        ).tobytes()

    steps = ((e.primitive, *e.params.items(), *map(name, e.invars)) for e in equations)
    return *steps, *map(name, outputs)
