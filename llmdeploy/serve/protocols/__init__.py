"""Each API's request bodies, and its answers whole and as events."""
