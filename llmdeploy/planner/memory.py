"""What each pool of memory has to hold, and how much of it a plan may use."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llmdeploy.images.image_memory import RESERVED_BYTES
from llmdeploy.planner.scratch import encoder_scratch_bytes, step_scratch_bytes
from llmdeploy.plans.model_plan import ModelPlan, PlacedModel, ProjectorPlan
from llmdeploy.plans.plan import Memory
from llmdeploy.plans.sites import CPU, GPU, HOST, host_pool, pools_of
from llmdeploy.spec.profile import Gpu, Profile

# Without a GPU, by kernel family: Python, JAX and its compiler, the tokenizer, the loader's
# buffers, and the server's requests.
_HOST_RESERVE = {"cpu": 816 << 20, "xla": 1156 << 20, "gemm": 1156 << 20, "pallas": 1156 << 20}
_COMPILER_BYTES_PER_LAYER = {"cpu": 3 << 20, "xla": 40 << 20, "gemm": 40 << 20, "pallas": 40 << 20}
_BYTES_PER_VOCABULARY_TOKEN = 1000
_HOST_RESERVE_WITH_GPU = 4 << 30
LOWERING_WORKERS = 4  # processes at once, of about 600 MiB each, within that reserve
# A process takes about 520 MiB of a card for its context, and more for loaded code and graphs.
_OUTSIDE_GPU_POOL = 768 << 20
_FOR_COLLECTIVES = 512 << 20  # NCCL's buffers are outside XLA's pool too
_GPU_POOL_SLACK = 256 << 20  # gaps between arrays, and the small ones that no plan lists
_PINNED_REGIONS = 8  # XLA pins in regions that double, and each may end in a tensor-sized gap
# XLA stages each copy under 1 GiB through the pinned pool, and keeps every region that it made.
_LARGEST_STAGED_COPY = 1 << 30

Usage = defaultdict[str, Counter[str]]  # bytes, by pool and then by field of `Memory`


@dataclass(frozen=True)
class Limits:
    """What a plan may not use of the profile's memory."""

    gpu_memory: float | None = None  # the recipe's cap for each GPU
    taken: Mapping[str, int] = field(default_factory=dict)  # of each pool, by other processes
    # The memory of the machine that will run the plan, which may be less than its profile's.
    installed_host_memory: int | None = None


def _weights_and_state(plan: PlacedModel) -> Usage:
    usage: Usage = defaultdict(Counter)
    for tensor in plan.tensors.values():
        for pool, nbytes in tensor.bytes.items():
            usage[pool]["weights"] += nbytes
    for (layer, site), count in Counter(plan.layers_with_state).items():
        for pool in pools_of(site, plan.profile):
            usage[pool]["cache"] += count * plan.state_bytes(layer)
    return usage


def language_model_usage(plan: ModelPlan) -> Usage:
    usage = _weights_and_state(plan)
    for (layer, site), count in Counter(plan.layers_with_state).items():
        for pool in pools_of(site, plan.profile, pinned=True):
            host_pages = plan.capacity.host_cache_pages
            usage[pool]["cache"] += count * host_pages * plan.layer_page_bytes(layer)
    for site in plan.sites:
        scratch = step_scratch_bytes(plan, site)
        for pool in pools_of(site, plan.profile):
            usage[pool]["scratch"] += scratch
    if not plan.kernels.on_gpu:
        per_layer = _COMPILER_BYTES_PER_LAYER[plan.kernels.family]
        usage[HOST]["reserve"] += per_layer * len(plan.model.layers)
    return usage


def projector_usage(plan: ProjectorPlan, parallel: int) -> Usage:
    """For the largest image."""
    usage = _weights_and_state(plan)
    (pool,) = pools_of(plan.site, plan.profile)
    usage[pool]["scratch"] += encoder_scratch_bytes(plan)
    # Each running request may hold an image's embeddings, while one more is being made.
    head = plan.model.head
    features = head.output_size * (1 + len(head.deepstack_layers))
    embedding_bytes = 4 * plan.model.max_image_tokens * features
    usage[HOST]["reserve"] += (parallel + 1) * embedding_bytes + RESERVED_BYTES
    return usage


