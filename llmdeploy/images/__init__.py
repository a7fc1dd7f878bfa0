"""Image input: fetching, decoding and cutting into patches. Imports no JAX."""
