"""gpt-oss: attention with sinks, a sliding window in every other layer, and experts."""

from dataclasses import replace

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.moe import read_moe
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import read_rope
from llmdeploy.arch.settings import Settings
from pallas_kernels.activation import GatedActivation

_CLAMPED_SWIGLU = GatedActivation(slope=1.702, limit=7.0, up_offset=1.0)


def read_layer(settings: Settings, layer: int) -> Layer:
    heads = read_heads(settings, layer)
    sliding_window = settings.integer("attention.sliding_window")
    if settings.layer_pattern("attention.sliding_window_pattern", default_period=2)[layer]:
        heads = replace(heads, sliding_window=sliding_window)
    attention = Attention(heads=heads, rope=read_rope(settings))
    moe = replace(read_moe(settings, layer), activation=_CLAMPED_SWIGLU, norm="post_attention_norm")
    return Layer((attention, moe))


FAMILY = ModelFamily(architectures=("gpt-oss",), read_layer=read_layer)
