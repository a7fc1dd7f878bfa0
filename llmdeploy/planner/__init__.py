"""Decides kernels, placement and capacity, and predicts memory and speed. Imports no JAX.

`planner.py` is the entry. It asks `search.py` for the best capacity and split. That asks
`placement.py` for placements, counts each with `memory.py`, and times it with `speed.py`.
"""
