"""Checks the GPU kernels that a plan uses against the float32 reference, on the card itself."""
