"""Every use that llmdeploy makes of JAX's private API. Look here first when JAX is upgraded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any
lazy from unittest.mock import patch

import jax
lazy from jax._src import distributed
lazy from jax._src.lib import mosaic_gpu
lazy from jax.experimental.mosaic.gpu import core, utils
lazy from jax.extend.mlir import ir
lazy from jax.interpreters import mlir


def wait_at_barrier(name: str, timeout_seconds: int) -> None:
    """Waits until every host has reached the barrier of that name.

    The public barrier, `multihost_utils.sync_global_devices`, is a collective. The first
    collective gives up after 30 s, and that cannot be configured.
    """
    client = distributed.global_state.client
    assert client
    client.wait_at_barrier(name, 1000 * timeout_seconds)


def without_vjp(exported: jax.export.Exported) -> jax.export.Exported:
    """Drops the closure that would differentiate the function, so that it can be pickled.

    The public `Exported.serialize` needs the flatbuffers package, which JAX does not install.
    """
    return replace(exported, _get_vjp=None)


@contextmanager
def mosaic_lowering_for(capability: tuple[int, int], shared_memory_bytes: int) -> Iterator[None]:
    """Makes Mosaic GPU lower for that card, in a process that has none.

    Mosaic has no setting for its target. It asks the default device, and takes a CPU for an H100.
    """
    with (
        patch.object(utils, "_infer_arch", lambda: capability),
        core.artificial_shared_memory_limit(shared_memory_bytes),
    ):
        yield


@contextmanager
def cached_ptx_version() -> Iterator[None]:
    """Makes Mosaic GPU ask for the PTX version only once.

    Mosaic runs `ptxas --version` for every cast of a narrow type, and cannot be told the answer.
    """
    extension = mosaic_gpu._mosaic_gpu_ext
    cached = cache(extension._get_ptxas_isa_version)
    with patch.object(extension, "_get_ptxas_isa_version", cached):
        yield


# The target of the XLA custom call that runs a Mosaic GPU kernel.
_MOSAIC_CALL_TARGET = "mosaic_gpu_v2"


def mosaic_kernels_in(exported: jax.export.Exported) -> dict[bytes, dict[str, Any]]:
    """Returns the attributes of each Mosaic GPU kernel's custom call, by the hash of its code.

    JAX does not list a program's kernels, so this searches its StableHLO. Reading that needs an
    MLIR context with JAX's dialects, which `jax.extend` does not offer.
    """
    mlir_ir: Any = ir  # a star import, whose names a type checker cannot see
    kernels = {}

    def python_value(attribute: Any) -> Any:
        if isinstance(attribute, mlir_ir.StringAttr):
            return attribute.value_bytes
        return attribute.value

    def visit(op: Any) -> Any:
        is_custom_call = op.name == "stablehlo.custom_call"
        if is_custom_call and op.attributes["call_target_name"].value == _MOSAIC_CALL_TARGET:
            config = op.attributes["mhlo.backend_config"]
            attributes = {entry.name: python_value(entry.attr) for entry in config}
            kernels[attributes["kernel_hash"]] = attributes
        return mlir_ir.WalkResult.ADVANCE

    with mlir.make_ir_context():
        module: Any = exported.mlir_module(serialized=False)  # type: ignore[call-arg]
        module.operation.walk(visit)
    return kernels


def mosaic_code_bytes(attributes: dict[str, Any]) -> int:
    """Returns the size of a kernel's code. The names of the attributes are Mosaic's own."""
    return len(attributes["module"])


def compile_mosaic_kernel(attributes: dict[str, Any], device: jax.Device) -> None:
    """Compiles one kernel of `mosaic_kernels_in` into Mosaic's cache for this process.

    Mosaic has no function for that, so this compiles a program which only calls the kernel. The
    program never runs, and so the shapes of its operand and result do not matter.
    """
    sharding = jax.sharding.make_single_device_sharding(device)
    placeholder = jax.ShapeDtypeStruct((1,), "int32", sharding=sharding)

    def kernel(x: jax.Array) -> Any:
        return jax.ffi.ffi_call(_MOSAIC_CALL_TARGET, placeholder)(x, **attributes)

    jax.jit(kernel).lower(placeholder).compile()
