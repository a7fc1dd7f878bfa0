"""DeepSeek-V3.2: DeepSeek-V3 with sparse attention."""

from dataclasses import replace

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.sparse_attention import SparseLatentAttention
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.models import deepseek2
from llmdeploy.arch.settings import MAX_HEAD_DIM, Settings
from pallas_kernels.heads import Heads

_LATENT_NORM_EPS = 1e-6  # as in transformers, whatever the model's other norms have


def read_layer(settings: Settings, layer: int) -> Layer:
    attention = read_attention(settings, interleaved_indexer_rope=False)
    return Layer((attention, deepseek2.read_feed_forward(settings, layer)))


def read_attention(settings: Settings, *, interleaved_indexer_rope: bool) -> SparseLatentAttention:
    dense = deepseek2.read_attention(settings)
    rotary_dim = dense.heads.rotary_dim
    head_dim = settings.integer("attention.indexer.key_length")
    if not dense.q_lora_rank:
        raise settings.refusal("its indexer needs attention.q_lora_rank")
    if not rotary_dim <= head_dim <= MAX_HEAD_DIM:
        raise settings.refusal(f"its indexer's heads turn {rotary_dim} of {head_dim}")
    indexer = Heads(
        num_heads=settings.integer("attention.indexer.head_count"),
        num_kv_heads=1,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rotary_dim=rotary_dim,
        interleaved_rope=interleaved_indexer_rope,
        latent_dim=head_dim,  # so that no values are cached
    )
    return SparseLatentAttention(
        **vars(replace(dense, latent_norm_eps=_LATENT_NORM_EPS)),
        top_k=settings.integer("attention.indexer.top_k"),
        indexer=indexer,
    )


FAMILY = ModelFamily(architectures=("deepseek32",), read_layer=read_layer)
