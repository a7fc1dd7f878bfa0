"""One model of a Plan, with where each of its tensors is held and which kernels compute there."""

from collections import Counter
from dataclasses import dataclass
from typing import ClassVar, Literal

from pydantic import InstanceOf

from llmdeploy.arch.block import Layer
from llmdeploy.arch.config import BlockModel, ModelConfig
from llmdeploy.arch.lora import is_lora
from llmdeploy.arch.state import StateSpec
from llmdeploy.arch.tensors import Weight
from llmdeploy.arch.vision import VisionConfig
from llmdeploy.checkpoint.adapters import Adapter
from llmdeploy.checkpoint.source import Source
from llmdeploy.plans.capacity import Capacity, StepShape
from llmdeploy.plans.sites import CPU, HOST
from llmdeploy.spec.profile import Backend, Profile
from llmdeploy.spec.recipe import KernelFamily, SplitMode, WeightsMode
from llmdeploy.spec.values import StrictModel
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.heads import CACHE_TYPES, PAGE_SIZE, CacheType
from pallas_kernels.lanes import lanes
from pallas_kernels.layout import Layout, packed_shape
from pallas_kernels.tiles import Tile

_ALL_LOGITS_TOKENS = 64  # in the step that gives every token's logits


class Kernels(StrictModel):
    family: KernelFamily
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
        """How these kernels want a matrix of that type repacked."""
        weight_format = FORMATS[type_name]
        return fragments(weight_format) if self.family == "pallas" else lanes(weight_format)

    def packed_shape(self, matrix: Weight, type_name: str) -> tuple[int, ...]:
        """The shape of the int32 array that holds the matrix. Planner and loader both use this."""
        return packed_shape(self.layout(type_name), matrix.matrix_shape(type_name))


@dataclass(frozen=True)
class PlacedTensor:
    type: str
    shape: tuple[int, ...]
    site: str
    pinned: bool  # it stays in host memory, which the site's GPUs read over the link
    bytes: dict[str, int]  # in each pool; empty if the tensor is never loaded

    @property
    def place(self) -> str:
        """As a placement rule would name it."""
        return HOST if self.pinned else self.site

    @property
    def total_bytes(self) -> int:
        return sum(self.bytes.values())


class PlacedModel(StrictModel):
    """What the planner counts and the loader allocates, for any model of blocks."""

    # Whether a tensor's planned type may differ from the file's. If not, the file is converted.
    quantizes_on_load: ClassVar[bool] = False

    source: Source
    adapters: tuple[Adapter, ...] = ()
    weights: WeightsMode = "stored"
    profile: Profile
    kernels: Kernels
    model: InstanceOf[BlockModel]
    tensors: dict[str, PlacedTensor]  # every tensor of the file in its order, then the adapters'
    layer_sites: tuple[str, ...]  # where each layer attends, and keeps its state

    def kernels_at(self, site: str) -> Kernels:
        return self.kernels

    @property
    def model_tensors(self) -> dict[str, PlacedTensor]:
        """Those of the model's own file."""
        return {name: tensor for name, tensor in self.tensors.items() if not is_lora(name)}

    @property
    def sites(self) -> list[str]:
        return sorted({tensor.site for tensor in self.tensors.values() if tensor.bytes})

    @property
    def kv_cache_type(self) -> CacheType:
        raise NotImplementedError

    @property
    def layers_with_state(self) -> list[tuple[Layer, str]]:
        """Each layer whose state is allocated, with its site."""
        return list(zip(self.model.layers, self.layer_sites, strict=True))

    def state_specs(self, layer: Layer) -> list[dict[str, StateSpec]]:
        """For each of the layer's blocks."""
        return [block.state(self.kv_cache_type, draft_tokens=0) for block in layer.blocks]

    def state_entries(self, spec: StateSpec) -> int:
        raise NotImplementedError

    def state_bytes(self, layer: Layer) -> int:
        """On each device of the layer's site."""
        return sum(self.state_entries(spec) * spec.nbytes for spec in self._all_specs(layer))

    def _all_specs(self, layer: Layer) -> list[StateSpec]:
        return [spec for block in self.state_specs(layer) for spec in block.values()]


