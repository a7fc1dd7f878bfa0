"""The XLA options that every family of GPU kernels compiles with."""

from typing import Any

GPU_COMPILER_OPTIONS: dict[str, Any] = {
    # A command buffer is XLA's name for a CUDA graph. XLA drops from this list whatever the driver
    # cannot capture, such as conditionals on ROCm.
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,CUBLAS,CUBLASLT,CONDITIONAL,WHILE",
    # Triton's GEMMs are autotuned at each start, and the vendor's are not.
    "xla_gpu_enable_triton_gemm": False,
    # A dynamic-slice fusion would cut the step's graph in two.
    "xla_gpu_enable_dynamic_slice_fusion": False,
    # CUB's sort can only be compiled on a machine that has the GPU.
    "xla_gpu_enable_cub_radix_sort": False,
    # Plans fill the GPU's memory on purpose, which this pass would take for a problem.
    "xla_disable_hlo_passes": "rematerialization",
}
