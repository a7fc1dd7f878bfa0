"""Image input: reading images, the projector as data, and its encoder."""