class ModelPlan(PlacedModel):
    """A language model: the one that is served, or a draft model."""

    model: InstanceOf[ModelConfig]
    cpu_kernels: Kernels  # for what a plan with GPUs leaves to the CPU
    capacity: Capacity
    split: SplitMode | None

    def kernels_at(self, site: str) -> Kernels:
        return self.cpu_kernels if site == CPU else self.kernels

    @property
    def kv_cache_type(self) -> CacheType:
        return CACHE_TYPES[self.capacity.cache_type]

    def state_specs(self, layer: Layer) -> list[dict[str, StateSpec]]:
        draft_tokens = self.capacity.draft_tokens
        return [block.state(self.kv_cache_type, draft_tokens) for block in layer.blocks]

    def state_entries(self, spec: StateSpec) -> int:
        return self.capacity.state_entries(spec)

    @property
    def state_owners(self) -> list[int]:
        """For each layer, the layer whose state it writes.

        A pooled text passes through the model in one step, so layers can take turns at one cache.
        """
        if not self.model.pooling_head:
            return list(range(len(self.model.layers)))
        pairs = zip(self.model.layers, self.layer_sites, strict=True)
        kinds = [(self.state_specs(layer), site) for layer, site in pairs]
        return [kinds.index(kind) for kind in kinds]

    @property
    def layers_with_state(self) -> list[tuple[Layer, str]]:
        owners = dict.fromkeys(self.state_owners)
        return [(self.model.layers[i], self.layer_sites[i]) for i in owners]

    def layer_page_bytes(self, layer: Layer) -> int:
        """The layer's part of one page of the pool, on each device of its site."""
        return sum(spec.nbytes for spec in self._all_specs(layer) if spec.in_pool)

    @property
    def page_bytes(self) -> int:
        layers = Counter(self.model.layers)
        return sum(count * self.layer_page_bytes(layer) for layer, count in layers.items())

    @property
    def checkpoint_pages(self) -> int:
        """The pages of the pool that one state checkpoint takes; 0 if the model saves none."""
        nbytes = sum(
            count * self.capacity.checkpoint_entries(spec) * spec.nbytes
            for layer, count in Counter(self.model.layers).items()
            for spec in self._all_specs(layer)
            if not spec.in_pool
        )
        return ceil_div(nbytes, self.page_bytes) if self.page_bytes else 0

    @property
    def embedding_site(self) -> str:
        return self.tensors[self.model.embedding.anchor].site

    @property
    def head_site(self) -> str:
        return self.tensors[self.model.head.anchor].site

    @property
    def step_shapes(self) -> list[StepShape]:
        """The steps that are compiled at start-up."""
        shapes = list(self.capacity.steps)
        if self.model.has_mtp_layer:
            for size in sorted({shape.sequences for shape in shapes}):
                shapes.append(StepShape(tokens=size, sequences=size, logit_rows=size, mtp=True))
        return shapes

    @property
    def all_logits_shape(self) -> StepShape:
        """A step that gives the logits of every token. It is compiled when first used."""
        tokens = min(_ALL_LOGITS_TOKENS, self.capacity.steps[-1].tokens)
        return StepShape(tokens=tokens, sequences=1, logit_rows=tokens)

    @property
    def async_scheduling(self) -> bool:
        """Whether a step can be queued behind one whose tokens the host has not seen."""
        return self.kernels.on_gpu and not self.split and len(self.sites) == 1

    @property
    def lowers_in_workers(self) -> bool:
        """CPU steps are quick to lower, and there a worker's memory would be the model's loss."""
        return self.kernels.on_gpu


class ProjectorPlan(PlacedModel):
    """A vision encoder. It runs whole at one site, and `kernels` are that site's."""

    quantizes_on_load = True

    model: InstanceOf[VisionConfig]
    site: str
    chunk_patches: int  # that are computed at once
    cache_type: str

    @property
    def kv_cache_type(self) -> CacheType:
        return CACHE_TYPES[self.cache_type]

    @property
    def layers_with_state(self) -> list[tuple[Layer, str]]:
        """An image passes through one layer at a time, so all layers use the first's KV cache."""
        return [(self.model.layers[0], self.site)]

    def state_entries(self, spec: StateSpec) -> int:
        return ceil_div(self.model.max_patches, PAGE_SIZE)
