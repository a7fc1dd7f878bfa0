"""Llama, and the models that differ little from it: Mistral, SmolLM3, Mixtral and MiniMax-M2."""

from dataclasses import replace

from llmdeploy.checkpoint.conversion.declaration import Conversion, Settings
from llmdeploy.checkpoint.conversion.rope import (
    INTERLEAVED_ROPE,
    add_llama3_divisors,
    read_rope,
    rope_settings,
    yarn_mscale,
)
from llmdeploy.checkpoint.conversion.settings import (
    SIGMOID_GATING,
    all_but_every,
    decoder_settings,
    expert_counts,
    refuse_sliding_window,
)
from llmdeploy.checkpoint.conversion.tensors import (
    DECODER_NAMES,
    EXPERT_SPLITS,
    MOE_NAMES,
    numbered_mlp_names,
)
from llmdeploy.checkpoint.hf_config import HfConfig

_MIXTRAL_NAMES = {
    **MOE_NAMES,
    "block_sparse_moe.gate": "ffn_gate_inp",
    **numbered_mlp_names("block_sparse_moe.experts.*", "_exps"),
}


def _llama_settings(config: HfConfig) -> Settings:
    refuse_sliding_window(config)
    return decoder_settings(config) | rope_settings(config, other_types=("llama3",))


def _smollm3_settings(config: HfConfig) -> Settings:
    default = all_but_every(config.size("no_rope_layer_interval", 4), config.num_layers)
    # In spite of its name, the list has a 1 for each layer with RoPE.
    has_rope = config.layer_flags("no_rope_layers", {0: False, 1: True}, default)
    return _llama_settings(config) | {"attention.rope_pattern": has_rope}


def _ministral3_settings(config: HfConfig) -> Settings:
    refuse_sliding_window(config)
    rope = read_rope(config)
    if rope.get("rope_type") != "yarn":
        raise rope.unsupported("rope_type")
    multiplier = rope.number("mscale_all_dim", 0)
    implied_mscale = yarn_mscale(rope, 1) / yarn_mscale(rope, multiplier)
    return {
        **decoder_settings(config),
        **rope_settings(config, implied_mscale=implied_mscale),
        "rope.scaling.yarn_log_multiplier": multiplier,
        "attention.temperature_scale": rope.number("llama_4_scaling_beta", 0),
    }


def _minimax_settings(config: HfConfig) -> Settings:
    refuse_sliding_window(config)
    config.require("scoring_func", "sigmoid")
    rotary_share = config.size("rotary_dim", config.head_dim) / config.head_dim
    config = config.with_defaults({"partial_rotary_factor": rotary_share})
    return {
        **decoder_settings(config),
        **rope_settings(config, partial=True),
        **expert_counts(config),
        **SIGMOID_GATING,
        "expert_feed_forward_length": config.size("intermediate_size"),
    }


_LLAMA = Conversion(
    architecture="llama",
    model_types=("llama", "mistral"),
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4},
    read_settings=_llama_settings,
    names=DECODER_NAMES,
    row_orders=INTERLEAVED_ROPE,
    finish=add_llama3_divisors,
)
CONVERSIONS = (
    replace(
        _LLAMA,
        architecture="mistral3",
        applies=lambda config: config.get("architectures") == ["Mistral3ForConditionalGeneration"],
    ),
    _LLAMA,
    replace(
        _LLAMA,
        architecture="mistral3",
        model_types=("ministral3",),
        defaults={"head_dim": 128, "rms_norm_eps": 1e-5},
        read_settings=_ministral3_settings,
    ),
    replace(
        _LLAMA,
        architecture="smollm3",
        model_types=("smollm3",),
        defaults={"rms_norm_eps": 1e-6, "rope_theta": 2e6, "use_sliding_window": False},
        read_settings=_smollm3_settings,
    ),
    replace(
        _LLAMA,
        model_types=("mixtral",),
        defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6},
        read_settings=lambda config: _llama_settings(config) | expert_counts(config),
        names=_MIXTRAL_NAMES,
        splits=EXPERT_SPLITS,
    ),
    Conversion(
        architecture="minimax-m2",
        model_types=("minimax_m2",),
        defaults={"head_dim": 128, "rms_norm_eps": 1e-6, "rope_theta": 5e6},
        read_settings=_minimax_settings,
        names={
            **_MIXTRAL_NAMES,
            "block_sparse_moe.e_score_correction_bias": "exp_probs_b.bias",
            "mlp.e_score_correction_bias": "exp_probs_b.bias",
        },
        splits=EXPERT_SPLITS,
    ),
)
