"""Quantized weight formats, their layouts in memory, and the kernels that compute on them.

This package imports nothing of `llmdeploy`, so it can be used alone.

    formats, format_limits     the GGUF weight types, and which of them each backend handles
    lanes, fragments, matrix   the layouts that weights are repacked into, and a repacked matrix
    operands, heads, routing   what the operations are given
    reference*                 each operation in plain XLA, which defines what it computes
    mosaic/                    Mosaic GPU kernels, for NVIDIA cards from sm_80 on
    gemm/                      plain XLA around the vendor's GEMM, for ROCm and older cards
"""
