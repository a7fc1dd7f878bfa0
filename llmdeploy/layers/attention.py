"""Multi-head and grouped-query attention."""

import jax

from llmdeploy.arch.blocks.attention import Attention
from llmdeploy.layers.batch import ForwardBatch
from llmdeploy.layers.paged_attention import attend, attention_metadata
from llmdeploy.layers.scope import Scope
from llmdeploy.layers.tensor_parallel import (
    row_parallel_project,
)
from llmdeploy.ops.interface import Ops
from pallas_kernels.operands import AttentionMetadata


def metadata(block: Attention, batch: ForwardBatch, ops: Ops) -> AttentionMetadata:
    return attention_metadata(block.local_heads, block.rope, batch, ops)


def forward(block: Attention, scope: Scope, x: jax.Array, residual: jax.Array | None) -> jax.Array:
    if scope.has("attn_qkv"):
        qkv = scope.project(x, "attn_qkv", norm="attn_norm")
    else:
        values = "attn_v" if scope.has("attn_v") else "attn_k"
        qkv = scope.project(x, "attn_q", "attn_k", values, norm="attn_norm")
    head_norms = None
    if block.qk_norm:
        head_norms = (scope.rms_norm("attn_q_norm"), scope.rms_norm("attn_k_norm"))
    attended = attend(scope, qkv, block.local_heads, scope.metadata, head_norms)
    if block.output_gate:
        attended *= jax.nn.sigmoid(scope.project(x, "attn_gate", norm="attn_norm"))
    return row_parallel_project(scope, attended, "attn_output", residual, block.tp_size)
