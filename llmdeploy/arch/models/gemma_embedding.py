"""EmbeddingGemma: Gemma 3 as an encoder."""

from dataclasses import replace

from llmdeploy.arch.block import Layer
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.models import gemma3
from llmdeploy.arch.settings import Settings


def read_layer(settings: Settings, layer: int) -> Layer:
    attention = gemma3.read_attention(settings, layer)
    heads = attention.heads
    if heads.sliding_window:  # the file gives its whole width, and a query is in the middle
        heads = replace(heads, sliding_window=heads.sliding_window // 2 + 1, symmetric_window=True)
    attention = replace(attention, heads=heads, bidirectional=True, keeps_all_pages=True)
    return gemma3.layer_with(attention, settings, layer)


FAMILY = ModelFamily(
    architectures=("gemma-embedding",),
    read_layer=read_layer,
    adjust_embedding=gemma3.scale_embedding,
    is_encoder=True,
)
