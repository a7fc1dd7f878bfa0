"""The operations of the kernel family that a Plan names."""

from __future__ import annotations

from dataclasses import replace

import jax

from llmdeploy.errors import MachineError
from llmdeploy.ops.interface import Ops, XlaOps
from llmdeploy.plans.model_plan import Kernels

OLDEST_JAX_FOR_GPUS = (0, 11, 2)


def ops_for(kernels: Kernels) -> Ops:
    """Each family is imported only when it is used, since each has its own heavy dependencies."""
    if kernels.family == "cpu":
        from llmdeploy.ops.cpu.ops import CpuOps

        return CpuOps(kernels.target, kernels.threads, kernels.decode_threads)
    if kernels.family == "gemm":
        from llmdeploy.ops.gemm import GemmOps
        from pallas_kernels.gemm.sizes import operand_type

        return GemmOps(operand_type(kernels.target))
    if kernels.family == "pallas":
        return _pallas_ops(kernels)
    return XlaOps()


def _pallas_ops(kernels: Kernels) -> Ops:
    if not kernels.on_gpu and jax.__version_info__ < OLDEST_JAX_FOR_GPUS:
        raise MachineError("emulating the pallas kernels needs Python 3.12 and a newer JAX")
    from pallas_kernels.mosaic.ops import MosaicOps

    ops = MosaicOps(
        architecture=kernels.target,
        processors=kernels.processors,
        tuned=tuple(kernels.tiles.items()),
        dequantized_bytes=kernels.dequantized_bytes,
    )
    if kernels.on_gpu:
        return ops
    from pallas_kernels.mosaic.emulator import Emulated

    return replace(ops, threads=Emulated())
