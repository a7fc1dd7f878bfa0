"""The Plan: frozen, serializable, and all that the engine is told."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from llmdeploy.arch.config import DeltaNet, Layer, ModelConfig
from llmdeploy.arch.vision import QWEN, VisionConfig
from llmdeploy.checkpoint.source import Source
from llmdeploy.spec.profile import Backend, Profile
from llmdeploy.spec.recipe import Family, Interface, Speculation, Split, Weights
from llmdeploy.spec.values import Strict
from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.heads import CACHE_TYPES, PAGE_SIZE, CacheType, Heads
from pallas_kernels.lanes import lanes
from pallas_kernels.layout import Layout
from pallas_kernels.tiles import Tile

# A site computes: the CPU, one GPU, or all GPUs together. A pool is memory: a host's, or a GPU's.
CPU, GPU, ALL_GPUS = "cpu", "gpu:0", "gpus"
HOST = "host"
PLAN_FORMAT = 1


def cards_of(site: str, profile: Profile) -> range:
    if site == CPU:
        return range(0)
    number = site.partition(":")[2]
    return range(int(number), int(number) + 1) if number else range(len(profile.cards))


def host_pool(rank: int) -> str:
    return f"{HOST}:{rank}" if rank else HOST


def pools_of(site: str, profile: Profile, pinned: bool = False) -> list[str]:
    """Where each device of a site holds its data."""
    cards = cards_of(site, profile)
    return [host_pool(profile.host_of(n)) if pinned else f"gpu:{n}" for n in cards] or [HOST]


class Kernels(Strict):
    family: Family
    backend: Backend | Literal["cpu"]
    target: str  # an instruction set, or a GPU architecture
    threads: int  # on the host
    decode_threads: int = 0  # for steps of few tokens; 0 for all
    processors: int = 0  # of the GPU
    tiles: dict[str, Tile] = {}
    dequantized_bytes: int = 0  # that the scratch holds for the GEMM route of the Pallas kernels

    @property
    def on_gpu(self) -> bool:
        return self.backend in ("cuda", "rocm")

    def layout(self, type_name: str) -> Layout:
        return (fragments if self.family == "pallas" else lanes)(FORMATS[type_name])


class StepShape(Strict):
    """A size that the step is compiled for. A batch is padded to the first that holds it."""

    tokens: int
    sequences: int
    logit_rows: int  # tokens whose logits it gives
    image_embed_dim: int = 0  # the model's width, if the batch can carry images' embeddings
    mtp: bool = False  # it runs only the model's own drafting layer


class Capacity(Strict):
    context: int
    parallel: int
    cache_tokens: int
    cache_type: str
    steps: tuple[StepShape, ...]
    prefix_cache: bool = False
    image_span: int = 0  # if an image's tokens see each other, the most that one has
    draft_tokens: int = 0  # the most guesses that a step checks for one request

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.context // PAGE_SIZE)

    @property
    def pool_pages(self) -> int:
        """Pages are never split, so the default pool rounds up for each request."""
        whole, rest = divmod(self.cache_tokens, self.context)
        return whole * self.pages_per_sequence + -(-rest // PAGE_SIZE)

    @property
    def state_checkpoints(self) -> int:
        """Spare slots, in which the prefix cache keeps what rings and recurrent layers held."""
        return max(2, -(-self.parallel // 2)) * self.prefix_cache

    def ring_pages(self, heads: Heads) -> int:
        """A sliding-window layer gives each request a ring that holds a window and one step."""
        span = heads.sliding_window - 1 + self.steps[-1].tokens
        return min(-(-span // PAGE_SIZE) + 1, self.pages_per_sequence)

    def checkpoint_pages(self, heads: Heads) -> int:
        """A window, and a page more so that a request can resume a little earlier."""
        return min(-(-heads.sliding_window // PAGE_SIZE) + 2, self.ring_pages(heads))

    def state_shapes(self, layer: Layer) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each array that a layer keeps between steps."""
        slots, drafts = self.parallel + self.state_checkpoints, self.draft_tokens
        if isinstance(mixer := layer.mixer, DeltaNet):
            delta = mixer.delta
            floats = {
                "history": (mixer.taps - 1 + drafts, delta.conv_dim),
                "matrices": (delta.num_v_heads, delta.head_dim, delta.head_dim),
                "pending": (drafts, delta.conv_dim + 2 * delta.num_v_heads),
            }
            return {name: ((slots, *s), "float32") for name, s in floats.items() if all(s)}
        heads, pages = mixer.heads, self.pool_pages
        if heads.sliding_window:
            pages = self.ring_pages(heads) * self.parallel
            pages += self.checkpoint_pages(heads) * self.state_checkpoints
        shapes = heads.page_shapes(CACHE_TYPES[self.cache_type])
        arrays = {name: ((pages, *shape), dtype) for name, (shape, dtype) in shapes.items()}
        hidden = {"hidden": ((slots, drafts + 2, layer.drafts_from), "float32")}
        return arrays | hidden if layer.drafts_from else arrays

    def state_bytes(self, layer: Layer) -> int:
        sizes = {"float32": 4, "int8": 1}
        return sum(
            math.prod(shape) * sizes.get(dtype, 2)
            for shape, dtype in self.state_shapes(layer).values()
        )


