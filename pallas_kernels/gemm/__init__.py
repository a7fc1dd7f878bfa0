"""Kernels in plain XLA for GPUs that Mosaic does not reach: fused decode, and the vendor's GEMM."""
