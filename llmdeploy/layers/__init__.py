"""The forward pass of each block in `arch`."""
