"""Ministral 3 and Devstral: Llama, with queries that grow beyond the original context."""

import math
from dataclasses import replace

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, QueryTemperature, read_heads
from llmdeploy.arch.blocks.moe import read_feed_forward
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import Rope, read_rope
from llmdeploy.arch.settings import Settings


def read_layer(settings: Settings, layer: int) -> Layer:
    temperature = None
    if beta := settings.number("attention.temperature_scale", 0):
        period = settings.integer("rope.scaling.original_context_length")
        temperature = QueryTemperature(beta, period)
    attention = Attention(
        heads=read_heads(settings, layer, interleaved_rope=True),
        rope=_read_rope(settings),
        query_temperature=temperature,
    )
    return Layer((attention, read_feed_forward(settings, layer)))


def _read_rope(settings: Settings) -> Rope:
    """The multiplier is transformers' mscale_all_dim. At 1, it cancels YaRN's mscale."""
    rope = read_rope(settings)
    multiplier = settings.number("rope.scaling.yarn_log_multiplier", 0)
    return replace(
        rope, mscale=rope.mscale / (1 + 0.1 * multiplier * math.log(rope.scaling_factor))
    )


FAMILY = ModelFamily(architectures=("mistral3",), read_layer=read_layer)
