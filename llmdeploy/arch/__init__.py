"""Each architecture as data: its blocks, and what each block needs. Imports no JAX."""
