"""Qwen3 and Qwen3-VL, dense and with experts."""

from dataclasses import replace

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.moe import read_feed_forward
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import read_mrope_sections, read_rope
from llmdeploy.arch.settings import Settings


def read_layer(settings: Settings, layer: int) -> Layer:
    rope = replace(read_rope(settings), mrope_sections=read_mrope_sections(settings))
    attention = Attention(heads=read_heads(settings, layer), rope=rope, qk_norm=True)
    return Layer((attention, read_feed_forward(settings, layer)))


FAMILY = ModelFamily(
    architectures=("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), read_layer=read_layer
)
