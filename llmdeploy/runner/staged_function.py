"""Compiles and runs a function that is cut into stages on several devices.

This is how a step runs in pipeline parallel, or with some of its weights offloaded to the CPU.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
from jax.sharding import Sharding

from llmdeploy.runner.transfer import is_local, transfer


@dataclass(frozen=True)
class Stage:
    """One XLA program, which runs on the devices of one site."""

    function: Any  # takes and returns flat arrays
    sharding: Sharding
    inputs: list[jax.ShapeDtypeStruct]
    donated: tuple[int, ...]  # the indices of the inputs that it updates in place
    num_outputs: int


@dataclass(frozen=True)
class Transfer:
    """A copy of one array from the site that made it to a site that reads it."""

    source: Sharding
    target: jax.ShapeDtypeStruct


@dataclass(frozen=True)
class Instruction:
    """Runs a stage or a transfer on some registers, and stores its results in others."""

    action: int | Transfer  # an int is the index of a stage
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Schedule:
    """A program for a small register machine, in which each array has a numbered register."""

    stages: list[Stage]
    instructions: list[Instruction]
    num_arguments: int  # how many of the first registers hold the weights, the state and the inputs
    num_registers: int  # how many there are
    result_registers: list[int]  # those of the function's result, then those of the new state
    num_state_arrays: int  # how many of the results are the new state

    def dead_registers(self) -> list[list[int]]:
        """Returns, for each instruction, the temporaries that can be freed after it."""
        last_reader = {}
        for index, instruction in enumerate(self.instructions):
            last_reader.update(dict.fromkeys(instruction.inputs, index))
        temporaries = last_reader.keys() - {*range(self.num_arguments), *self.result_registers}
        dead: list[list[int]] = [[] for _ in self.instructions]
        for register in temporaries:
            dead[last_reader[register]].append(register)
        return dead


class StagedFunction:
    """Compiles and runs this host's part of a schedule."""

    def __init__(self, schedule: Schedule, options: Mapping[Sharding, Mapping[str, Any]]) -> None:
        """`options` holds XLA's compiler options for the sharding of each site."""
        self.schedule = schedule
        # Both hold only this host's stages, by their index in the schedule.
        self.traced: dict[int, tuple[Sharding, Any]] = {}
        self.compiled: dict[int, Future[jax.stages.Compiled]] = {}
        for index, stage in enumerate(schedule.stages):
            if is_local(stage.sharding):
                jitted = jax.jit(
                    stage.function,
                    donate_argnums=stage.donated,
                    compiler_options=dict(options[stage.sharding]),
                )
                self.traced[index] = stage.sharding, jitted.trace(*stage.inputs)

    @property
    def transferred_arrays(self) -> list[jax.ShapeDtypeStruct]:
        """The arrays that are transferred from one site to another."""
        actions = (instruction.action for instruction in self.schedule.instructions)
        return [action.target for action in actions if isinstance(action, Transfer)]

    def compile(self, pool: Executor) -> None:
        """Starts compiling the stages in `pool`. The first call waits for them."""
        self.compiled = {
            index: pool.submit(traced.lower().compile) for index, (_, traced) in self.traced.items()
        }

    def scratch_bytes(self) -> Counter[Sharding]:
        """Returns each site's peak bytes of temporaries and new outputs, as XLA counts them."""
        peak_bytes: Counter[Sharding] = Counter()
        for index, (sharding, _) in self.traced.items():
            sizes: Any = self.compiled[index].result().memory_analysis()
            new_output_bytes = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
            stage_bytes = sizes.temp_size_in_bytes + new_output_bytes
            peak_bytes[sharding] = max(peak_bytes[sharding], stage_bytes)
        return peak_bytes

    def _function_for(self, action: int | Transfer) -> Callable[..., Any]:
        if isinstance(action, Transfer):
            return partial(transfer, action.source, action.target)
        if action in self.traced:
            return self.compiled[action].result()
        outputs_on_another_host = [None] * self.schedule.stages[action].num_outputs
        return lambda *_: outputs_on_another_host

    @cached_property
    def _program(self) -> list[tuple[Any, tuple[int, ...], tuple[int, ...], list[int]]]:
        """Each instruction's function, input registers, output registers and dead registers."""
        schedule = self.schedule
        pairs = zip(schedule.instructions, schedule.dead_registers(), strict=True)
        return [
            (self._function_for(instruction.action), instruction.inputs, instruction.outputs, dead)
            for instruction, dead in pairs
        ]

    def __call__(self, weights: list[Any], state: list[Any], *inputs: Any) -> list[Any]:
        """Runs the schedule on flat lists of arrays, and updates `state` in place.

        A result that another host holds is None.
        """
        registers = [*weights, *state, *inputs]
        registers += [None] * (self.schedule.num_registers - len(registers))
        for function, input_registers, output_registers, dead_registers in self._program:
            # No variable holds the inputs or the outputs, so that a dead array is freed at once.
            for register, array in zip(
                output_registers, function(*[registers[i] for i in input_registers]), strict=True
            ):
                registers[register] = array
            for register in dead_registers:
                registers[register] = None
        results = [registers[register] for register in self.schedule.result_registers]
        state_start = len(results) - self.schedule.num_state_arrays
        state[:] = results[state_start:]
        return results[:state_start]
