"""Mosaic GPU kernels for NVIDIA cards from sm_80 on. They need JAX 0.11.2 or later."""
