"""What a running engine really holds, to set beside its Plan."""

from __future__ import annotations

from collections import Counter, defaultdict

import jax
import psutil

from llmdeploy.engine.engine import Engine
from llmdeploy.plans.plan import HOST, Memory, format_bytes
from llmdeploy.runner.sites import Devices


def held_memory(engine: Engine, devices: Devices) -> dict[str, Counter[str]]:
    """For each pool of this host: `weights`, `cache`, `scratch`, and `total` where it is known."""
    pools = {device: f"gpu:{n}" for n, device in enumerate(devices.gpus)} | {devices.cpu: HOST}
    held: dict[str, Counter[str]] = defaultdict(Counter)
    for runner in engine.runners:
        for kind, arrays in (("weights", runner.weights), ("cache", runner.state)):
            for array in jax.tree.leaves(arrays):
                pinned = array.sharding.memory_kind != "device"
                for shard in array.addressable_shards:
                    held[HOST if pinned else pools[shard.device]][kind] += shard.data.nbytes
        for place, nbytes in runner.scratch().items():
            for device in place.addressable_devices:
                held[pools[device]]["scratch"] += nbytes
    if encoder := engine.seeing and engine.seeing.encoder:
        for kind, own in (("weights", encoder.weights), ("cache", encoder.cache)):
            held[pools[encoder.device]][kind] += sum(x.nbytes for x in jax.tree.leaves(own))
    runner = engine.runner
    head = held[pools[runner.sites.devices(runner.plan.head_site)[0]]]
    head["scratch"] = max(head["scratch"], engine.drawing.scratch())
    for device, pool in pools.items():
        if pool in held and (stats := device.memory_stats()):
            held[pool]["total"] = stats["peak_bytes_in_use"]
    held[HOST]["total"] = psutil.Process().memory_info().rss
    return held


def beside_plan(pool: str, held: Counter[str], planned: Memory) -> str:
    parts = (part for part in ("weights", "cache", "scratch", "total") if held[part])
    pairs = (f"{p} {format_bytes(held[p])} ({format_bytes(getattr(planned, p))})" for p in parts)
    return f"Memory of {pool}, actual (planned): {', '.join(pairs)}"
