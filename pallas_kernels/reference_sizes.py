"""The sizes that bound the plain-XLA kernels' temporaries, for planning. Imports no JAX."""

DEQUANTIZED_AT_ONCE = {
    "cpu": 1 << 22,
    "gpu": 1 << 24,
}  # weights that a matmul dequantizes at a time
EXPERT_TILE = 32  # tokens that an expert multiplies at a time
PAGES_AT_ONCE = 4  # pages of the KV cache in each round of the online softmax
TILE_TOKENS = 64  # the most tokens in a query tile, or in a chunk of the delta rule
