"""BERT, XLM-RoBERTa and Nomic's BERT: encoders with a LayerNorm after each block."""

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.embedding import POSITIONS, TOKEN_TYPES, BertEmbedding, Embedding
from llmdeploy.arch.blocks.mlp import EXACT_GELU, SILU, Mlp
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import read_rope
from llmdeploy.arch.settings import Settings


def read_layer(settings: Settings, layer: int) -> Layer:
    is_nomic = settings.header.architecture == "nomic-bert"  # it has RoPE and SwiGLU
    attention = Attention(
        heads=read_heads(settings, layer),
        rope=read_rope(settings) if is_nomic else None,
        norm=None,
        bidirectional=True,
    )
    mlp = Mlp(
        intermediate_size=settings.integer("feed_forward_length"),
        gated=is_nomic,
        activation=SILU if is_nomic else EXACT_GELU,
        norm=None,
    )
    return Layer((attention, mlp), stream_norms=("attn_output_norm", "layer_output_norm"))


def _read_embedding(settings: Settings, embedding: Embedding) -> Embedding:
    tensors = settings.header.tensors
    max_positions = 0
    if settings.header.architecture == "bert":
        max_positions = tensors[POSITIONS].shape[0] if POSITIONS in tensors else 1
    types_shape = tensors[TOKEN_TYPES].shape if TOKEN_TYPES in tensors else ()
    return BertEmbedding(
        vocab_size=embedding.vocab_size,
        max_positions=max_positions,
        num_token_types=types_shape[0] if len(types_shape) > 1 else 1,
    )


FAMILY = ModelFamily(
    architectures=("bert", "nomic-bert"),
    read_layer=read_layer,
    adjust_embedding=_read_embedding,
    is_encoder=True,
    norm_eps_key="attention.layer_norm_epsilon",
)
