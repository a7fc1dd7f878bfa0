"""The CPU kernels. Python generates them as LLVM vector code, and XLA calls them inside the step.

Most functions here do not compute: they emit instructions into a function that is compiled later.
A Python `if` or `for` is resolved while generating, so it specializes or unrolls. `fn.when` and
`fn.loop` emit a branch and a loop. The order of the statements is the order of the instructions.

    ops.py                     the entry point: turns each JAX operation into a call of a kernel
    sizes.py                   the sizes and thresholds that the planner needs too

    matmul.py                  the matmul, with its norm, bias, gate and residual
      activations.py           quantizes activations to int8, like ggml's quantize_row_q8_K
      microkernel.py           a few tokens times 32 rows of weights, like ggml's vec_dot
      records.py               unpacks the repacked weights into vectors
      unpacking.py             unpacks a tile once, ahead of many tokens
      expert_groups.py         sorts tokens by expert
    attention.py               RoPE, the KV cache write, and flash attention
      query_tiles.py           which queries a task has
      kv_page.py               writes and dequantizes a page of the KV cache
      online_softmax.py        attends to one page
    convolution.py             the causal convolution of recurrent layers
    recurrence.py              takes a strip of a state through a sequence's tokens
      delta_rule.py            the gated delta net's update
      selective_scan.py        Mamba-2's update
    allocate.py                memory for caches

    codegen/, floats.py        write LLVM IR with Python's operators
    isa/                       all that differs between AVX-512, AVX2, NEON and portable code
    jit.py                     compiles, caches and links
    handler.py                 makes a kernel callable from XLA
    thread_pool.py             runs a kernel's tasks on several threads
"""
