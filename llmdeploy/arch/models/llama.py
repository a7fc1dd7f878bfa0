"""Llama, and what llama.cpp converts to it: Mistral, Mixtral and SmolLM2."""

from dataclasses import replace

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.moe import read_feed_forward
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import read_rope
from llmdeploy.arch.settings import Settings


def read_layer(settings: Settings, layer: int) -> Layer:
    heads = read_heads(settings, layer, interleaved_rope=True)
    heads = replace(heads, scale=settings.number("attention.scale", 0) or heads.scale)
    attention = Attention(heads=heads, rope=read_rope(settings))
    return Layer((attention, read_feed_forward(settings, layer)))


FAMILY = ModelFamily(architectures=("llama",), read_layer=read_layer)
