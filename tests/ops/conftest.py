import pytest

from llmdeploy.ops.cpu.isa import INSTRUCTION_SETS
from llmdeploy.ops.cpu.ops import CpuOps
from llmdeploy.ops.interface import XlaOps
from llmdeploy.spec.machine import instruction_sets


@pytest.fixture(params=["xla", *INSTRUCTION_SETS])
def ops(request):
    """The plain-XLA kernels, and the CPU kernels for each instruction set that this machine has."""
    if request.param == "xla":
        return XlaOps()
    if request.param not in instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    return CpuOps(request.param, threads=3)
