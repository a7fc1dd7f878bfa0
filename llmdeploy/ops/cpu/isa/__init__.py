"""All that differs between processors: the vector width, the int8 dot product and table look-ups.

`portable.py` defines each primitive in plain vector code. `x86.py` and `arm.py` override those for
which a processor has an instruction.
"""

from llmdeploy.ops.cpu.isa.arm import Neon, NeonI8mm
from llmdeploy.ops.cpu.isa.portable import InstructionSet
from llmdeploy.ops.cpu.isa.x86 import Avx2, Avx512Vnni

INSTRUCTION_SETS = {
    isa.name: isa for isa in (Avx512Vnni(), Avx2(), NeonI8mm(), Neon(), InstructionSet())
}

__all__ = ["INSTRUCTION_SETS", "InstructionSet"]
