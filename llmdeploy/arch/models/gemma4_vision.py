"""The vision encoder of Gemma 4."""

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.mlp import GELU, Mlp
from llmdeploy.arch.blocks.patch_embedding import AxialPatchEmbedding
from llmdeploy.arch.blocks.patch_merger import PoolingPatchMerger
from llmdeploy.arch.blocks.vision_attention import VisionAttention
from llmdeploy.arch.vision import VisionFamily, VisionSettings


def read_layer(settings: VisionSettings) -> Layer:
    attention = VisionAttention(
        num_heads=settings.num_heads,
        head_dim=settings.head_dim,
        head_dim_multiple=settings.head_dim_multiple,
        scale=1.0,
        rope_theta=100.0,
        qkv_norm=True,
        rotates_halves_apart=True,
    )
    mlp = Mlp(
        intermediate_size=settings.integer("feed_forward_length"), activation=GELU, norm="ln2"
    )
    return Layer((attention, mlp), post_norms=("attn_post_norm", "ffn_post_norm"))


def read_embedding(settings: VisionSettings) -> AxialPatchEmbedding:
    return AxialPatchEmbedding(
        patch_size=settings.integer("patch_size"),
        image_mean=settings.colours("image_mean"),
        image_std=settings.colours("image_std", positive=True),
        table_side=settings.position_table_rows(),
    )


FAMILY = VisionFamily(
    projector_type="gemma4v",
    language_models=("gemma4",),
    read_embedding=read_embedding,
    read_layer=read_layer,
    merger=PoolingPatchMerger,
    merge_size=3,
    min_image_tokens=70,
    default_max_image_tokens=280,
    markers=("<|image>", "<image|>"),
    bidirectional=True,
)
