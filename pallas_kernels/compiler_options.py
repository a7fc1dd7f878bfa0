"""The XLA options that every family of GPU kernels compiles with."""

from typing import Any

GPU_COMPILER_OPTIONS: dict[str, Any] = {
    # XLA drops from this list what the driver cannot capture, such as ROCm's conditionals.
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,CUBLAS,CUBLASLT,CONDITIONAL,WHILE",
    "xla_gpu_enable_triton_gemm": False,  # the vendor's GEMM needs no tuning at each start
    "xla_gpu_enable_dynamic_slice_fusion": False,  # such a fusion would cut the graph in two
    "xla_gpu_enable_cub_radix_sort": False,  # that cannot be compiled without the card
    "xla_disable_hlo_passes": "rematerialization",  # it takes a full card for a problem
}
