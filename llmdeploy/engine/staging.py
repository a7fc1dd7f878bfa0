"""Runs one traced function on several devices, as a stage for each stretch that stays on one.

XLA compiles a program for one kind of device, so the trace is cut by where its weights are: an
operation runs where the largest array that it reads is held, and any other follows the operation
before it. A function whose arrays are all in one place is a single stage.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import Sharding

from llmdeploy.engine.transfer import is_local, move

Spec = jax.ShapeDtypeStruct


@dataclass(frozen=True)
class _Instruction:
    work: Hashable  # the key of a stage, or the two ends of a move
    inputs: tuple[int, ...]  # registers
    outputs: tuple[int, ...]


def _place(spec: Spec) -> Sharding | None:
    return spec.sharding and spec.sharding.with_memory_kind("device")


def _reads(equation: Any) -> list[Any]:
    return [atom for atom in equation.invars if isinstance(atom, core.Var)]


class Staged:
    """function(weights, state, *inputs) -> (result, state), whose state is updated in place.

    Weights and state carry their sharding. Inputs may, or else they come from the host. `places`
    gives each place's compiler options, and the first is where the function starts.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        places: Mapping[Sharding, Mapping[str, Any]],
    ) -> None:
        specs, tree = jax.tree.flatten(tuple(arguments))
        weights, state = (len(jax.tree.leaves(part)) for part in arguments[:2])

        def flat(*leaves: Any) -> list[Any]:
            return jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves)))

        self._trace, self._options = jax.make_jaxpr(flat)(*specs), places
        variables = self._trace.jaxpr.invars
        self._specs = dict(zip(variables, specs, strict=True))
        self._state = set(variables[weights : weights + state])
        self._constants = dict(zip(self._trace.jaxpr.constvars, self._trace.consts, strict=True))
        self._homes = {v: _place(spec) for v, spec in self._specs.items()}
        self._registers = {(v, home): i for i, (v, home) in enumerate(self._homes.items())}
        self._instructions: list[_Instruction] = []
        self._callables: dict[Hashable, Any] = {}
        self.traced: dict[Hashable, tuple[Sharding, Any]] = {}  # stages that look alike are one
        self.compiled: dict[Hashable, Future[jax.stages.Compiled]] = {}
        self.moved: list[Spec] = []  # what goes from one place to another
        self._cut()
        self._results = [self._registers[v, self._homes[v]] for v in self._trace.jaxpr.outvars]
        self._state_leaves, self._spent = state, self._last_uses()
        del self._trace, self._specs, self._homes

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
        placed, place = [], next(iter(self._options))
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
        if is_local(place) and key not in self.traced:
            piece = self._trace.jaxpr.replace(
                constvars=[], invars=[*constants, *inputs], outvars=outputs, eqns=equations
            )

            def stage(*arrays: Any) -> Any:
                return jax.core.eval_jaxpr(piece, [], *values, *arrays)

            jitted = jax.jit(
                stage, donate_argnums=donated, compiler_options=dict(self._options[place])
            )
            self.traced[key] = place, jitted.trace(*specs)
        elif not is_local(place):
            self._callables[key] = lambda *_: [None] * len(outputs)
        sources = tuple(self._register_at(v, place) for v in inputs)
        self._homes |= dict.fromkeys(outputs, place)
        self._instructions.append(
            _Instruction(key, sources, tuple(self._new(v, place) for v in outputs))
        )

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
            self.moved.append(spec)
            self._callables[home, spec] = partial(move, home, spec)
            source, target = self._registers[variable, home], self._new(variable, place)
            self._instructions.append(_Instruction((home, spec), (source,), (target,)))
        return self._registers[variable, place]

    def _new(self, variable: Any, place: Sharding) -> int:
        return self._registers.setdefault((variable, place), len(self._registers))

    def _last_uses(self) -> list[list[int]]:
        """For each instruction, the temporaries that can be freed after it."""
        last = {
            r: i for i, instruction in enumerate(self._instructions) for r in instruction.inputs
        }
        spent: list[list[int]] = [[] for _ in self._instructions]
        for register in last.keys() - {*range(len(self._specs)), *self._results}:
            spent[last[register]].append(register)
        return spent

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

    @cached_property
    def _code(self) -> list[tuple[Any, tuple[int, ...], tuple[int, ...], list[int]]]:
        works = self._callables | {key: job.result() for key, job in self.compiled.items()}
        pairs = zip(self._instructions, self._spent, strict=True)
        return [(works[each.work], each.inputs, each.outputs, spent) for each, spent in pairs]

    def __call__(self, weights: list[Any], state: list[Any], *inputs: Any) -> list[Any]:
        """Takes and returns leaves. `state` is updated; a result held by another host is None."""
        held = [*weights, *state, *inputs]
        held += [None] * (len(self._registers) - len(held))
        for work, sources, targets, spent in self._code:
            for register, value in zip(targets, work(*[held[r] for r in sources]), strict=True):
                held[register] = value
            for register in spent:
                held[register] = None
        results = [held[register] for register in self._results]
        count = len(results) - self._state_leaves
        state[:] = results[count:]
        return results[:count]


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
