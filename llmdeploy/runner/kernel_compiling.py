"""Compiles a step's Mosaic kernels side by side, where XLA would take them one after another.

Mosaic keeps each kernel that a process has compiled, by the hash of its code. So a program that
only names a kernel, and never runs, leaves it ready for the step.
"""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jaxlib.mlir import ir

_TARGET = "mosaic_gpu_v2"


def compile_kernels(
    stages: Iterable[jax.export.Exported], device: jax.Device, pool: Executor
) -> None:
    """Nothing waits for these jobs: a kernel that fails here fails again in its step."""
    kernels = {each["kernel_hash"]: each for stage in stages for each in _kernels_of(stage)}
    for attributes in sorted(kernels.values(), key=lambda each: -len(each["module"])):
        pool.submit(_compile, attributes, device)


def _kernels_of(stage: jax.export.Exported) -> list[dict[str, Any]]:
    """The attributes of each call to Mosaic."""
    found = []

    def visit(op: Any) -> ir.WalkResult:
        if (
            op.name == "stablehlo.custom_call"
            and op.attributes["call_target_name"].value == _TARGET
        ):
            named = op.attributes["mhlo.backend_config"]
            found.append({each.name: _value(each.attr) for each in named})
        return ir.WalkResult.ADVANCE

    with mlir.make_ir_context():
        module: Any = stage.mlir_module(serialized=False)  # type: ignore[call-arg]
        module.operation.walk(visit)
    return found


def _value(attribute: Any) -> Any:
    return attribute.value_bytes if isinstance(attribute, ir.StringAttr) else attribute.value


def _compile(attributes: dict[str, Any], device: jax.Device) -> None:
    place = jax.sharding.make_single_device_sharding(device)
    anything = jax.ShapeDtypeStruct((1,), jnp.int32, sharding=place)

    def kernel(x: jax.Array) -> Any:
        return jax.ffi.ffi_call(_TARGET, anything)(x, **attributes)

    jax.jit(kernel).lower(anything).compile()
