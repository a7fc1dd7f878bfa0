"""GLM-5: DeepSeek-V3.2's layers. From 5.2 on, most of them reuse an earlier layer's selection."""

from dataclasses import replace

from llmdeploy.arch.block import Layer
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.models import deepseek2, deepseek32
from llmdeploy.arch.settings import Settings

_INDEXER_TYPES = "attention.indexer.types"
_GLM_5_2_CONTEXT = 1 << 20


def read_layer(settings: Settings, layer: int) -> Layer:
    attention = deepseek32.read_attention(settings, interleaved_indexer_rope=True)
    if not _has_indexer(settings, layer):
        if layer == 0:
            raise settings.refusal("its first layer has no indexer")
        attention = replace(attention, indexer=None)
    return Layer((attention, deepseek2.read_feed_forward(settings, layer)))


def _has_indexer(settings: Settings, layer: int) -> bool:
    """The first files of GLM-5.2 do not say. Like llama.cpp, we know them by their context."""
    is_5_2 = settings.integer("context_length") >= _GLM_5_2_CONTEXT
    usual = [not is_5_2 or i < 2 or i % 4 == 2 for i in range(settings.num_layers)]
    flags = settings.value(_INDEXER_TYPES, usual)
    if not isinstance(flags, list) or len(flags) <= layer or flags[layer] not in (False, True):
        raise settings.refusal(f"{_INDEXER_TYPES} must have a flag for each layer")
    return bool(flags[layer])


FAMILY = ModelFamily(architectures=("glm-dsa",), read_layer=read_layer)
