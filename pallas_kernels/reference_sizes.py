"""The sizes that bound the plain-XLA kernels' temporaries, for planning. Imports no JAX."""

DECODED_AT_ONCE = {"cpu": 1 << 22, "gpu": 1 << 24}  # weights
EXPERT_TILE = 32  # rows
PAGES_AT_ONCE = 4
TILE_TOKENS = 64
