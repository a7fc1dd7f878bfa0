"""Kernels in plain XLA, for GPUs that Mosaic does not support: AMD, and NVIDIA before sm_80.

project.py     chooses between the next two, and groups tokens by expert
matvec.py      a few tokens: dequantization is fused into the sum
products.py    more tokens: weights are dequantized for the vendor's GEMM (cuBLAS, rocBLAS)
attention.py   paged attention as batched GEMMs
sizes.py       their tile sizes, which the planner reads too
"""
