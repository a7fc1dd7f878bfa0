"""Qwen3-Next and Qwen3.5, which have gated delta nets."""

from dataclasses import replace

import numpy as np

from llmdeploy.checkpoint.conversion.declaration import Conversion, Settings, Tensors
from llmdeploy.checkpoint.conversion.families.qwen import expert_settings
from llmdeploy.checkpoint.conversion.rope import mrope_settings, rope_settings
from llmdeploy.checkpoint.conversion.settings import all_but_every, decoder_settings, sizes
from llmdeploy.checkpoint.conversion.tensors import (
    EXPERT_SPLITS,
    MOE_NAMES,
    add_one,
    gated_mlp_names,
    negative_exp,
    squeeze_convolution,
)
from llmdeploy.checkpoint.hf_config import HfConfig
from llmdeploy.checkpoint.lazy_tensor import LazyTensor

_NAMES = {
    **MOE_NAMES,
    **gated_mlp_names("mlp.shared_expert", "_shexp"),
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkvz": "attn_qkvz",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
}
_TRANSFORMS = {
    "attn_*norm.weight": add_one,
    "post_attention_norm.weight": add_one,
    "output_norm.weight": add_one,
    "nextn.*norm.weight": add_one,
    "ssm_a": negative_exp,
    "ssm_conv1d.weight": squeeze_convolution,
}


def _delta_net_settings(config: HfConfig) -> Settings:
    keys = {
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    }
    period = config.size("full_attention_interval", 4)
    kinds = {"linear_attention": True, "full_attention": False}
    default = all_but_every(period, config.num_layers)
    value_size = config.size("linear_num_value_heads") * config.size("linear_value_head_dim")
    return {
        **decoder_settings(config),
        **rope_settings(config, partial=True),
        **sizes(config, keys),
        "ssm.inner_size": value_size,
        "full_attention_interval": period,
        "attention.recurrent_layers": config.layer_flags("layer_types", kinds, default),
    }


def _moe_settings(config: HfConfig) -> Settings:
    shared_size = config.size("shared_expert_intermediate_size")
    return {
        **_delta_net_settings(config.with_defaults({"intermediate_size": shared_size})),
        **expert_settings(config),
        "expert_shared_feed_forward_length": shared_size,
    }


def _mrope_settings(config: HfConfig) -> Settings:
    return mrope_settings(config, default_sections=[11, 11, 10])


def _split_qkvz(tensor: LazyTensor, settings: Settings) -> Tensors:
    """Qwen3-Next stores q, k, v and z together for each key head in turn."""
    num_key_heads = settings["ssm.group_count"]
    key_size = settings["ssm.state_size"]
    value_size = settings["ssm.inner_size"] // num_key_heads
    rows = np.arange(tensor.shape[0]).reshape(num_key_heads, 2 * (key_size + value_size))
    *qkv, z = np.split(rows, np.cumsum([key_size, key_size, value_size]), axis=1)
    return {
        "attn_qkv": tensor.take_rows(np.concatenate(qkv, axis=None)),
        "attn_gate": tensor.take_rows(z.ravel()),
    }


def _value_head_order(settings: Settings) -> np.ndarray:
    """Qwen3.5 stores each key head's value heads together. In GGUF the key heads take turns."""
    heads = np.arange(settings["ssm.time_step_rank"])
    return heads.reshape(settings["ssm.group_count"], -1).T.ravel()


def _value_order(settings: Settings) -> np.ndarray:
    by_head = np.arange(settings["ssm.inner_size"]).reshape(settings["ssm.time_step_rank"], -1)
    return by_head[_value_head_order(settings)].ravel()


def _qkv_order(settings: Settings) -> np.ndarray:
    qk_size = 2 * settings["ssm.group_count"] * settings["ssm.state_size"]
    return np.concatenate([np.arange(qk_size), qk_size + _value_order(settings)])


_QWEN3_NEXT = Conversion(
    architecture="qwen3next",
    model_types=("qwen3_next",),
    defaults={
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "partial_rotary_factor": 0.25,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
    },
    read_settings=_moe_settings,
    names=_NAMES,
    mtp_layers="kept",
    transforms=_TRANSFORMS,
    splits=EXPERT_SPLITS | {"attn_qkvz": _split_qkvz},
)
_QWEN35_MOE = replace(
    _QWEN3_NEXT,
    architecture="qwen35moe",
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    read_settings=lambda config: _moe_settings(config) | _mrope_settings(config),
    row_orders={
        "attn_qkv": _qkv_order,
        "ssm_conv1d": _qkv_order,
        "attn_gate": _value_order,
        **dict.fromkeys(("ssm_beta", "ssm_alpha", "ssm_dt", "ssm_a"), _value_head_order),
    },
    column_orders={"ssm_out": _value_order},
)
CONVERSIONS = (
    _QWEN3_NEXT,
    _QWEN35_MOE,
    replace(
        _QWEN35_MOE,
        architecture="qwen35",
        model_types=("qwen3_5", "qwen3_5_text"),
        read_settings=lambda config: _delta_net_settings(config) | _mrope_settings(config),
        fusions={
            "attn_qkv_gate": ("attn_qkv", "attn_gate"),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        },
    ),
)
