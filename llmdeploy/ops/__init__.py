"""The operations that models are made of. Start at `interface.py`, which describes each of them.

There are four families of kernels: `xla` in `interface.py`, `cpu` in `cpu/`, `gemm` in `gemm.py`,
and `pallas` in `pallas_kernels/mosaic/`.
"""
