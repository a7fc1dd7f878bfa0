"""What a file in `arch/models/` provides for a family of language models."""

from collections.abc import Callable
from dataclasses import dataclass

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.embedding import Embedding
from llmdeploy.arch.blocks.lm_head import LmHead
from llmdeploy.arch.blocks.per_layer_input import PerLayerEmbedding
from llmdeploy.arch.settings import Settings


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    architectures: tuple[str, ...]  # values of GGUF's `general.architecture`
    read_layer: Callable[[Settings, int], Layer]
    # For a family whose embedding or head is not the usual one.
    adjust_embedding: Callable[[Settings, Embedding], Embedding] | None = None
    adjust_head: Callable[[Settings, LmHead], LmHead] | None = None
    # For a family whose layers each take a vector for every token, beside the residual stream.
    read_layer_inputs: Callable[[Settings, int], PerLayerEmbedding | None] | None = None
    is_encoder: bool = False  # its attention is bidirectional, so it can only embed or rerank
    norm_eps_key: str = "attention.layer_norm_rms_epsilon"
    # Whether a file may end in a layer for multi-token prediction, which `read_layer` can read.
    supports_mtp: bool = False
