"""Qwen3, dense and with experts."""

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.moe import read_feed_forward
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import read_rope
from llmdeploy.arch.settings import Settings


def read_layer(settings: Settings, layer: int) -> Layer:
    attention = Attention(heads=read_heads(settings, layer), rope=read_rope(settings), qk_norm=True)
    return Layer((attention, read_feed_forward(settings, layer)))


FAMILY = ModelFamily(architectures=("qwen3", "qwen3moe"), read_layer=read_layer)
