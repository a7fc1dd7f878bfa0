"""The operations that models are made of: plain XLA, CPU kernels and Pallas kernels."""
