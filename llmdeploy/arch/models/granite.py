"""Granite: Llama, with factors on the embedding, attention, the residual stream and the logits."""

from dataclasses import replace

from llmdeploy.arch.block import Block, Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.embedding import Embedding
from llmdeploy.arch.blocks.lm_head import LmHead
from llmdeploy.arch.blocks.mlp import Mlp, read_mlp
from llmdeploy.arch.blocks.moe import Moe, has_experts, read_moe
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import read_rope
from llmdeploy.arch.settings import Settings


def read_layer(settings: Settings, layer: int) -> Layer:
    # Granite 4's files have the sizes of Mamba-2 even if no layer is one.
    for key in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"):
        settings.integer(f"ssm.{key}", 0)
    return layer_with(read_attention(settings, layer), settings, layer)


def layer_with(mixer: Block, settings: Settings, layer: int) -> Layer:
    feed_forward: Mlp | Moe = read_mlp(settings, layer)
    if has_experts(settings):
        shared_size = settings.integer("expert_shared_feed_forward_length", 0)
        feed_forward = read_moe(settings, layer).with_shared_expert(shared_size)
    residual_scale = settings.number("residual_scale", 0) or 1.0
    return Layer((mixer, feed_forward), residual_scale=residual_scale)


def read_attention(settings: Settings, layer: int) -> Attention:
    heads = read_heads(settings, layer, interleaved_rope=True)
    heads = replace(heads, scale=settings.number("attention.scale", 0) or heads.scale)
    rope = read_rope(settings)
    # Granite's files use this key to say whether the model has RoPE at all.
    return Attention(
        heads=heads, rope=rope if settings.flag("rope.scaling.finetuned", True) else None
    )


def scale_embedding(settings: Settings, embedding: Embedding) -> Embedding:
    return replace(embedding, scale=settings.number("embedding_scale", 0) or 1.0)


def scale_logits(settings: Settings, head: LmHead) -> LmHead:
    return replace(head, logit_scale=1 / (settings.number("logit_scale", 0) or 1.0))


FAMILY = ModelFamily(
    architectures=("granite", "granitemoe"),
    read_layer=read_layer,
    adjust_embedding=scale_embedding,
    adjust_head=scale_logits,
)
