"""The Plan: frozen, serializable, and all that the engine is told."""

from __future__ import annotations

import math
from typing import Literal

from llmdeploy.checkpoint.source import Source
from llmdeploy.models.description import DeltaNet, Description, Layer
from llmdeploy.spec.profile import Profile
from llmdeploy.spec.recipe import Family, Mode, Sampling, Weights
from llmdeploy.spec.values import Strict
from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.heads import CACHE_TYPES, PAGE, Heads
from pallas_kernels.lanes import lanes
from pallas_kernels.layout import Layout
from pallas_kernels.tiles import Tile

HOST, GPU = "host", "gpu:0"


class Kernels(Strict):
    family: Family
    backend: Literal["cpu", "cuda", "rocm"]
    target: str  # an instruction set, or a GPU architecture
    threads: int  # on the host
    processors: int = 0  # of the GPU
    tiles: dict[str, Tile] = {}

    @property
    def device(self) -> str:
        return HOST if self.backend == "cpu" else GPU

    def layout(self, type_name: str) -> Layout:
        return (fragments if self.family == "pallas" else lanes)(FORMATS[type_name])


class StepShape(Strict):
    """A size that the step is compiled for. A batch is padded to the first that holds it."""

    tokens: int
    sequences: int


class Capacity(Strict):
    context: int
    parallel: int
    cache_tokens: int
    cache_type: str
    steps: tuple[StepShape, ...]

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.context // PAGE)

    @property
    def pool_pages(self) -> int:
        """Pages are never split, so the default pool rounds up for each request."""
        whole, rest = divmod(self.cache_tokens, self.context)
        return whole * self.pages_per_sequence + -(-rest // PAGE)

    def ring_pages(self, heads: Heads) -> int:
        """A sliding-window layer gives each request a ring that holds a window and one step."""
        span = heads.window - 1 + self.steps[-1].tokens
        return min(-(-span // PAGE) + 1, self.pages_per_sequence)

    def state_shapes(self, layer: Layer) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each array that a layer keeps between steps."""
        if isinstance(mixer := layer.mixer, DeltaNet):
            delta, slots = mixer.delta, self.parallel
            return {
                "history": ((slots, mixer.taps - 1, delta.channels), "float32"),
                "matrices": ((slots, delta.values, delta.size, delta.size), "float32"),
            }
        heads = mixer.heads
        pages = self.ring_pages(heads) * self.parallel if heads.window else self.pool_pages
        shapes = heads.page_shapes(CACHE_TYPES[self.cache_type])
        return {name: ((pages, *shape), dtype) for name, (shape, dtype) in shapes.items()}

    def state_bytes(self, layer: Layer) -> int:
        sizes = {"float32": 4, "int8": 1}
        return sum(
            math.prod(shape) * sizes.get(dtype, 2)
            for shape, dtype in self.state_shapes(layer).values()
        )


class Interface(Strict):
    mode: Mode
    host: str
    port: int
    api_key_env: str | None
    sampling: Sampling


class Memory(Strict):
    capacity: int
    weights: int = 0
    cache: int = 0
    scratch: int = 0
    reserve: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.scratch + self.reserve


class PlacedTensor(Strict):
    type: str
    shape: tuple[int, ...]
    bytes: dict[str, int]


class Prediction(Strict):
    prefill_tps: float
    decode_tps: float
    bottleneck: str
    assumed: tuple[str, ...]  # the figures behind it that nobody has measured or published


class Plan(Strict):
    name: str
    fits: bool
    memory: dict[str, Memory]
    predicted: Prediction
    notices: tuple[str, ...]
    source: Source
    weights: Weights
    profile: Profile
    kernels: Kernels
    capacity: Capacity
    serving: Interface
    model: Description
    tensors: dict[str, PlacedTensor]

    def shortfall(self) -> str:
        return "; ".join(
            f"{device} needs {format_bytes(pool.total)} and has {format_bytes(pool.capacity)}, "
            f"{format_bytes(pool.total - pool.capacity)} too little"
            for device, pool in self.memory.items()
            if pool.total > pool.capacity
        )


def format_bytes(count: float) -> str:
    if count >= 1000 << 20:
        return f"{count / 2**30:.2f} GiB"
    return f"{count / 2**20:.0f} MiB" if count >= 10 << 20 else f"{count / 2**10:,.0f} KiB"
