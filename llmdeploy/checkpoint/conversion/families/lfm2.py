"""LFM2, which has short convolutions in most layers, dense and with experts."""

from dataclasses import replace

from llmdeploy.checkpoint.conversion.declaration import Conversion, Settings
from llmdeploy.checkpoint.conversion.rope import rope_settings
from llmdeploy.checkpoint.conversion.settings import (
    SIGMOID_GATING,
    decoder_settings,
    expert_counts,
    kv_heads_by_layer,
)
from llmdeploy.checkpoint.conversion.tensors import (
    DECODER_NAMES,
    EXPERT_SPLITS,
    numbered_mlp_names,
    squeeze_convolution,
    stacked_expert_names,
)
from llmdeploy.checkpoint.hf_config import HfConfig
from pallas_kernels.arithmetic import round_up

_NAMES = {
    **DECODER_NAMES,
    "embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.out_proj": "attn_output",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    **{f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
    **numbered_mlp_names("feed_forward"),
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    **numbered_mlp_names("feed_forward.experts.*", "_exps"),
    **stacked_expert_names("feed_forward.experts"),
}


def _shared_settings(config: HfConfig) -> Settings:
    layers = list(range(config.num_layers))
    attention_layers = config.items("full_attn_idxs", int, layers)
    default = [layer in attention_layers for layer in layers]
    kinds = {"full_attention": True, "conv": False}
    settings = decoder_settings(config, eps_key="norm_eps")
    return {
        **settings,
        **kv_heads_by_layer(settings, config.layer_flags("layer_types", kinds, default)),
        **rope_settings(config),
        "shortconv.l_cache": config.size("conv_L_cache", 3),
    }


def _dense_settings(config: HfConfig) -> Settings:
    size = config.size(config.spelling("block_ff_dim", "intermediate_size"))
    if config.flag("block_auto_adjust_ff_dim", True):
        size = int(config.number("block_ffn_dim_multiplier", 1) * (2 * size // 3))
        size = round_up(size, config.size("block_multiple_of", 256))
    return _shared_settings(replace(config, values={**config.values, "intermediate_size": size}))


def _moe_settings(config: HfConfig) -> Settings:
    config.require("norm_topk_prob", True)
    config.require("routed_scaling_factor", 1)
    return {
        **_shared_settings(config),
        **expert_counts(config),
        **SIGMOID_GATING,
        "expert_feed_forward_length": config.size("moe_intermediate_size"),
        "leading_dense_block_count": config.size("num_dense_layers", 0),
    }


_LFM2 = Conversion(
    architecture="lfm2",
    model_types=("lfm2",),
    defaults={"norm_eps": 1e-5, "rope_theta": 1e6, "num_dense_layers": 2},
    read_settings=_dense_settings,
    names=_NAMES,
    transforms={"shortconv.conv.weight": squeeze_convolution},
    splits=EXPERT_SPLITS,
)
CONVERSIONS = (
    _LFM2,
    replace(_LFM2, architecture="lfm2moe", model_types=("lfm2_moe",), read_settings=_moe_settings),
)
