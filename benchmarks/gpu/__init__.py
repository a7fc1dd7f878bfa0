"""Everything that ten minutes on a card can tell. Run it as `python -m benchmarks.gpu`."""
