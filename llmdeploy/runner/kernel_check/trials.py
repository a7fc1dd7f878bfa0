"""One small call on the card, beside the reference's result for the same inputs on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, cast

import jax
import numpy as np

from llmdeploy.ops.interface import XlaOps
from llmdeploy.plans.plan import Kernels
from llmdeploy.runner.kernel_check.calls import Call, arrays_in, is_matrix
from llmdeploy.runner.kernel_check.outline import outline
from llmdeploy.runner.kernel_check.random_inputs import RandomInputs
from llmdeploy.runner.kernel_check.sequences import STEPS
from llmdeploy.runner.kernel_check.shrinking import small_versions
from llmdeploy.runner.kernels import ops_for
from llmdeploy.runner.lowering_worker import exported_for, mosaic_targeting

# Of a token's result. float16 operands cost about 0.001, and int8 activations 0.01 for each matmul.
TOLERANCE, INT8_TOLERANCE = 0.01, 0.05
_WRITTEN_BY_KERNELS = ("x", "qkv", "residual", "routing")


@dataclass(frozen=True)
class Trial:
    kernels: Kernels
    call: Call
    expected: list[np.ndarray]  # for each step
    exported: jax.export.Exported | None = None

    def compile(self, device: jax.Device) -> jax.stages.Compiled:
        function = self.exported.call if self.exported else self._function
        options = ops_for(self.kernels).compiler_options
        jitted = jax.jit(lambda arrays: function(arrays), compiler_options=options)
        return jitted.lower(arrays_in(shapes_on(device, self.call.arguments))).compile()

    def lowered_here(self) -> Trial:
        """Does the slow, Python part of `compile` in a process that has no card."""
        if self.kernels.family == "pallas" and not self.kernels.on_gpu:
            return self  # the emulator's callbacks cannot leave their process
        shapes = arrays_in(shapes_on(jax.devices("cpu")[0], self.call.arguments))
        platform = self.kernels.backend if self.kernels.on_gpu else "cpu"
        with mosaic_targeting(self.kernels) if self.kernels.family == "pallas" else nullcontext():
            return replace(self, exported=exported_for(platform, self._function, [shapes]))

    def problem(self, compiled: jax.stages.Compiled, device: jax.Device) -> str | None:
        """Runs it, and says how it differs from the reference if that is by too much."""
        inputs, errors = RandomInputs(self.call), []
        for step, result in enumerate(_results(self.call, inputs, compiled, device)):
            expected = self.expected[step][inputs.sources(step)]
            errors.append(relative_error(result[: len(expected)], expected))
        rounds = any(tile.int8 for _, tile in outline(self.kernels, self.call).tiles)
        error = np.max(errors)
        if error <= (INT8_TOLERANCE if rounds else TOLERANCE):
            return None
        return "gives NaN" if np.isnan(error) else f"differs from the reference by {error:.1%}"

    def _function(self, arrays: list[jax.Array]) -> Any:
        ops = ops_for(self.kernels)
        if any(launch.dependent for launch in outline(self.kernels, self.call).launches):
            from llmdeploy.runner.kernel_check.late_copy import late_copies

            names = [
                name for name, x in sorted(self.call.arguments.items()) for _ in arrays_in([x])
            ]
            late = [i for i, name in enumerate(names) if name in _WRITTEN_BY_KERNELS]
            copies = late_copies(cast(Any, ops).threads, [arrays[i] for i in late])
            replaced = dict(zip(late, copies, strict=True))
            arrays = [replaced.get(i, array) for i, array in enumerate(arrays)]
        return jax.tree.leaves(self.call(ops, arrays))


def trials_of(kernels: Kernels, call: Call) -> list[Trial]:
    return [Trial(own, small, _expected(small)) for own, small in small_versions(kernels, call)]


def lowered_trials_of(kernels: Kernels, call: Call) -> list[Trial]:
    return [trial.lowered_here() for trial in trials_of(kernels, call)]


def shapes_on(device: jax.Device, arguments: Any) -> Any:
    def shape(x: Any, place: Any) -> Any:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place)

    return _placed(shape, device, arguments)


def put_on(device: jax.Device, arguments: Any) -> Any:
    return _placed(jax.device_put, device, arguments)


def _placed(put: Callable[[Any, Any], Any], device: jax.Device, arguments: Any) -> Any:
    def place(leaf: Any) -> Any:
        kind = "pinned_host" if is_matrix(leaf) and leaf.pinned else "device"
        sharding = jax.sharding.make_single_device_sharding(device, memory_kind=kind)
        return jax.tree.map(lambda x: put(x, sharding), leaf) if arrays_in(leaf) else leaf

    return jax.tree.map(place, arguments, is_leaf=is_matrix)


@lru_cache(16)
def _expected(call: Call) -> list[np.ndarray]:
    inputs = RandomInputs(call, for_reference=True)
    compact = Call.of(call.operation, inputs.constant | inputs.of_step(0))
    reference = jax.jit(partial(compact, XlaOps()))
    return list(_results(call, inputs, reference, jax.devices("cpu")[0]))


def _results(
    call: Call, inputs: RandomInputs, function: Callable[..., Any], device: jax.Device
) -> Iterator[np.ndarray]:
    arguments = put_on(device, inputs.constant)
    for step in range(STEPS):
        arrays = arrays_in(arguments | put_on(device, inputs.of_step(step)))
        result, *state = jax.tree.leaves(function(arrays))
        if name := call.state_name:
            arguments[name] = jax.tree.unflatten(jax.tree.structure(arguments[name]), state)
        yield np.array(result, np.float32)


def relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    """The worst token's. One whose experts are all on other devices expects only zeros."""
    differences = np.linalg.norm((result - expected).reshape(len(result), -1), axis=1)
    sizes = np.linalg.norm(expected.reshape(len(result), -1), axis=1)
    return np.max(differences / np.maximum(sizes, 0.1 * sizes.max() + 1e-9))
