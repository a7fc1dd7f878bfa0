"""The serving modes: HTTP, terminal chat and batch."""
