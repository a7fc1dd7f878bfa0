"""Gemma 4: mostly sliding-window attention, sandwich norms, and optionally experts."""

from dataclasses import replace

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.lm_head import LmHead
from llmdeploy.arch.blocks.mlp import GELU, Mlp, read_mlp
from llmdeploy.arch.blocks.moe import has_experts, read_moe
from llmdeploy.arch.blocks.parallel_feed_forward import ParallelFeedForward
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.models.gemma3 import scale_embedding
from llmdeploy.arch.rope import Rope, read_rope
from llmdeploy.arch.settings import Settings


def read_layer(settings: Settings, layer: int) -> Layer:
    return Layer(
        (_read_attention(settings, layer), _read_feed_forward(settings, layer)),
        post_norms=("post_attention_norm", "post_ffw_norm"),
        has_output_scale=True,
    )


def _read_attention(settings: Settings, layer: int) -> Attention:
    # Both kinds of layer are read each time, so that no setting counts as unread.
    heads = read_heads(settings, layer)
    rope = read_rope(settings)
    sliding_heads = replace(
        read_heads(settings, layer, key_suffix="_swa"),
        sliding_window=settings.integer("attention.sliding_window"),
    )
    sliding_rope = Rope(theta=settings.number("rope.freq_base_swa", 1e4), uses_divisors=False)
    if settings.layer_pattern("attention.sliding_window_pattern", default_period=6)[layer]:
        heads = sliding_heads
        rope = sliding_rope
    return Attention(heads=replace(heads, scale=1.0, normed_values=True), rope=rope, qk_norm=True)


def _read_feed_forward(settings: Settings, layer: int) -> Mlp | ParallelFeedForward:
    mlp = replace(read_mlp(settings, layer), activation=GELU)
    if not has_experts(settings):
        return mlp
    moe = read_moe(settings, layer)
    moe = replace(moe, activation=GELU, norm="pre_ffw_norm_2", router_has_norm=True)
    return ParallelFeedForward(mlp=mlp, moe=moe)


def _cap_logits(settings: Settings, head: LmHead) -> LmHead:
    return replace(head, logit_softcap=settings.number("final_logit_softcapping", 30))


FAMILY = ModelFamily(
    architectures=("gemma4",),
    read_layer=read_layer,
    adjust_embedding=scale_embedding,
    adjust_head=_cap_logits,
)
