"""A trial runs one small call on the card, and compares it with the reference on the CPU."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from llmdeploy.ops.interface import XlaOps
from llmdeploy.plans.model_plan import Kernels
from llmdeploy.runner.exporting import export_function, lowering_for
from llmdeploy.runner.kernel_check.call_summary import summarize
from llmdeploy.runner.kernel_check.op_call import OpCall, arrays_in, is_matrix
from llmdeploy.runner.kernel_check.random_inputs import RandomInputs
from llmdeploy.runner.kernel_check.shrinking import small_versions
from llmdeploy.runner.kernel_check.synthetic_batch import CHECK_STEPS
from llmdeploy.runner.kernels import ops_for
lazy from llmdeploy.runner.kernel_check.late_copy import late_copies  # it imports Mosaic

# The largest relative error of one token's result. Rounding the operands to float16 costs about
# 0.001, and rounding the activations to int8 about 0.01 for each matmul.
TOLERANCE = 0.01
_INT8_TOLERANCE = 0.05
# The arguments that, in a real step, the kernel just before may still be writing.
_ACTIVATION_ARGUMENTS = ("x", "qkv", "residual", "routing", "dt")


@dataclass(frozen=True)
class Trial:
    kernels: Kernels
    call: OpCall
    expected: list[np.ndarray]  # the reference's result in each step
    exported: jax.export.Exported | None = None  # set if a worker has lowered the call

    def export(self) -> Trial:
        """Does the slow, Python part of `compile`. It works in a process that has no card."""
        if self.kernels.family == "pallas" and not self.kernels.on_gpu:
            return self  # the emulator's callbacks cannot leave their process
        specs = arrays_in(specs_on(jax.devices("cpu")[0], self.call.arguments))
        platform = self.kernels.backend if self.kernels.on_gpu else "cpu"
        with lowering_for(self.kernels):
            return replace(self, exported=export_function(self._run_call, [specs], platform))

    def compile(self, device: jax.Device) -> jax.stages.Compiled:
        function = self.exported.call if self.exported else self._run_call
        options = ops_for(self.kernels).compiler_options
        jitted = jax.jit(lambda arrays: function(arrays), compiler_options=options)
        return jitted.lower(arrays_in(specs_on(device, self.call.arguments))).compile()

    def find_problem(self, compiled: jax.stages.Compiled, device: jax.Device) -> str | None:
        """Runs the trial. If it is too far from the reference, the result says how."""
        inputs = RandomInputs(self.call)
        measure = _selection_error if self.call.operation == "select_keys" else relative_error
        errors = []
        for step, result in enumerate(_run_steps(self.call, inputs, compiled, device)):
            expected = self.expected[step][inputs.reference_rows(step)]
            errors.append(measure(result[: len(expected)], expected))
        error = np.max(errors)
        uses_int8 = any(tile.int8 for _, tile in summarize(self.kernels, self.call).tiles)
        if error <= (_INT8_TOLERANCE if uses_int8 else TOLERANCE):
            return None
        return "gives NaN" if np.isnan(error) else f"differs from the reference by {error:.1%}"

    def _run_call(self, arrays: list[jax.Array]) -> Any:
        ops = ops_for(self.kernels)
        launches = summarize(self.kernels, self.call).launches
        if any(launch.dependent_launch for launch in launches):
            arrays = self._delay_activations(ops, arrays)
        return jax.tree.leaves(self.call(ops, arrays))

    def _delay_activations(self, ops: Any, arrays: list[jax.Array]) -> list[jax.Array]:
        """Replaces the activations among `arrays` with copies that a slow kernel writes."""
        # A pytree flattens a dictionary in the order of its sorted keys.
        arguments = sorted(self.call.arguments.items())
        names = [name for name, argument in arguments for _ in arrays_in(argument)]
        indices = [index for index, name in enumerate(names) if name in _ACTIVATION_ARGUMENTS]
        copies = late_copies(ops.threads, [arrays[index] for index in indices])
        delayed = list(arrays)
        for index, copy in zip(indices, copies, strict=True):
            delayed[index] = copy
        return delayed


def make_trials(kernels: Kernels, call: OpCall) -> list[Trial]:
    """Returns the trials that together check a call, each with the reference's results."""
    return [
        Trial(settings, small, expected=_reference_results(small))
        for settings, small in small_versions(kernels, call)
    ]


def make_exported_trials(kernels: Kernels, call: OpCall) -> list[Trial]:
    return [trial.export() for trial in make_trials(kernels, call)]


def specs_on(device: jax.Device, arguments: Any) -> Any:
    """Returns specs with the shardings that `put_on` would give the arguments' arrays."""

    def to_spec(array: Any, sharding: Sharding) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return _map_with_sharding(to_spec, device, arguments)


def put_on(device: jax.Device, arguments: Any) -> Any:
    """Copies the arguments' arrays to the device. A pinned matrix goes to pinned host memory."""
    return _map_with_sharding(jax.device_put, device, arguments)


def _map_with_sharding(
    function: Callable[[Any, Sharding], Any], device: jax.Device, arguments: Any
) -> Any:
    def apply(leaf: Any) -> Any:
        if not arrays_in(leaf):
            return leaf
        memory_kind = "pinned_host" if is_matrix(leaf) and leaf.pinned else "device"
        sharding = jax.sharding.make_single_device_sharding(device, memory_kind=memory_kind)
        return jax.tree.map(lambda array: function(array, sharding), leaf)

    return jax.tree.map(apply, arguments, is_leaf=is_matrix)


@lru_cache(16)
def _reference_results(call: OpCall) -> list[np.ndarray]:
    inputs = RandomInputs(call, for_reference=True)
    # The reference takes fewer tokens, and its matrices in another layout.
    arguments = inputs.initial_arguments | inputs.step_arguments(0)
    reference = jax.jit(partial(OpCall.create(call.operation, arguments), XlaOps()))
    return list(_run_steps(call, inputs, reference, jax.devices("cpu")[0]))


def _run_steps(
    call: OpCall, inputs: RandomInputs, function: Callable[..., Any], device: jax.Device
) -> Iterator[np.ndarray]:
    """Yields the result of each step, and carries the KV cache or the state on to the next."""
    arguments = put_on(device, inputs.initial_arguments)
    for step in range(CHECK_STEPS):
        arrays = arrays_in(arguments | put_on(device, inputs.step_arguments(step)))
        result, *state = jax.tree.leaves(function(arrays))
        if name := call.state_name:
            arguments[name] = jax.tree.unflatten(jax.tree.structure(arguments[name]), state)
        yield np.array(result, np.float32)


def _selection_error(result: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest fraction of a token's keys that only one of the two has selected."""
    rows = zip(result, expected, strict=True)
    return max(len(np.setxor1d(ours, theirs)) / (2 * len(ours)) for ours, theirs in rows)


def relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest relative error of any token's result.

    A token whose experts are all on other GPUs expects only zeros, so no error is taken relative
    to less than a tenth of the largest result.
    """
    errors = np.linalg.norm((result - expected).reshape(len(result), -1), axis=1)
    norms = np.linalg.norm(expected.reshape(len(result), -1), axis=1)
    return np.max(errors / np.maximum(norms, 0.1 * norms.max() + 1e-9))
