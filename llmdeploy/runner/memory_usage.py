"""Measures the memory that a loaded model really holds, to compare it with its Plan."""

import math
from collections import Counter, defaultdict

import jax
import psutil

from llmdeploy.plans.plan import Memory
from llmdeploy.plans.sites import HOST
from llmdeploy.runner.startup import LoadedModel
from llmdeploy.units import format_bytes


def measure_memory(loaded: LoadedModel) -> dict[str, Counter[str]]:
    """Returns the bytes in each pool of this host.

    They are counted as `weights`, `cache`, `scratch`, and `total` where that is known.
    """
    pool_names = {device: f"gpu:{index}" for index, device in enumerate(loaded.devices.gpus)}
    pool_names[loaded.devices.cpu] = HOST
    usage: dict[str, Counter[str]] = defaultdict(Counter)

    for runner in loaded.runners:
        for category, arrays in (("weights", runner.weights), ("cache", runner.state)):
            for array in jax.tree.leaves(arrays):
                is_pinned = array.sharding.memory_kind != "device"
                # A running step may have taken the buffer, so only the shape is safe to read.
                nbytes = math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
                for device in array.sharding.addressable_devices:
                    usage[HOST if is_pinned else pool_names[device]][category] += nbytes
        for sharding, nbytes in runner.scratch().items():
            for device in sharding.addressable_devices:
                usage[pool_names[device]]["scratch"] += nbytes

    if host_cache := loaded.runner.copier.host_cache:
        usage[HOST]["cache"] += host_cache.nbytes

    if encoder := loaded.image_encoder:
        encoder_usage = usage[pool_names[encoder.device]]
        encoder_usage["weights"] += sum(array.nbytes for array in jax.tree.leaves(encoder.weights))
        encoder_usage["cache"] += sum(array.nbytes for array in jax.tree.leaves(encoder.cache))

    # The sampler runs after the forward pass, so the two never need their scratch at once.
    if loaded.sampler:
        sampler_device = loaded.runner.sites.devices(loaded.plan.head_site)[0]
        sampler_usage = usage[pool_names[sampler_device]]
        sampler_usage["scratch"] = max(sampler_usage["scratch"], loaded.sampler.scratch_bytes())

    for device, pool in pool_names.items():
        if pool in usage and (stats := device.memory_stats()):
            usage[pool]["total"] = stats["peak_bytes_in_use"]
    usage[HOST]["total"] = psutil.Process().memory_info().rss
    return usage


def describe_memory(pool: str, actual: Counter[str], planned: Memory) -> str:
    figures = [
        f"{category} {format_bytes(actual[category])} ({format_bytes(getattr(planned, category))})"
        for category in ("weights", "cache", "scratch", "total")
        if actual[category]
    ]
    return f"Memory of {pool}, actual (planned): {', '.join(figures)}"
