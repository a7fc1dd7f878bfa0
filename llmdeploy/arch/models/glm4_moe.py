"""GLM-4.5 to 4.7: attention with partial RoPE, a few dense layers, then DeepSeek's experts."""

from dataclasses import replace

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.mlp import read_mlp
from llmdeploy.arch.blocks.moe import read_scored_moe
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import read_rope
from llmdeploy.arch.settings import Settings

_FEED_FORWARD_NORM = "post_attention_norm"


def read_layer(settings: Settings, layer: int) -> Layer:
    if settings.value("rope.dimension_sections", []):
        raise settings.refusal("GLM-4.5V's M-RoPE is not supported")
    attention = Attention(
        heads=read_heads(settings, layer),
        rope=read_rope(settings),
        qk_norm=f"blk.{layer}.attn_q_norm.weight" in settings.header.tensors,
    )
    moe = replace(read_scored_moe(settings, layer), norm=_FEED_FORWARD_NORM)
    shared_size = moe.intermediate_size * settings.integer("expert_shared_count", 0)
    if layer < settings.integer("leading_dense_block_count", 0):
        return Layer((attention, replace(read_mlp(settings, layer), norm=_FEED_FORWARD_NORM)))
    return Layer((attention, moe.with_shared_expert(shared_size)))


FAMILY = ModelFamily(architectures=("glm4moe",), read_layer=read_layer)
