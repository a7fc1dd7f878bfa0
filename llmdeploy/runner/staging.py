"""Cuts one traced function into stages, each of which stays on the devices of one site.

XLA compiles a program for one kind of device, so the trace is cut by where its arrays are. An
equation runs where its state is, or else where its largest weight is. One that reads neither runs
where the equation before it did. A function whose arrays are all at one site is a single stage.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import groupby
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import Sharding

from llmdeploy.runner.staged_function import Instruction, Schedule, Stage, Transfer

Spec = jax.ShapeDtypeStruct
# The parts of a jaxpr.
Equation = Any
Variable = Any


def cut_into_stages(
    function: Callable[..., Any], arguments: Sequence[Any], start: Sharding
) -> Schedule:
    """Traces function(weights, state, *inputs) -> (result, state), which begins at `start`.

    The specs of the weights and the state have a sharding. An input without one comes from the
    host.
    """
    return _ScheduleBuilder(function, arguments, start).build()


def _compute_sharding(spec: Spec) -> Sharding | None:
    """Returns where an argument is used. A pinned one is in host memory, but its GPU reads it."""
    if spec.sharding is None:
        return None
    return spec.sharding.with_memory_kind("device")


def _variables_read(equation: Equation) -> list[Variable]:
    return [atom for atom in equation.invars if isinstance(atom, core.Var)]


def _variables_written(equations: Sequence[Equation]) -> list[Variable]:
    return [variable for equation in equations for variable in equation.outvars]


class _ScheduleBuilder:
    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], start: Sharding
    ) -> None:
        specs, treedef = jax.tree.flatten(tuple(arguments))

        def flat(*leaves: Any) -> list[Any]:
            return jax.tree.leaves(function(*jax.tree.unflatten(treedef, leaves)))

        traced = jax.make_jaxpr(flat)(*specs)
        self._jaxpr = traced.jaxpr
        self._start = start
        self._constants = dict(zip(self._jaxpr.constvars, traced.consts, strict=True))
        self._argument_specs = dict(zip(self._jaxpr.invars, specs, strict=True))
        state_start = len(jax.tree.leaves(arguments[0]))
        state_end = state_start + len(jax.tree.leaves(arguments[1]))
        self._state = set(self._jaxpr.invars[state_start:state_end])

        # Where each argument is, and each output of a stage so far. None stands for the host.
        self._origins = {
            variable: _compute_sharding(spec) for variable, spec in self._argument_specs.items()
        }
        # A variable has a register for each sharding that it is made at or transferred to.
        self._registers = {pair: index for index, pair in enumerate(self._origins.items())}
        self._instructions: list[Instruction] = []
        self._stages: list[Stage] = []
        self._stage_indices: dict[Hashable, int] = {}  # so that equal stages are compiled once

    def build(self) -> Schedule:
        ordered = self._assign_equations()
        results: list[Variable] = self._jaxpr.outvars
        last_read: dict[Variable, int] = {}
        for position, (_, equation) in enumerate(ordered):
            last_read.update(dict.fromkeys(_variables_read(equation), position))
        last_read.update(dict.fromkeys(results, len(ordered)))

        stage_end = 0
        for sharding, group in groupby(ordered, key=lambda pair: pair[0]):
            equations = [equation for _, equation in group]
            stage_end += len(equations)
            used = [var for eqn in equations for var in (*_variables_read(eqn), *eqn.outvars)]
            read_later = {variable for variable in used if last_read.get(variable, 0) >= stage_end}
            self._add_stage(sharding, equations, read_later)
        return Schedule(
            stages=self._stages,
            instructions=self._instructions,
            num_arguments=len(self._argument_specs),
            num_registers=len(self._registers),
            result_registers=[
                self._registers[variable, self._origins[variable]] for variable in results
            ],
            num_state_arrays=len(self._state),
        )

    def _assign_equations(self) -> list[tuple[Sharding, Equation]]:
        """Returns the equations in the order in which they run, each with where it runs.

        An equation that depends only on constants and the host's inputs could run anywhere. It is
        deferred until its result is first needed, and runs there.
        """
        ordered = []
        sharding = self._start
        host_inputs = [variable for variable, origin in self._origins.items() if origin is None]
        from_host = {*self._constants, *host_inputs}
        deferred: dict[Variable, Equation] = {}
        # An updated state stays at its argument's site, for any later layer that shares it.
        earlier_state: dict[Variable, Variable] = {}

        def run_deferred(variables: Sequence[Variable]) -> None:
            for variable in variables:
                if producer := deferred.get(variable):
                    for output in producer.outvars:
                        deferred.pop(output, None)
                    run_deferred(_variables_read(producer))
                    ordered.append((sharding, producer))

        for equation in self._jaxpr.eqns:
            inputs = _variables_read(equation)
            if from_host.issuperset(inputs):
                from_host.update(equation.outvars)
                deferred.update(dict.fromkeys(equation.outvars, equation))
                continue
            arguments: list[Variable] = [
                earlier_state.get(variable, variable) for variable in inputs
            ]
            state_by_type = {var.aval: var for var in arguments if var in self._state}
            for output in equation.outvars:
                if output.aval in state_by_type:
                    earlier_state[output] = state_by_type[output.aval]
            if resident := [variable for variable in arguments if self._origins.get(variable)]:
                costliest = max(resident, key=self._transfer_cost)
                sharding = self._origins[costliest] or sharding
            run_deferred(inputs)
            ordered.append((sharding, equation))
        run_deferred(self._jaxpr.outvars)
        return ordered

    def _transfer_cost(self, argument: Variable) -> tuple[bool, int]:
        """State ranks above any weight, because it is updated in place."""
        return argument in self._state, self._argument_specs[argument].size

    def _add_stage(
        self, sharding: Sharding, equations: list[Equation], read_later: set[Variable]
    ) -> None:
        """Appends an instruction that runs `equations`, after the transfers that it needs."""
        outputs = [variable for variable in _variables_written(equations) if variable in read_later]
        if not outputs:
            return
        read = dict.fromkeys(var for equation in equations for var in _variables_read(equation))
        constants = [variable for variable in read if variable in self._constants]
        inputs = [variable for variable in read if variable in self._origins]
        donated = tuple(
            index
            for index, variable in enumerate(inputs)
            if variable in self._state and variable not in read_later
        )
        specs = [self._spec_at(variable, sharding) for variable in inputs]

        key = (sharding, donated, tuple(specs), self._fingerprint(equations, inputs, outputs))
        if key not in self._stage_indices:
            self._stage_indices[key] = len(self._stages)
            function = self._as_function(
                equations, constants=constants, inputs=inputs, outputs=outputs
            )
            self._stages.append(
                Stage(function, sharding, inputs=specs, donated=donated, num_outputs=len(outputs))
            )
        input_registers = tuple(self._fetch(variable, sharding) for variable in inputs)
        self._origins.update(dict.fromkeys(outputs, sharding))
        output_registers = tuple(self._allocate(variable, sharding) for variable in outputs)
        self._instructions.append(
            Instruction(self._stage_indices[key], input_registers, output_registers)
        )

    def _as_function(
        self,
        equations: list[Equation],
        *,
        constants: list[Variable],
        inputs: list[Variable],
        outputs: list[Variable],
    ) -> Callable[..., Any]:
        jaxpr = self._jaxpr.replace(
            constvars=[], invars=[*constants, *inputs], outvars=outputs, eqns=equations
        )
        evaluate = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))
        constant_values = [self._constants[variable] for variable in constants]

        def stage(*arrays: Any) -> Any:
            return evaluate(*constant_values, *arrays)

        return stage

    def _fingerprint(
        self, equations: list[Equation], inputs: list[Variable], outputs: list[Variable]
    ) -> Hashable:
        """Returns a value that is equal for stages which compute the same, as like layers do."""
        variables = [*inputs, *_variables_written(equations)]
        numbers = {variable: number for number, variable in enumerate(variables)}

        def identify(atom: Any) -> Hashable:
            if isinstance(atom, core.Var) and atom in numbers:
                return numbers[atom]
            value = atom.val if isinstance(atom, core.Literal) else self._constants[atom]
            return atom.aval, np.asarray(value).tobytes()

        operations = (
            (equation.primitive, *equation.params.items(), *map(identify, equation.invars))
            for equation in equations
        )
        return *operations, *map(identify, outputs)

    def _spec_at(self, variable: Variable, sharding: Sharding) -> Spec:
        if variable in self._argument_specs and self._origins[variable] == sharding:
            return self._argument_specs[variable]
        if isinstance(sharding, jax.NamedSharding):  # only weights and state are sharded
            sharding = sharding.update(spec=jax.P())
        return Spec(variable.aval.shape, variable.aval.dtype, sharding=sharding)

    def _fetch(self, variable: Variable, sharding: Sharding) -> int:
        """Returns the variable's register at `sharding`, and adds a transfer if it has none."""
        origin = self._origins[variable]
        if origin is None:  # a stage takes the host's arrays as they are
            return self._registers[variable, None]
        if (variable, sharding) not in self._registers:
            transfer = Transfer(source=origin, target=self._spec_at(variable, sharding))
            source = self._registers[variable, origin]
            target = self._allocate(variable, sharding)
            self._instructions.append(Instruction(transfer, inputs=(source,), outputs=(target,)))
        return self._registers[variable, sharding]

    def _allocate(self, variable: Variable, sharding: Sharding) -> int:
        return self._registers.setdefault((variable, sharding), len(self._registers))
