"""Nemotron-H and Nemotron 3: a layer is only one block, Mamba-2, attention or feed-forward."""

from dataclasses import replace

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.mamba2 import read_mamba2
from llmdeploy.arch.blocks.mlp import SQUARED_RELU, Mlp, read_mlp
from llmdeploy.arch.blocks.moe import Moe, has_experts, read_scored_moe
from llmdeploy.arch.blocks.recurrent import has_kv_heads
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.settings import Settings

_NORM = "attn_norm"  # of every kind of block
_NORM_EPS_KEY = "attention.layer_norm_epsilon"


def read_layer(settings: Settings, layer: int) -> Layer:
    settings.require("attention.layer_norm_rms_epsilon", settings.number(_NORM_EPS_KEY))
    if settings.integer("feed_forward_length", 0, layer):
        return Layer((_read_feed_forward(settings, layer),))
    if has_kv_heads(settings, layer):
        return Layer((_read_attention(settings, layer),))
    return Layer((read_mamba2(settings),))


def _read_attention(settings: Settings, layer: int) -> Attention:
    """It has no RoPE, although the converter writes a base and a size for one."""
    settings.number("rope.freq_base", 0)
    heads = read_heads(settings, layer)
    return Attention(heads=replace(heads, rotary_dim=heads.head_dim), rope=None)


def _read_feed_forward(settings: Settings, layer: int) -> Mlp | Moe:
    if not has_experts(settings):
        return replace(read_mlp(settings, layer), activation=SQUARED_RELU, gated=False, norm=_NORM)
    moe = replace(
        read_scored_moe(settings, layer),
        activation=SQUARED_RELU,
        gated=False,
        norm=_NORM,
        latent_size=settings.integer("moe_latent_size", 0),
    )
    settings.integer("expert_shared_count", 0)  # the next key gives the size of them all
    return moe.with_shared_expert(settings.integer("expert_shared_feed_forward_length"))


FAMILY = ModelFamily(
    architectures=("nemotron_h", "nemotron_h_moe"),
    read_layer=read_layer,
    norm_eps_key=_NORM_EPS_KEY,
)
