"""Phi-3, 3.5 and 4: fused projections, and LongRoPE or a sliding window."""

from dataclasses import replace

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.mlp import read_mlp
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import read_rope
from llmdeploy.arch.settings import Settings


def read_layer(settings: Settings, layer: int) -> Layer:
    heads = read_heads(settings, layer)
    sliding_window = settings.integer("attention.sliding_window", 0)
    if sliding_window < settings.integer("context_length"):
        heads = replace(heads, sliding_window=sliding_window)
    # Every layer slides, so with rings there would be no pool, and no prefix cache.
    attention = Attention(heads=heads, rope=read_rope(settings), keeps_all_pages=True)
    return Layer((attention, replace(read_mlp(settings, layer), fused_gate_up=True)))


FAMILY = ModelFamily(architectures=("phi3",), read_layer=read_layer)
