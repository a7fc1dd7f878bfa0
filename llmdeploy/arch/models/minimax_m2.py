"""MiniMax-M2: attention with norms across all heads, and experts with a sigmoid router."""

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.moe import read_scored_moe
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import read_rope
from llmdeploy.arch.settings import Settings


def read_layer(settings: Settings, layer: int) -> Layer:
    heads = read_heads(settings, layer)
    attention = Attention(heads=heads, rope=read_rope(settings), wide_qk_norm=True)
    return Layer((attention, read_scored_moe(settings, layer, normalized=True)))


FAMILY = ModelFamily(architectures=("minimax-m2",), read_layer=read_layer)
