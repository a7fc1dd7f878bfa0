"""Vector kernels that Python generates as LLVM code, and XLA calls inside the step."""
