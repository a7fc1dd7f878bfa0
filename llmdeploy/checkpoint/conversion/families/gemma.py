"""Gemma 3, EmbeddingGemma and Gemma 4."""

from dataclasses import replace

import numpy as np

from llmdeploy.checkpoint.conversion.declaration import Conversion, Settings, Tensors
from llmdeploy.checkpoint.conversion.rope import read_rope, rope_settings
from llmdeploy.checkpoint.conversion.settings import (
    all_but_every,
    decoder_settings,
    expert_counts,
    sliding_layers,
)
from llmdeploy.checkpoint.conversion.tensors import DECODER_NAMES, add_one, stacked_expert_names
from llmdeploy.checkpoint.hf_config import HfConfig
from llmdeploy.checkpoint.lazy_tensor import constant
from llmdeploy.checkpoint.tensor_names import ROPE_DIVISORS

_PERIOD = 6  # By default, all layers slide but every sixth.
_UNROTATED = 1e30  # A frequency that is divided by this turns no more.
_DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
}
_GEMMA3_NAMES = DECODER_NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GEMMA4_NAMES = _GEMMA3_NAMES | {
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    **stacked_expert_names("experts"),
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}


def _shared_settings(config: HfConfig) -> Settings:
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("attn_logit_softcapping")
    sliding_rope = config.section("rope_parameters").section("sliding_attention")
    sliding_rope.require("rope_type", "default")
    sliding_rope.require("partial_rotary_factor", 1)
    sliding_theta = sliding_rope.number("rope_theta", config.number("rope_local_base_freq", 1e4))
    # Gemma reads only hidden_activation, and some of its configs also have a hidden_act.
    settings = decoder_settings(replace(config, values={**config.values, "hidden_act": None}))
    settings["rope.freq_base_swa"] = sliding_theta
    settings["attention.sliding_window"] = config.size("sliding_window")
    if softcap := config.number("final_logit_softcapping", 0):
        settings["final_logit_softcapping"] = softcap
    return settings


def _gemma3_settings(config: HfConfig) -> Settings:
    settings = _shared_settings(config) | rope_settings(config)
    is_sliding = sliding_layers(config, config.size("sliding_window_pattern", _PERIOD))
    if is_sliding != all_but_every(_PERIOD, config.num_layers):
        settings["attention.sliding_window_pattern"] = is_sliding
    settings["attention.scale"] = config.number("query_pre_attn_scalar") ** -0.5
    return settings


def _embedding_settings(config: HfConfig) -> Settings:
    config.require("query_pre_attn_scalar", config.head_dim)
    settings = _gemma3_settings(config) | {"attention.causal": False}
    del settings["attention.scale"]
    return settings


def _full_attention_config(config: HfConfig) -> HfConfig:
    """Gemma 4's config as its layers of full attention see it."""
    overrides = {"head_dim": config.size("global_head_dim", 512)}
    if config.flag("attention_k_eq_v", False) and config.get("num_global_key_value_heads"):
        overrides["num_key_value_heads"] = config.size("num_global_key_value_heads")
    if per_layer := config.section("per_layer_config").values:
        is_sliding = sliding_layers(config, _PERIOD)
        overrides = next(iter(per_layer.values()))
        expected = {str(layer): overrides for layer, flag in enumerate(is_sliding) if not flag}
        stated = {layer.lstrip("0") or "0": values for layer, values in per_layer.items()}
        if stated != expected or not set(overrides) <= {"head_dim", "num_key_value_heads"}:
            raise config.unsupported("per_layer_config")
    return replace(config, values={**config.values, **overrides})


def _gemma4_settings(config: HfConfig) -> Settings:
    config.require("use_bidirectional_attention", "vision", False)
    full = _full_attention_config(config)
    rope = read_rope(config).with_defaults({"rope_theta": 1e6})
    if config.get("rope_parameters") and rope.get("rope_type") != "proportional":
        raise rope.unsupported("rope_type")
    rope.require("factor", 1)
    is_sliding = sliding_layers(config, _PERIOD)
    if is_sliding[-1]:  # Transformers would change the last layer.
        raise config.unsupported("layer_types")
    num_shared = config.size("num_kv_shared_layers", 0)
    settings = _shared_settings(full) | {
        "rope.freq_base": rope.number("rope_theta"),
        "rope.dimension_count": full.head_dim,
        "rope.dimension_count_swa": config.head_dim,
        "attention.key_length_swa": config.head_dim,
        "attention.value_length_swa": config.head_dim,
        "attention.sliding_window_pattern": is_sliding,
        "attention.shared_kv_layers": num_shared,
        "embedding_length_per_layer_input": config.size("hidden_size_per_layer_input", 0),
        "final_logit_softcapping": config.number("final_logit_softcapping"),
    }
    if full.get("num_key_value_heads") != config.get("num_key_value_heads"):
        settings["attention.head_count_kv"] = [
            (config if flag else full).size("num_key_value_heads") for flag in is_sliding
        ]
    if config.flag("use_double_wide_mlp", False):
        size = config.size("intermediate_size")
        first_shared = config.num_layers - num_shared
        settings["feed_forward_length"] = [
            size if layer < first_shared else 2 * size for layer in range(config.num_layers)
        ]
    if config.flag("enable_moe_block", False):
        size_key = config.spelling("moe_intermediate_size", "expert_intermediate_size")
        settings |= expert_counts(config) | {"expert_feed_forward_length": config.size(size_key)}
    return settings


def _add_proportional_rope(config: HfConfig, tensors: Tensors) -> None:
    """Only the first pairs of a head turn, at the frequencies that they have in the whole head."""
    num_pairs = _full_attention_config(config).head_dim // 2
    default_share = 1 if config.get("rope_parameters") else 0.25
    num_rotated = int(num_pairs * read_rope(config).number("partial_rotary_factor", default_share))
    tensors[ROPE_DIVISORS] = constant(np.where(np.arange(num_pairs) < num_rotated, 1, _UNROTATED))


_GEMMA3 = Conversion(
    architecture="gemma3",
    model_types=("gemma3", "gemma3_text"),
    defaults=_DEFAULTS,
    read_settings=_gemma3_settings,
    names=_GEMMA3_NAMES,
    transforms={"*norm.weight": add_one},
)
CONVERSIONS = (
    replace(
        _GEMMA3,
        architecture="gemma-embedding",
        applies=lambda config: config.flag("use_bidirectional_attention", False),
        read_settings=_embedding_settings,
    ),
    _GEMMA3,
    Conversion(
        architecture="gemma4",
        model_types=("gemma4", "gemma4_text"),
        defaults=_DEFAULTS | {"hidden_size_per_layer_input": 256},
        read_settings=_gemma4_settings,
        names=_GEMMA4_NAMES,
        finish=_add_proportional_rope,
    ),
)
