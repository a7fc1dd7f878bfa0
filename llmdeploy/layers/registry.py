"""Pairs each kind of block with its forward pass. This is the only list of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from llmdeploy.arch.block import Block
from llmdeploy.arch.blocks.attention import Attention
from llmdeploy.arch.blocks.delta_net import GatedDeltaNet
from llmdeploy.arch.blocks.embedding import BertEmbedding, Embedding
from llmdeploy.arch.blocks.latent_attention import LatentAttention
from llmdeploy.arch.blocks.lm_head import LmHead
from llmdeploy.arch.blocks.mamba2 import Mamba2
from llmdeploy.arch.blocks.mlp import Mlp
from llmdeploy.arch.blocks.moe import Moe
from llmdeploy.arch.blocks.mtp import MtpInput
from llmdeploy.arch.blocks.parallel_feed_forward import ParallelFeedForward
from llmdeploy.arch.blocks.patch_embedding import AxialPatchEmbedding, InterpolatedPatchEmbedding
from llmdeploy.arch.blocks.patch_merger import MlpPatchMerger, PoolingPatchMerger
from llmdeploy.arch.blocks.per_layer_input import PerLayerEmbedding, PerLayerInput
from llmdeploy.arch.blocks.pooling import PoolingHead
from llmdeploy.arch.blocks.short_conv import ShortConv
from llmdeploy.arch.blocks.sparse_attention import SparseLatentAttention
from llmdeploy.arch.blocks.vision_attention import VisionAttention
from llmdeploy.layers import (
    attention,
    delta_net,
    embedding,
    latent_attention,
    lm_head,
    mamba2,
    mlp,
    moe,
    mtp,
    parallel_feed_forward,
    patch_embedding,
    patch_merger,
    per_layer_input,
    pooling,
    recurrent,
    short_conv,
    sparse_attention,
    vision_attention,
)
from llmdeploy.layers.batch import ForwardBatch
from llmdeploy.layers.scope import Scope
from llmdeploy.ops.interface import Ops


class Implementation(NamedTuple):
    # (block, scope, x, residual) to the block's result, plus `residual` if that is not None. The
    # block adds it because its last kernel can do so for free.
    forward: Callable[[Any, Scope, jax.Array, Any], jax.Array]
    # (block, batch, ops) to `scope.metadata`. It runs once a step for all equal blocks.
    metadata: Callable[[Any, ForwardBatch, Ops], Any] | None = None


IMPLEMENTATIONS: dict[type[Block], Implementation] = {
    Embedding: Implementation(embedding.forward),
    BertEmbedding: Implementation(embedding.bert_forward),
    PerLayerEmbedding: Implementation(per_layer_input.embedding_forward),
    Attention: Implementation(attention.forward, attention.metadata),
    LatentAttention: Implementation(latent_attention.forward, latent_attention.metadata),
    SparseLatentAttention: Implementation(sparse_attention.forward, sparse_attention.metadata),
    GatedDeltaNet: Implementation(delta_net.forward, recurrent.metadata),
    Mamba2: Implementation(mamba2.forward, recurrent.metadata),
    ShortConv: Implementation(short_conv.forward, recurrent.metadata),
    Mlp: Implementation(mlp.forward),
    Moe: Implementation(moe.forward),
    ParallelFeedForward: Implementation(parallel_feed_forward.forward),
    PerLayerInput: Implementation(per_layer_input.forward),
    MtpInput: Implementation(mtp.forward),
    LmHead: Implementation(lm_head.forward),
    PoolingHead: Implementation(pooling.forward),
    InterpolatedPatchEmbedding: Implementation(patch_embedding.interpolated_forward),
    AxialPatchEmbedding: Implementation(patch_embedding.axial_forward),
    VisionAttention: Implementation(vision_attention.forward),
    MlpPatchMerger: Implementation(patch_merger.mlp_forward),
    PoolingPatchMerger: Implementation(patch_merger.pooling_forward),
}
