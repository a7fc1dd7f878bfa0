"""Mosaic GPU kernels for NVIDIA GPUs from sm_80 on.

The kernels read like CUDA: each value is one register of one thread, and `Threads` supplies the
loads, shuffles and `mma` instructions. Python loops unroll while a kernel is traced. Only `pl.loop`
and `lax.fori_loop` become loops on the GPU, and only `pl.when` and `lax.cond` become branches.

Where to read:

    ops.py           the operations that a model calls, and which kernel each one launches
    threads.py       the programming model
    matvec.py        matmul for up to four tokens, like llama.cpp's mmvq
    matmul.py        matmul for more tokens and for grouped experts, like Marlin and mmq
    gemm_route.py    matmul for large steps: dequantize, then cuBLAS
    routing.py       top-k routing for mixtures of experts
    attention.py     FlashAttention over the paged KV cache
    convolution.py   the causal convolution of recurrent layers
    recurrence.py    the loop over tokens of delta_rule.py and of Mamba-2's selective_scan.py
    emulator/        runs all of these on the CPU, and checks them for races

Words used throughout:

    word             32 bits. Memory is indexed in words unless a call says otherwise.
    half2, pair      a word that holds two float16 values
    vector           what one 16-byte load reads, or eight neighbouring activations
    quad             four neighbouring lanes, which hold the same rows of an `mma` fragment
    rows, columns    a weight matrix's output features (N) and input features (K)
    k-step, record   64 columns, and the unit in which weights are stored; see ../fragments.py
    live             the count of a step's tokens that are not padding, known only on the device
"""
