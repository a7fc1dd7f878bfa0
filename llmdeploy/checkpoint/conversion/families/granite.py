"""Granite: dense, with experts, and with Mamba-2 layers."""

from dataclasses import replace

from llmdeploy.checkpoint.conversion.declaration import Conversion, Settings
from llmdeploy.checkpoint.conversion.families import mamba2
from llmdeploy.checkpoint.conversion.rope import INTERLEAVED_ROPE, rope_settings
from llmdeploy.checkpoint.conversion.settings import (
    decoder_settings,
    expert_counts,
    kv_heads_by_layer,
    sizes,
)
from llmdeploy.checkpoint.conversion.tensors import (
    DECODER_NAMES,
    split_gate_and_up,
    stacked_expert_names,
)
from llmdeploy.checkpoint.hf_config import HfConfig

_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_DENSE_NAMES = {
    **DECODER_NAMES,
    **mamba2.mixer_names("mamba"),
    "shared_mlp.input_linear": "ffn_gate_up",
    "shared_mlp.output_linear": "ffn_down",
}
_MOE_NAMES = _DENSE_NAMES | {
    "shared_mlp.input_linear": "ffn_gate_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    **stacked_expert_names("block_sparse_moe.experts"),
}


def _has_experts(config: HfConfig) -> bool:
    return config.size("num_local_experts", 0) > 0


def _attention_layers(config: HfConfig) -> list[bool]:
    kinds = {"attention": True, "full_attention": True, "mamba": False, "linear_attention": False}
    default = config.get("model_type") != "granitemoehybrid"
    return config.layer_flags("layer_types", kinds, [default] * config.num_layers)


def _read_settings(config: HfConfig) -> Settings:
    settings = decoder_settings(config) | rope_settings(config)
    settings |= {gguf_key: config.number(key, 1) for gguf_key, key in _SCALES.items()}
    shared_size = config.size("shared_intermediate_size", 0)
    if _has_experts(config):
        settings |= expert_counts(config)
        if shared_size:
            settings["expert_shared_feed_forward_length"] = shared_size
    elif shared_size:
        settings["feed_forward_length"] = shared_size
    if config.get("model_type") == "granitemoehybrid":
        # Granite's files use this key to say whether the model has RoPE at all.
        settings["rope.scaling.finetuned"] = config.get("position_embedding_type") == "rope"
    return settings


def _hybrid_settings(config: HfConfig) -> Settings:
    settings = _read_settings(config)
    keys = {
        "ssm.conv_kernel": "mamba_d_conv",
        "ssm.state_size": "mamba_d_state",
        "ssm.group_count": "mamba_n_groups",
        "ssm.time_step_rank": "mamba_n_heads",
    }
    config.require("mamba_n_groups", 1)  # Granite's norm spans all groups, and GGUF's only one.
    mamba2.refuse_time_step_limit(config)
    return {
        **settings,
        **kv_heads_by_layer(settings, _attention_layers(config)),
        **sizes(config, keys),
        "ssm.inner_size": config.size("mamba_expand") * config.size("hidden_size"),
    }


_DENSE = Conversion(
    architecture="granite",
    model_types=("granite", "granitemoe", "granitemoeshared", "granitemoehybrid"),
    defaults={"rms_norm_eps": 1e-6, "rope_theta": 1e4},
    read_settings=_read_settings,
    names=_DENSE_NAMES,
    row_orders=INTERLEAVED_ROPE,
    transforms=mamba2.TRANSFORMS,
    splits={
        f"ffn_gate_up{suffix}": split_gate_and_up(suffix) for suffix in ("", "_exps", "_shexp")
    },
)
_HYBRID = replace(
    _DENSE,
    architecture="granitehybrid",
    applies=lambda config: not all(_attention_layers(config)),
    read_settings=_hybrid_settings,
)
CONVERSIONS = (
    replace(
        _HYBRID,
        applies=lambda config: _HYBRID.applies(config) and _has_experts(config),
        names=_MOE_NAMES,
    ),
    _HYBRID,
    replace(_DENSE, architecture="granitemoe", applies=_has_experts, names=_MOE_NAMES),
    _DENSE,
)
