"""Qwen3-Next, Qwen3.5 and 3.6: gated delta nets, with gated attention in every fourth layer."""

from dataclasses import replace

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.delta_net import GatedDeltaNet
from llmdeploy.arch.blocks.mlp import Mlp, read_mlp
from llmdeploy.arch.blocks.moe import Moe, has_experts, read_moe
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.rope import read_mrope_sections, read_rope
from llmdeploy.arch.settings import Settings
from pallas_kernels.heads import DeltaHeads

_FEED_FORWARD_NORM = "post_attention_norm"


def read_layer(settings: Settings, layer: int) -> Layer:
    delta_net = _read_delta_net(settings)
    rope = replace(read_rope(settings), mrope_sections=read_mrope_sections(settings))
    heads = read_heads(settings, layer)
    attention = Attention(heads=heads, rope=rope, qk_norm=True, output_gate=True)
    period = settings.integer("full_attention_interval", 4)
    is_recurrent = settings.layer_pattern("attention.recurrent_layers", period)
    is_mtp_layer = layer >= settings.num_layers
    if not is_mtp_layer and is_recurrent[layer]:
        return Layer((delta_net, _read_feed_forward(settings, layer)))
    return Layer((attention, _read_feed_forward(settings, layer)))


def _read_delta_net(settings: Settings) -> GatedDeltaNet:
    heads = DeltaHeads(
        num_k_heads=settings.integer("ssm.group_count"),
        num_v_heads=settings.integer("ssm.time_step_rank"),
        head_dim=settings.integer("ssm.state_size"),
        # llama.cpp's converter reorders the value heads of the later models.
        grouped=settings.header.architecture == "qwen3next",
    )
    settings.require("ssm.inner_size", heads.num_v_heads * heads.head_dim)
    conv_kernel_size = settings.integer("ssm.conv_kernel")
    if heads.num_v_heads % heads.num_k_heads or conv_kernel_size < 2:
        raise settings.refusal(f"its delta net has {heads} and {conv_kernel_size} taps")
    return GatedDeltaNet(heads=heads, conv_kernel_size=conv_kernel_size)


def _read_feed_forward(settings: Settings, layer: int) -> Mlp | Moe:
    if not has_experts(settings):
        return replace(read_mlp(settings, layer), norm=_FEED_FORWARD_NORM)
    moe = replace(read_moe(settings, layer), norm=_FEED_FORWARD_NORM)
    shared_size = settings.integer("expert_shared_feed_forward_length", 0)
    return moe.with_shared_expert(shared_size or read_mlp(settings, layer).intermediate_size)


FAMILY = ModelFamily(
    architectures=("qwen3next", "qwen35", "qwen35moe"), read_layer=read_layer, supports_mtp=True
)
