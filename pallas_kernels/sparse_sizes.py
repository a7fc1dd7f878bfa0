"""The sizes that bound sparse attention's temporaries, for planning too. Imports no JAX."""

# In plain XLA.
TOKENS_AT_ONCE = 16  # each of which gathers keys of its own
INDEXER_PAGES_AT_ONCE = 64  # that are scored, and then merged with the best keys so far

# The tokens whose scores for a whole context are in memory at once.
CPU_SCORE_ROWS = 32
GPU_SCORE_ROWS = 256  # a block for each, which about fills a large card
