"""Each architecture as a description, and the blocks that run it."""
