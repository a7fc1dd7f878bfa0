"""What each pool of memory has to hold."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llmdeploy.planner.scratch import scratch_bytes
from llmdeploy.plans.plan import CPU, GPU, HOST, Memory, ModelPlan, host_pool, pools_of
from llmdeploy.spec.profile import Gpu, Profile

# Python, JAX and its compiler, the tokenizer, the loader's buffers, and the server's requests.
_HOST_RESERVE = {"cpu": 816 << 20, "xla": 1156 << 20, "gemm": 1156 << 20, "pallas": 1156 << 20}
# Compiling costs memory for each layer.
_RESERVE_FOR_EACH_LAYER = {"cpu": 3 << 20, "xla": 40 << 20, "gemm": 40 << 20, "pallas": 40 << 20}
_RESERVE_FOR_EACH_TOKEN = 1000  # of the vocabulary
_HOST_RESERVE_WITH_GPU = 4 << 30
LOWERING_WORKERS = 4  # processes at once, of about 600 MiB each, within that reserve
# A process takes about 520 MiB of a card for its context, and more for loaded code and graphs.
_OUTSIDE_GPU_POOL = 768 << 20
_FOR_COLLECTIVES = 512 << 20  # NCCL's buffers are outside the pool too
_GPU_POOL_SLACK = 256 << 20  # gaps between arrays, and the small ones that no plan lists
_PINNED_REGIONS = 8  # XLA pins in regions that double, and each may end in a tensor-sized gap
# XLA stages each copy under 1 GiB through the pinned pool, and keeps every region that it made.
_LARGEST_STAGED_COPY = 1 << 30

Usage = defaultdict[str, Counter[str]]  # bytes, by pool and by field of `Memory`


@dataclass(frozen=True)
class Limits:
    """What a plan may not use of the profile's memory."""

    gpu_memory: float | None = None
    taken: Mapping[str, int] = field(default_factory=dict)  # by other processes


def usage(network: ModelPlan) -> Usage:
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


def usable_bytes(profile: Profile, gpu: Gpu) -> int:
    """A card's memory less the driver's own part, which is at most this on the cards we know.

    CUDA has 81,090 of an H100's 81,559 MiB, 7,780 of 8,192 and 96,768 of a GH200's 97,871.
    """
    memory = int(gpu.memory.value)
    if gpu.backend == "emulated" or profile.link.kind == "shared":
        return memory
    return max(0, memory - (384 << 20) - memory // 128)


def gpu_pool_bytes(pool: Memory) -> int:
    """What XLA's allocator needs of a card. The rest of the reserve lies outside it."""
    return pool.total - pool.reserve + _GPU_POOL_SLACK if pool.total else 0


def pinned_pool_bytes(network: ModelPlan) -> int:
    """The most that XLA may pin on one host: weights that GPUs read there, and staged copies."""
    sizes = [max(t.bytes.values()) for t in network.tensors.values() if t.pinned]
    return sum(sizes) + _pinned_gaps(sizes) + 2 * _LARGEST_STAGED_COPY


def _pinned_gaps(sizes: Sequence[int]) -> int:
    return sum(sorted(sizes)[-_PINNED_REGIONS:]) // 2


def count_memory(network: ModelPlan, guests: Sequence[Usage], limits: Limits) -> dict[str, Memory]:
    """`guests` run beside the network: a draft model, or a projector."""
    profile, used = network.profile, usage(network)
    for pool, amounts in (item for guest in guests for item in guest.items()):
        used[pool].update(amounts)
    collectives = network.split in ("tensor", "expert") or profile.cluster
    for n in range(len(profile.cards) if network.kernels.on_gpu else 0):
        if own := used[f"gpu:{n}"]:
            own["reserve"] += _OUTSIDE_GPU_POOL + _GPU_POOL_SLACK
            own["reserve"] += _FOR_COLLECTIVES if collectives else 0
    for pool in _host_pools(network):
        used[pool]["reserve"] += _host_reserve(network)
    totals = {pool: amounts.total() for pool, amounts in used.items()}
    sizes = capacities(network, limits, totals)
    return {pool: Memory(capacity=size, **used[pool]) for pool, size in sizes.items()}


def capacities(network: ModelPlan, limits: Limits, totals: Mapping[str, int]) -> dict[str, int]:
    """What a plan may use of each pool. `totals` is what it needs of them."""
    profile = network.profile
    cards = profile.cards if network.kernels.backend != CPU else []
    sizes: dict[str, float] = {f"gpu:{n}": usable_bytes(profile, g) for n, g in enumerate(cards)}
    sizes |= dict.fromkeys(_host_pools(network), profile.host.memory.value)
    sizes = {pool: size - limits.taken.get(pool, 0) for pool, size in sizes.items()}
    if limits.gpu_memory:
        sizes |= {p: min(n, limits.gpu_memory) for p, n in sizes.items() if "gpu" in p}
    if profile.link.kind == "shared" and GPU in sizes:  # the host's own needs come first
        for rank in range(profile.hosts):
            gpu, host = f"gpu:{rank}", host_pool(rank)
            whole = sizes[host] - limits.taken.get(gpu, 0)
            sizes[gpu] = max(0, min(sizes[gpu], whole - totals[host]))
            sizes[host] = whole - sizes[gpu]
    return {pool: max(0, int(size)) for pool, size in sizes.items()}


def _host_pools(network: ModelPlan) -> list[str]:
    hosts = network.profile.hosts if network.kernels.backend != CPU else 1
    return [host_pool(rank) for rank in range(hosts)]


def _host_reserve(network: ModelPlan) -> int:
    if network.kernels.on_gpu:
        pinned = [max(t.bytes.values()) for t in network.tensors.values() if t.pinned]
        largest = max((n for t in network.tensors.values() for n in t.bytes.values()), default=0)
        staged = min(2 * _LARGEST_STAGED_COPY, 4 * largest)
        return _HOST_RESERVE_WITH_GPU + _pinned_gaps(pinned) + staged
    vocabulary = _RESERVE_FOR_EACH_TOKEN * network.model.vocab_size
    return _HOST_RESERVE[network.kernels.family] + vocabulary


def excess(memory: Mapping[str, Memory]) -> int:
    return sum(max(0, pool.total - pool.capacity) for pool in memory.values())
