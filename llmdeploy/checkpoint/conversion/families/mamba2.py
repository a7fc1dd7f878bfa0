"""The Mamba-2 mixer, and Nemotron-H, each of whose layers is one mixer of any kind."""

import math
from dataclasses import replace

from llmdeploy.checkpoint.conversion.declaration import Conversion, Settings
from llmdeploy.checkpoint.conversion.rope import (
    INTERLEAVED_ROPE,
)
from llmdeploy.checkpoint.conversion.settings import (
    decoder_settings,
    grouped_experts,
    kv_heads_by_layer,
    refuse_sliding_window,
    sizes,
)
from llmdeploy.checkpoint.conversion.tensors import (
    gated_mlp_names,
    negative_exp,
    squeeze_convolution,
)
from llmdeploy.checkpoint.hf_config import HfConfig

TRANSFORMS = {
    "ssm_conv1d.weight": squeeze_convolution,
    "ssm_a": lambda tensor, settings: negative_exp(tensor, settings).reshape(-1, 1),
    "ssm_d": lambda tensor, _: tensor.reshape(-1, 1),
    "ssm_norm.weight": lambda tensor, settings: tensor.reshape(settings["ssm.group_count"], -1),
}
# This maps transformers' kinds of layer to their letters in `hybrid_override_pattern`.
_LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}


def mixer_names(module: str) -> dict[str, str]:
    names = {
        "in_proj": "ssm_in",
        "conv1d": "ssm_conv1d",
        "dt_bias": "ssm_dt.bias",
        "A_log": "ssm_a",
        "D": "ssm_d",
        "norm": "ssm_norm",
        "out_proj": "ssm_out",
    }
    return {f"{module}.{name}": new_name for name, new_name in names.items()}


def refuse_time_step_limit(config: HfConfig) -> None:
    for key in ("time_step_limit", "mamba_dt_limit"):
        config.require(key, [0, math.inf], [0, {"__float__": "Infinity"}])


_NEMOTRON_NAMES = {
    "embeddings": "token_embd",
    "norm_f": "output_norm",
    "lm_head": "output",
    "norm": "attn_norm",
    **mixer_names("mixer"),
    **{f"mixer.{part}_proj": f"attn_{part}" for part in "qkv"},
    "mixer.o_proj": "attn_output",
    **gated_mlp_names("mixer"),
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    **gated_mlp_names("mixer.experts.*", "_exps"),
    **gated_mlp_names("mixer.shared_experts", "_shexp"),
    "mixer.experts.up_proj": "ffn_up_exps.weight",
    "mixer.experts.down_proj": "ffn_down_exps.weight",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
}


def _layer_pattern(config: HfConfig) -> str:
    key = config.spelling("layers_block_type", "hybrid_override_pattern")
    pattern = config.get(key)
    if not isinstance(pattern, str):
        pattern = "".join(_LETTERS.get(kind, "?") for kind in config.items(key, str))
    if not set(pattern) <= set(_LETTERS.values()) or {"-", "E"} <= set(pattern):
        raise config.unsupported(key)
    return pattern


def _nemotron_settings(config: HfConfig) -> Settings:
    config.require("mlp_hidden_act", "relu2")
    config.require("mamba_hidden_act", "silu")
    refuse_sliding_window(config)
    refuse_time_step_limit(config)
    pattern = _layer_pattern(config)
    config = replace(config, values={**config.values, "num_hidden_layers": len(pattern)})
    config = config.with_defaults({"head_dim": config.get("attention_head_dim", 128)})
    settings = decoder_settings(config, eps_key="layer_norm_epsilon")
    # Its norms are RMS norms, but llama.cpp also wants their epsilon under this key.
    settings["attention.layer_norm_epsilon"] = settings["attention.layer_norm_rms_epsilon"]
    keys = {
        "ssm.conv_kernel": config.spelling("mamba_d_conv", "conv_kernel"),
        "ssm.state_size": "ssm_state_size",
        "ssm.group_count": config.spelling("mamba_n_groups", "n_groups"),
        "ssm.time_step_rank": "mamba_num_heads",
    }
    mlp_size = config.size("moe_intermediate_size" if "E" in pattern else "intermediate_size")
    return {
        **settings,
        **kv_heads_by_layer(settings, [letter == "*" for letter in pattern]),
        **sizes(config, keys),
        "ssm.inner_size": config.size("mamba_num_heads") * config.size("mamba_head_dim"),
        "feed_forward_length": [mlp_size if letter in "-E" else 0 for letter in pattern],
        "rope.dimension_count": config.head_dim,
        "rope.scaling.finetuned": False,  # As in Granite, it says that there is no RoPE.
    }


def _nemotron_moe_settings(config: HfConfig) -> Settings:
    settings = _nemotron_settings(config) | grouped_experts(config)
    shared_size = config.size("moe_shared_expert_intermediate_size")
    settings["expert_shared_feed_forward_length"] = shared_size
    if latent_size := config.size("moe_latent_size", 0):
        settings["moe_latent_size"] = latent_size
    return settings


_NEMOTRON_H = Conversion(
    architecture="nemotron_h",
    model_types=("nemotron_h",),
    defaults={"layer_norm_epsilon": 1e-5},
    read_settings=_nemotron_settings,
    names=_NEMOTRON_NAMES,
    mtp_layers="dropped",
    row_orders=INTERLEAVED_ROPE,  # It has no RoPE, but its published files are in this order.
    transforms=TRANSFORMS,
)
CONVERSIONS = (
    replace(
        _NEMOTRON_H,
        architecture="nemotron_h_moe",
        applies=lambda config: "E" in _layer_pattern(config),
        read_settings=_nemotron_moe_settings,
    ),
    _NEMOTRON_H,
)
