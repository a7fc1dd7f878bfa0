"""Runs the GPU kernels on the CPU, and raises an error wherever a GPU's result would be undefined.

instructions.py   `Emulated`: a NumPy version of each instruction of `Threads`
hopper.py         the same for TMA and `wgmma`
launch.py         traces a kernel's body, and runs its blocks one after another
evaluator.py      evaluates the traced body
block.py          memory, and the detection of races
mma_layouts.py    which thread holds which element of a matrix
"""

from pallas_kernels.mosaic.emulator.instructions import Emulated

__all__ = ["Emulated"]
