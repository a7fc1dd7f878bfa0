"""Runs the GPU kernels on the CPU, and refuses what the hardware would be free to get wrong."""

from pallas_kernels.mosaic.emulator.instructions import Emulated

__all__ = ["Emulated"]
