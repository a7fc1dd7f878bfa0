"""DeepSeek-V3 and Kimi-K2: latent attention, a few dense layers, then experts."""

import math
from dataclasses import replace

from llmdeploy.arch.block import Block, Layer
from llmdeploy.arch.blocks.latent_attention import LatentAttention
from llmdeploy.arch.blocks.mlp import read_mlp
from llmdeploy.arch.blocks.moe import read_scored_moe
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import read_rope
from llmdeploy.arch.settings import MAX_HEAD_DIM, Settings
from pallas_kernels.heads import Heads


def read_layer(settings: Settings, layer: int) -> Layer:
    settings.integer("expert_gating_func")  # it must be stated: older files mean softmax without it
    return Layer((read_attention(settings), read_feed_forward(settings, layer)))


def read_feed_forward(settings: Settings, layer: int) -> Block:
    moe = read_scored_moe(settings, layer)
    shared_size = moe.intermediate_size * settings.integer("expert_shared_count")
    if layer < settings.integer("leading_dense_block_count", 0):
        return read_mlp(settings, layer)
    return moe.with_shared_expert(shared_size)


def read_attention(settings: Settings) -> LatentAttention:
    kv_lora_rank = settings.integer("attention.kv_lora_rank")
    rotary_dim = settings.integer("rope.dimension_count")
    qk_head_dim = settings.integer("attention.key_length_mla")
    rope = read_rope(settings)
    settings.require("attention.head_count_kv", 1)
    settings.require("attention.key_length", kv_lora_rank + rotary_dim)
    settings.require("attention.value_length", kv_lora_rank)
    if rotary_dim % 2 or rotary_dim >= qk_head_dim or kv_lora_rank + rotary_dim > MAX_HEAD_DIM:
        raise settings.refusal(
            f"its heads turn {rotary_dim} of {qk_head_dim}, with a latent of {kv_lora_rank}"
        )
    # YaRN's mscale applies to the whole head here, not just to its rotary part.
    mscale = rope.mscale
    log_multiplier = settings.number("rope.scaling.yarn_log_multiplier", 0)
    if log_multiplier:
        attn_factor = settings.number("rope.scaling.attn_factor", 1)
        mscale = attn_factor * (1 + log_multiplier * math.log(rope.scaling_factor))
        rope = replace(rope, mscale=attn_factor)
    heads = Heads(
        num_heads=settings.integer("attention.head_count"),
        num_kv_heads=1,
        head_dim=kv_lora_rank + rotary_dim,
        scale=mscale**2 / math.sqrt(qk_head_dim),
        rotary_dim=rotary_dim,
        interleaved_rope=True,
        latent_dim=kv_lora_rank,
    )
    return LatentAttention(
        heads=heads,
        rope=rope,
        q_lora_rank=settings.integer("attention.q_lora_rank", 0),
        qk_nope_head_dim=qk_head_dim - rotary_dim,
        v_head_dim=settings.integer("attention.value_length_mla"),
    )


FAMILY = ModelFamily(architectures=("deepseek2",), read_layer=read_layer)
