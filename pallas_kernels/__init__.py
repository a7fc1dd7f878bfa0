"""Quantized formats, their layouts in memory, and Mosaic GPU kernels that compute on them."""