def count_memory(
    plan: ModelPlan, other_models: Sequence[Usage], limits: Limits
) -> dict[str, Memory]:
    """Every pool of the machine. `other_models` are a draft model and a projector, if any."""
    usage = language_model_usage(plan)
    for other in other_models:
        for pool, amounts in other.items():
            usage[pool].update(amounts)
    if plan.kernels.on_gpu:
        gpu_reserve = _OUTSIDE_GPU_POOL + _GPU_POOL_SLACK
        if plan.split in ("tensor", "expert") or plan.profile.cluster:
            gpu_reserve += _FOR_COLLECTIVES
        for card in range(len(plan.profile.cards)):
            if usage[f"gpu:{card}"]:  # an unused card costs nothing
                usage[f"gpu:{card}"]["reserve"] += gpu_reserve
    for pool in _host_pools(plan):
        usage[pool]["reserve"] += _host_reserve(plan)
    totals = {pool: amounts.total() for pool, amounts in usage.items()}
    sizes = pool_capacities(plan, limits, totals)
    return {pool: Memory(capacity=size, **usage[pool]) for pool, size in sizes.items()}


def excess(memory: Mapping[str, Memory]) -> int:
    """The bytes that do not fit, over all pools."""
    return sum(max(0, pool.total - pool.capacity) for pool in memory.values())


def pool_capacities(plan: ModelPlan, limits: Limits, totals: Mapping[str, int]) -> dict[str, int]:
    """What a plan may use of each pool. `totals` is what it needs of them."""
    profile = plan.profile
    sizes: dict[str, float] = {}
    for card, gpu in enumerate(profile.cards if plan.kernels.backend != CPU else []):
        pool = f"gpu:{card}"
        sizes[pool] = usable_bytes(profile, gpu) - limits.taken.get(pool, 0)
        if limits.gpu_memory:
            sizes[pool] = min(sizes[pool], limits.gpu_memory)
    for pool in _host_pools(plan):
        sizes[pool] = profile.host.memory.value - limits.taken.get(pool, 0)
    if profile.link.kind == "shared" and GPU in sizes:
        # With unified memory, the GPU gets what the host's own needs leave.
        for rank in range(profile.num_hosts):
            gpu_pool = f"gpu:{rank}"
            shared = sizes[host_pool(rank)] - limits.taken.get(gpu_pool, 0)
            sizes[gpu_pool] = max(0, min(sizes[gpu_pool], shared - totals[host_pool(rank)]))
            sizes[host_pool(rank)] = shared - sizes[gpu_pool]
    return {pool: max(0, int(size)) for pool, size in sizes.items()}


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


def pinned_pool_bytes(plan: ModelPlan) -> int:
    """The most that XLA may pin on one host: weights that GPUs read there, and staged copies."""
    sizes = _pinned_sizes(plan)
    return sum(sizes) + _pinned_gaps(sizes) + 2 * _LARGEST_STAGED_COPY


def _pinned_sizes(plan: ModelPlan) -> list[int]:
    return [max(tensor.bytes.values()) for tensor in plan.tensors.values() if tensor.pinned]


def _pinned_gaps(sizes: Sequence[int]) -> int:
    return sum(sorted(sizes)[-_PINNED_REGIONS:]) // 2


def _host_pools(plan: ModelPlan) -> list[str]:
    hosts = 1 if plan.kernels.backend == CPU else plan.profile.num_hosts
    return [host_pool(rank) for rank in range(hosts)]


def _host_reserve(plan: ModelPlan) -> int:
    if not plan.kernels.on_gpu:
        tokenizer = _BYTES_PER_VOCABULARY_TOKEN * plan.model.vocab_size
        return _HOST_RESERVE[plan.kernels.family] + tokenizer
    sizes = (nbytes for tensor in plan.tensors.values() for nbytes in tensor.bytes.values())
    staged_copies = min(2 * _LARGEST_STAGED_COPY, 4 * max(sizes, default=0))
    return _HOST_RESERVE_WITH_GPU + _pinned_gaps(_pinned_sizes(plan)) + staged_copies
