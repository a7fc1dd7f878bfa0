"""SmolLM3: Llama, with no positions (NoPE) in every fourth layer."""

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.mlp import read_mlp
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import read_rope
from llmdeploy.arch.settings import Settings


def read_layer(settings: Settings, layer: int) -> Layer:
    heads = read_heads(settings, layer, interleaved_rope=True)
    rope = read_rope(settings)
    has_rope = settings.layer_pattern("attention.rope_pattern", default_period=4)[layer]
    attention = Attention(heads=heads, rope=rope if has_rope else None)
    return Layer((attention, read_mlp(settings, layer)))


FAMILY = ModelFamily(architectures=("smollm3",), read_layer=read_layer)