class Memory(Strict):
    capacity: int
    weights: int = 0
    cache: int = 0
    scratch: int = 0
    reserve: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.scratch + self.reserve


@dataclass(frozen=True)
class PlacedTensor:
    type: str
    shape: tuple[int, ...]
    site: str
    pinned: bool  # in host memory, which the site's GPUs read over the link
    bytes: dict[str, int]  # in each pool; empty if the tensor is never loaded

    @property
    def place(self) -> str:
        """As a rule would name it."""
        return HOST if self.pinned else self.site


class Caught(Strict):
    rule: str
    to: str
    tensors: int
    bytes: int


class Speed(Strict):
    prompt: int
    depth: int
    streams: int
    prefill_tps: float
    decode_tps: float  # of all streams together
    prefill_bottleneck: str
    bottleneck: str  # of decoding


class Prediction(Speed):
    others: tuple[Speed, ...]  # at depth, and with several streams
    assumed: tuple[str, ...]  # the figures behind it that nobody has measured or published


class ModelPlan(Strict):
    """A model, and where each part of it is held and computed."""

    source: Source
    weights: Weights
    profile: Profile
    kernels: Kernels
    cpu_kernels: Kernels  # for what a plan with GPUs leaves to the CPU
    capacity: Capacity
    split: Split | None
    model: ModelConfig
    layer_sites: tuple[str, ...]  # of each layer's mixer and cache
    tensors: dict[str, PlacedTensor]

    def kernels_at(self, site: str) -> Kernels:
        return self.cpu_kernels if site == CPU else self.kernels

    @property
    def sites(self) -> list[str]:
        return sorted({tensor.site for tensor in self.tensors.values() if tensor.bytes})

    @property
    def async_scheduling(self) -> bool:
        """Whether a step can be queued behind one whose tokens the host has not seen."""
        return self.kernels.on_gpu and not self.split and len(self.sites) == 1

    @property
    def head_site(self) -> str:
        return self.tensors[self.model.head].site


class ProjectorPlan(Strict):
    source: Source
    vision: VisionConfig
    site: str
    kernels: Kernels
    chunk: int  # patches that are encoded at once
    exact: bool  # its cache is float32
    tensors: dict[str, PlacedTensor]

    @property
    def patches(self) -> int:
        return self.vision.max_image_tokens * self.vision.family.merge**2

    @property
    def heads(self) -> Heads:
        """Padded with zeros to a size that the kernels take."""
        vision, multiple = self.vision, 64 if self.kernels.family == "pallas" else 16
        size = vision.width // vision.heads
        scale = size**-0.5 if vision.kind == QWEN else 1.0
        return Heads(vision.heads, vision.heads, size + -size % multiple, scale, size, False)

    @property
    def cache_type(self) -> CacheType:
        return CACHE_TYPES["f32" if self.exact else "f16"]

    @property
    def cache_shape(self) -> tuple[tuple[int, ...], str]:
        shape, dtype = self.heads.page_shapes(self.cache_type)["data"]
        return (-(-self.patches // PAGE_SIZE), *shape), dtype

    @staticmethod
    def matrix_shape(shape: tuple[int, ...], type_name: str) -> tuple[int, int]:
        columns = math.prod(shape[1:])
        return shape[0], columns + -columns % FORMATS[type_name].block


class Plan(ModelPlan):
    format: int = PLAN_FORMAT
    name: str
    default_name: bool = False  # the recipe states none, so it is the file's stem
    fits: bool
    memory: dict[str, Memory]
    predicted: Prediction
    rules: tuple[Caught, ...]
    remedies: tuple[str, ...]  # settings, each of which would make it fit
    notices: tuple[str, ...]
    profile_commits: dict[str, str]
    serving: Interface
    speculation: Speculation | None
    draft: ModelPlan | None
    projector: ProjectorPlan | None
    digests: dict[str, str] = {}  # of the model's files on this machine, in a saved plan

    @property
    def sources(self) -> list[Source]:
        return [each.source for each in (self, self.draft, self.projector) if each]

    def shortfall(self) -> str:
        pools = "; ".join(
            f"{device} needs {format_bytes(pool.total)} and has {format_bytes(pool.capacity)}, "
            f"{format_bytes(pool.total - pool.capacity)} too little"
            for device, pool in self.memory.items()
            if pool.total > pool.capacity
        )
        advice = "No context, cache type or number of streams would fit. Try smaller weights."
        if self.remedies:
            advice = "Any one of these would fit:" + "".join(f"\n  {r}" for r in self.remedies)
        return f"{self.name} does not fit: {pools}.\n{advice}"


def format_bytes(count: float) -> str:
    if count >= 1000 << 20:
        return f"{count / 2**30:.2f} GiB"
    return f"{count / 2**20:.0f} MiB" if count >= 10 << 20 else f"{count / 2**10:,.0f} KiB"
