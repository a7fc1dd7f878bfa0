"""LFM2 and LFM2-MoE: gated short convolutions, with attention in a few layers."""

from dataclasses import replace

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.lm_head import LmHead
from llmdeploy.arch.blocks.mlp import Mlp, read_mlp
from llmdeploy.arch.blocks.moe import Moe, has_experts, read_scored_moe
from llmdeploy.arch.blocks.recurrent import has_kv_heads, read_conv_kernel_size
from llmdeploy.arch.blocks.short_conv import ShortConv
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import read_rope
from llmdeploy.arch.settings import Settings


def read_layer(settings: Settings, layer: int) -> Layer:
    feed_forward = _read_feed_forward(settings, layer)
    if not has_kv_heads(settings, layer):
        kernel_size = read_conv_kernel_size(settings, "shortconv.l_cache")
        convolution = ShortConv(channels=settings.hidden_size, kernel_size=kernel_size)
        return Layer((convolution, feed_forward))
    window = settings.integer("attention.sliding_window", 0)
    heads = replace(read_heads(settings, layer), sliding_window=window)
    return Layer((Attention(heads=heads, rope=read_rope(settings), qk_norm=True), feed_forward))


def _read_feed_forward(settings: Settings, layer: int) -> Mlp | Moe:
    if has_experts(settings) and layer >= settings.integer("leading_dense_block_count", 0):
        return read_scored_moe(settings, layer, normalized=True)
    return read_mlp(settings, layer)


def _rename_final_norm(settings: Settings, head: LmHead) -> LmHead:
    return replace(head, norm="token_embd_norm")  # despite its name, it follows the last layer


FAMILY = ModelFamily(
    architectures=("lfm2", "lfm2moe"), read_layer=read_layer, adjust_head=_rename_final_norm
)
