"""Gemma 3: mostly sliding-window attention, and sandwich norms."""

import math
from dataclasses import replace

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.embedding import Embedding
from llmdeploy.arch.blocks.lm_head import LmHead
from llmdeploy.arch.blocks.mlp import GELU, read_mlp
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import Rope, read_rope
from llmdeploy.arch.settings import Settings

_LAYERS_OF_27B = 62


def read_layer(settings: Settings, layer: int) -> Layer:
    return layer_with(read_attention(settings, layer), settings, layer)


def layer_with(attention: Attention, settings: Settings, layer: int) -> Layer:
    mlp = replace(read_mlp(settings, layer), activation=GELU)
    return Layer((attention, mlp), post_norms=("post_attention_norm", "post_ffw_norm"))


def read_attention(settings: Settings, layer: int) -> Attention:
    heads = read_heads(settings, layer)
    if settings.num_layers == _LAYERS_OF_27B:  # its files do not state its query_pre_attn_scalar
        heads = replace(heads, scale=(settings.hidden_size // heads.num_heads) ** -0.5)
    heads = replace(heads, scale=settings.number("attention.scale", 0) or heads.scale)
    rope = read_rope(settings)
    sliding_window = settings.integer("attention.sliding_window", 0)
    sliding_rope = read_sliding_rope(settings)
    is_sliding = settings.layer_pattern("attention.sliding_window_pattern", default_period=6)
    if sliding_window and is_sliding[layer]:
        heads = replace(heads, sliding_window=sliding_window)
        rope = sliding_rope
    return Attention(heads=heads, rope=rope, qk_norm=True)


def read_sliding_rope(settings: Settings) -> Rope:
    """Sliding-window layers have their own theta, and no scaling."""
    return Rope(theta=settings.number("rope.freq_base_swa", 1e4), uses_divisors=False)


def scale_embedding(settings: Settings, embedding: Embedding) -> Embedding:
    return replace(embedding, scale=math.sqrt(settings.hidden_size))


def _cap_logits(settings: Settings, head: LmHead) -> LmHead:
    return replace(head, logit_softcap=settings.number("final_logit_softcapping", 0))


FAMILY = ModelFamily(
    architectures=("gemma3",),
    read_layer=read_layer,
    adjust_embedding=scale_embedding,
    adjust_head=_cap_logits,
)
