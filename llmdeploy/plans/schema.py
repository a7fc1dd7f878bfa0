"""The JSON of a saved plan, format 2. `plan --json` prints the same.

These names are public, and users have files that hold them. `serialization.py` translates them to
and from the inner classes, which are free to change. Here a new key needs a default; any other
change needs a new format, and a migration.

A model is saved as its GGUF metadata and its tensors, never as blocks. So a new architecture or
block changes nothing here. `profile`, `serving` and `tiles` have the keys of profiles and recipes.
"""

import operator
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from llmdeploy.spec.profile import Backend, Profile
from llmdeploy.spec.recipe import (
    KernelFamily,
    ServingInterface,
    SpeculationType,
    SplitMode,
    WeightsMode,
)
from llmdeploy.spec.values import StrictModel
from pallas_kernels.tiles import Tile

PLAN_FORMAT = 2
Site = Annotated[str, Field(pattern=r"^(cpu|gpus|gpu:\d+)$")]
CacheTypeName = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]


class SavedSource(StrictModel):
    location: str  # a folder, or hf://owner/repository
    commit: str | None
    file: str | None  # a GGUF file or an adapter in it; None for a model in safetensors
    convert: bool  # whether a GGUF file has to be made first
    mix: str | None  # the quantization that is made


class SavedAdapter(StrictModel):
    source: SavedSource
    scale: float


class SavedKernels(StrictModel):
    family: KernelFamily
    backend: Backend | Literal["cpu"]
    target: str
    threads: PositiveInt
    decode_threads: NonNegativeInt
    processors: NonNegativeInt
    tiles: dict[str, Tile]
    dequantized_bytes: NonNegativeInt


class SavedStep(StrictModel):
    tokens: PositiveInt
    sequences: PositiveInt
    logit_rows: PositiveInt
    images: bool


class SavedCapacity(StrictModel):
    context: PositiveInt
    parallel: PositiveInt
    cache_tokens: PositiveInt
    cache_type: CacheTypeName
    prefix_cache: bool
    draft_tokens: NonNegativeInt
    bidirectional_image_tokens: NonNegativeInt
    steps: list[SavedStep] = Field(min_length=1)
    spare_pages: NonNegativeInt = 0
    host_cache_tokens: NonNegativeInt = 0


class SavedTensor(StrictModel):
    type: str
    shape: list[NonNegativeInt] = Field(min_length=1)
    site: Site
    pinned: bool
    bytes: dict[str, NonNegativeInt]


class SavedModel(StrictModel):
    metadata: dict[str, Any]  # the GGUF keys that describe the architecture
    mtp_layer: bool  # whether the layer for multi-token prediction is loaded
    sharded: list[str]  # the output matrix of each block that is split among GPUs


class SavedModelPlan(StrictModel):
    source: SavedSource
    adapters: list[SavedAdapter] = Field([], exclude_if=operator.not_)
    weights: WeightsMode
    kernels: SavedKernels
    cpu_kernels: SavedKernels
    capacity: SavedCapacity
    split: SplitMode | None
    model: SavedModel
    layer_sites: list[Site]
    tensors: dict[str, SavedTensor]


class SavedProjector(StrictModel):
    source: SavedSource
    metadata: dict[str, Any]
    site: Site
    kernels: SavedKernels
    max_image_tokens: PositiveInt
    head_dim_multiple: PositiveInt
    chunk_patches: PositiveInt
    cache_type: CacheTypeName
    tensors: dict[str, SavedTensor]


class SavedMemory(StrictModel):
    capacity: int
    weights: int
    cache: int
    scratch: int
    reserve: int


class SavedRule(StrictModel):
    rule: str
    to: str
    tensors: int
    bytes: int


class SavedSpeed(StrictModel):
    prompt: int
    depth: int
    streams: int
    prefill_tps: float
    decode_tps: float
    prefill_bottleneck: str
    bottleneck: str


class SavedPrediction(SavedSpeed):
    others: list[SavedSpeed]
    assumed: list[str]


class SavedSummary(StrictModel):
    format: Literal[2]
    name: str
    default_name: bool
    fits: bool
    memory: dict[str, SavedMemory]
    predicted: SavedPrediction
    rules: list[SavedRule]
    remedies: list[str]
    notices: list[str]
    profile: Profile
    profile_commits: dict[str, str]
    serving: ServingInterface
    speculation: SpeculationType | None
    digests: dict[str, str]


class SavedPlan(SavedModelPlan, SavedSummary):
    """The summary's keys come first in the file, ahead of the long lists of tensors."""

    draft: SavedModelPlan | None
    projector: SavedProjector | None
