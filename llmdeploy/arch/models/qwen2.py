"""Qwen2 and Qwen2.5."""

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.mlp import read_mlp
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import read_rope
from llmdeploy.arch.settings import Settings


def read_layer(settings: Settings, layer: int) -> Layer:
    attention = Attention(heads=read_heads(settings, layer), rope=read_rope(settings))
    return Layer((attention, read_mlp(settings, layer)))


FAMILY = ModelFamily(architectures=("qwen2",), read_layer=read_layer)
