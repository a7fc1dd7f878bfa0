"""Continuous batching: the engine loop, the scheduler, the KV cache manager and speculation.

Start with `request.py`, then `engine.py` and `scheduler.py`. Nothing here imports JAX: the engine
drives the devices through the `LoadedModel` that `runner/startup.py` returns.
"""
