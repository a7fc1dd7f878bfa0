"""What each pool of memory has to hold."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llmdeploy.planner.plan import CPU, GPU, HOST, Memory, Network, host_pool, pools_of
from llmdeploy.planner.scratch import scratch_bytes

# Python, JAX and its compiler, the tokenizer and the loader's buffers.
_HOST_RESERVE = {"cpu": 560 << 20, "xla": 900 << 20}
_RESERVE_FOR_EACH_LAYER = {"cpu": 3 << 20, "xla": 40 << 20}  # compiling costs memory for each
_RESERVE_FOR_EACH_TOKEN = 1000  # of the vocabulary
_HOST_RESERVE_WITH_GPU = 4 << 30
_GPU_RESERVE = 768 << 20  # the driver's context, loaded code and graphs
_PINNED_REGIONS = 8  # XLA pins in regions that double, and each may end in a tensor-sized gap

Usage = defaultdict[str, Counter[str]]  # bytes, by pool and by field of `Memory`


@dataclass(frozen=True)
class Limits:
    """What a plan may not use of the profile's memory."""

    gpu_memory: float | None = None
    taken: Mapping[str, int] = field(default_factory=dict)  # by other deployments


def usage(network: Network) -> Usage:
    used: Usage = defaultdict(Counter)
    for tensor in network.tensors.values():
        for pool, nbytes in tensor.bytes.items():
            used[pool]["weights"] += nbytes
    for (layer, site), count in Counter(
        zip(network.model.layers, network.layer_sites, strict=True)
    ).items():
        for pool in pools_of(site, network.profile):
            used[pool]["cache"] += count * network.capacity.state_bytes(layer)
    for site in network.sites:
        for pool in pools_of(site, network.profile):
            used[pool]["scratch"] += scratch_bytes(network, site)
    if not network.kernels.on_gpu:
        each = _RESERVE_FOR_EACH_LAYER[network.kernels.family]
        used[HOST]["reserve"] += each * len(network.model.layers)
    return used


def pinned_pool_bytes(network: Network) -> int:
    """The most that XLA may pin on one host for the weights that GPUs read there."""
    sizes = [max(t.bytes.values()) for t in network.tensors.values() if t.pinned]
    return sum(sizes) + _pinned_gaps(sizes)


def _pinned_gaps(sizes: Sequence[int]) -> int:
    return sum(sorted(sizes)[-_PINNED_REGIONS:]) // 2


def count_memory(network: Network, guests: Sequence[Usage], limits: Limits) -> dict[str, Memory]:
    """`guests` run beside the network: a draft model, or a projector."""
    profile, used = network.profile, usage(network)
    for pool, amounts in (item for guest in guests for item in guest.items()):
        used[pool].update(amounts)
    capacities = {}
    for n, card in enumerate(profile.cards if network.kernels.backend != CPU else ()):
        capacities[f"gpu:{n}"] = card.memory.value
        if used[f"gpu:{n}"] and network.kernels.on_gpu:
            used[f"gpu:{n}"]["reserve"] += _GPU_RESERVE
    for pool in map(host_pool, range(profile.hosts if capacities else 1)):
        capacities[pool] = profile.host.memory.value
        used[pool]["reserve"] += _host_reserve(network)
    capacities = {pool: size - limits.taken.get(pool, 0) for pool, size in capacities.items()}
    if limits.gpu_memory:
        capacities |= {p: min(n, limits.gpu_memory) for p, n in capacities.items() if "gpu" in p}
    if profile.link.kind == "shared" and GPU in capacities:  # the host's own needs come first
        for rank in range(profile.hosts):
            gpu, host = f"gpu:{rank}", host_pool(rank)
            whole = capacities[host] - limits.taken.get(gpu, 0)
            capacities[gpu] = max(0, min(capacities[gpu], whole - used[host].total()))
            capacities[host] = whole - capacities[gpu]
    return {pool: Memory(capacity=max(0, int(n)), **used[pool]) for pool, n in capacities.items()}


def _host_reserve(network: Network) -> int:
    if network.kernels.on_gpu:
        pinned = [max(t.bytes.values()) for t in network.tensors.values() if t.pinned]
        return _HOST_RESERVE_WITH_GPU + _pinned_gaps(pinned)
    vocabulary = _RESERVE_FOR_EACH_TOKEN * network.model.vocabulary
    return _HOST_RESERVE[network.kernels.family] + vocabulary


def excess(memory: Mapping[str, Memory]) -> int:
    return sum(max(0, pool.total - pool.capacity) for pool in memory.values())
