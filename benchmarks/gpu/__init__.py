"""A ten-minute benchmark of a GPU's kernels and whole models: `python -m benchmarks.gpu`."""
