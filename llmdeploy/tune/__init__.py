"""Measures tile settings of the GPU kernels on the card itself."""
