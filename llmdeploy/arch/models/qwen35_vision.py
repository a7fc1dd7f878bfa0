"""The vision encoder of Qwen3-VL, Qwen3.5 and 3.6."""

import math

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.mlp import GELU, Mlp
from llmdeploy.arch.blocks.patch_embedding import InterpolatedPatchEmbedding
from llmdeploy.arch.blocks.patch_merger import MlpPatchMerger
from llmdeploy.arch.blocks.vision_attention import VisionAttention
from llmdeploy.arch.vision import VisionFamily, VisionSettings


def read_layer(settings: VisionSettings) -> Layer:
    attention = VisionAttention(
        num_heads=settings.num_heads,
        head_dim=settings.head_dim,
        head_dim_multiple=settings.head_dim_multiple,
        scale=settings.head_dim**-0.5,
        rope_theta=1e4,
        fused_qkv=True,
        layer_norm=True,
    )
    mlp = Mlp(
        intermediate_size=settings.integer("feed_forward_length"),
        activation=GELU,
        gated=False,
        norm="ln2",
        layer_norm=True,
    )
    return Layer((attention, mlp))


def read_embedding(settings: VisionSettings) -> InterpolatedPatchEmbedding:
    return InterpolatedPatchEmbedding(
        patch_size=settings.integer("patch_size"),
        image_mean=settings.colours("image_mean"),
        image_std=settings.colours("image_std", positive=True),
        table_side=math.isqrt(settings.position_table_rows()),
    )


FAMILY = VisionFamily(
    projector_type="qwen3vl_merger",
    language_models=("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe"),
    read_embedding=read_embedding,
    read_layer=read_layer,
    merger=MlpPatchMerger,
    merge_size=2,
    min_image_tokens=8,
    default_max_image_tokens=4096,
    markers=("<|vision_start|>", "<|vision_end|>"),
    rounds_half_to_even=True,
)
