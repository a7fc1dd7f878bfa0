"""The operations of the kernel family that a Plan names."""

from dataclasses import replace

from llmdeploy.ops.interface import Ops, XlaOps
from llmdeploy.plans.model_plan import Kernels
lazy from llmdeploy.ops.cpu.ops import CpuOps
lazy from llmdeploy.ops.gemm import GemmOps
lazy from pallas_kernels.gemm.sizes import operand_type
lazy from pallas_kernels.mosaic.emulator import Emulated
lazy from pallas_kernels.mosaic.ops import MosaicOps


def ops_for(kernels: Kernels) -> Ops:
    """Each family is imported lazily, since each has its own heavy dependencies."""
    if kernels.family == "cpu":
        return CpuOps(kernels.target, kernels.threads, kernels.decode_threads)
    if kernels.family == "gemm":
        return GemmOps(operand_type(kernels.target))
    if kernels.family == "pallas":
        return _pallas_ops(kernels)
    return XlaOps()


def _pallas_ops(kernels: Kernels) -> Ops:
    ops = MosaicOps(
        architecture=kernels.target,
        processors=kernels.processors,
        tuned=tuple(kernels.tiles.items()),
        dequantized_bytes=kernels.dequantized_bytes,
    )
    if kernels.on_gpu:
        return ops
    return replace(ops, threads=Emulated())
