"""A vision encoder as data. GGUF keeps it in a file of its own: the projector, or mmproj."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.patch_embedding import POSITION_TABLE, PatchEmbedding
from llmdeploy.arch.blocks.patch_merger import PatchMerger
from llmdeploy.arch.config import BlockModel
from llmdeploy.arch.settings import MAX_LAYERS, Metadata
from llmdeploy.checkpoint.header import Header


class VisionSettings(Metadata):
    def __init__(self, header: Header, head_dim_multiple: int) -> None:
        super().__init__(header, prefix="clip.vision.")
        self.head_dim_multiple = head_dim_multiple
        self.hidden_size = self.integer("embedding_length")
        self.num_heads = self.integer("attention.head_count")
        self.head_dim = self.hidden_size // self.num_heads
        self.num_layers = self.integer("block_count")
        if self.num_layers > MAX_LAYERS:
            raise self.refusal(f"it has {self.num_layers} layers, and the limit is {MAX_LAYERS}")
        if self.hidden_size % (4 * self.num_heads):  # RoPE has pairs for each of two axes
            raise self.refusal(f"its {self.num_heads} heads are no multiples of 4 in size")
        if header.metadata.get("clip.use_silu"):
            raise self.refusal("the setting clip.use_silu is not supported")

    def colours(self, key: str, *, positive: bool = False) -> tuple[float, ...]:
        """A number for each of red, green and blue."""
        values = self.value(key)
        lowest = 0 if positive else -math.inf
        if not isinstance(values, list) or len(values) != 3:
            raise self.refusal(f"{key} must be three numbers")
        if not all(isinstance(x, int | float) and lowest < x < math.inf for x in values):
            raise self.refusal(f"{key} cannot be {values!r:.60}")
        return tuple(map(float, values))

    def position_table_rows(self) -> int:
        table = self.header.tensors.get(POSITION_TABLE)
        if table is None or len(table.shape) < 2:
            raise self.refusal(f"the tensor {POSITION_TABLE} is missing or wrong")
        return table.shape[-2]


@dataclass(frozen=True, kw_only=True)
class VisionFamily:
    """What a file in `arch/models/` provides for a family of vision encoders."""

    projector_type: str  # as GGUF names it
    language_models: tuple[str, ...]  # the architectures that take its output
    read_embedding: Callable[[VisionSettings], PatchEmbedding]
    read_layer: Callable[[VisionSettings], Layer]  # whose first block is a VisionAttention
    merger: type[PatchMerger]
    merge_size: int  # patches along one side of a token
    min_image_tokens: int
    default_max_image_tokens: int
    markers: tuple[str, str]  # the tokens before and after an image in a prompt
    # In the language model's sliding-window layers, an image's tokens all attend to each other.
    bidirectional: bool = False
    rounds_half_to_even: bool = False  # when an image's size is rounded to whole tokens


@dataclass(frozen=True, kw_only=True)
class VisionConfig(BlockModel):
    layer_name = "v.blk"

    family: VisionFamily
    embedding: PatchEmbedding
    head: PatchMerger
    max_image_tokens: int
    head_dim_multiple: int

    @property
    def max_patches(self) -> int:
        return self.max_image_tokens * self.head.patches_per_token

    @property
    def token_side(self) -> int:
        """The side, in pixels, of the square that one token covers."""
        return self.embedding.patch_size * self.head.merge_size

    def token_grid(self, width: int, height: int) -> tuple[int, int]:
        """An image's columns and rows of tokens: near its own size, and within the limits."""
        sides = (width / self.token_side, height / self.token_side)
        area = math.prod(sides)
        max_tokens = self.max_image_tokens
        min_tokens = min(self.family.min_image_tokens, max_tokens)
        if self.family.rounds_half_to_even:
            grid = [max(1, round(side)) for side in sides]
        else:
            grid = [max(1, math.floor(side + 0.5)) for side in sides]
        if math.prod(grid) < min_tokens:
            grid = [math.ceil(side * math.sqrt(min_tokens / area)) for side in sides]
        if math.prod(grid) > max_tokens:
            shrunk = [math.floor(side * math.sqrt(max_tokens / area)) for side in sides]
            grid = [min(max_tokens, max(1, side)) for side in shrunk]
        return grid[0], grid[1]
