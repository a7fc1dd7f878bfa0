"""DeepSeek-V2 to V3.2, and GLM-4.5 to 5, which have DeepSeek's experts."""

from dataclasses import replace

from gguf import ExpertGatingFuncType

from llmdeploy.checkpoint.conversion.declaration import Conversion, Settings, Tensors
from llmdeploy.checkpoint.conversion.rope import read_rope, rope_settings
from llmdeploy.checkpoint.conversion.settings import (
    SIGMOID_GATING,
    decoder_settings,
    expert_counts,
    grouped_experts,
    sizes,
)
from llmdeploy.checkpoint.conversion.tensors import EXPERT_SPLITS, MOE_NAMES, MTP_NAMES
from llmdeploy.checkpoint.hf_config import HfConfig
from llmdeploy.checkpoint.lazy_tensor import LazyTensor

_NAMES = {
    **MOE_NAMES,
    **MTP_NAMES,
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
}


def _leading_dense_layers(config: HfConfig) -> Settings:
    config.require("moe_layer_freq", 1)
    default = [
        layer < config.size("first_k_dense_replace", 0) for layer in range(config.num_layers)
    ]
    is_dense = config.layer_flags("mlp_layer_types", {"dense": True, "sparse": False}, default)
    if is_dense != sorted(is_dense, reverse=True):
        raise config.unsupported("mlp_layer_types")
    return {"leading_dense_block_count": sum(is_dense)}


def _v3_experts(config: HfConfig) -> Settings:
    return _leading_dense_layers(config) | grouped_experts(config) | SIGMOID_GATING


def _v2_experts(config: HfConfig) -> Settings:
    config.require("scoring_func", "softmax")
    config.require("topk_method", "greedy")  # V2 ranks groups of experts otherwise than V3.
    config.require("norm_topk_prob", False)
    return {
        **_leading_dense_layers(config),
        **expert_counts(config),
        "expert_feed_forward_length": config.size("moe_intermediate_size"),
        "expert_shared_count": config.size("n_shared_experts", 0),
        "expert_weights_scale": config.number("routed_scaling_factor", 1),
        "expert_gating_func": int(ExpertGatingFuncType.SOFTMAX),
    }


def _latent_attention(config: HfConfig) -> Settings:
    config.require("rope_interleave", True)
    kv_lora_rank = config.size("kv_lora_rank")
    rotary_dim = config.size("qk_rope_head_dim")
    settings = {
        **decoder_settings(config),
        **rope_settings(config, implied_mscale=1),
        "rope.dimension_count": rotary_dim,
        "attention.head_count_kv": 1,
        "attention.kv_lora_rank": kv_lora_rank,
        "attention.key_length": kv_lora_rank + rotary_dim,
        "attention.value_length": kv_lora_rank,
        "attention.key_length_mla": config.size("qk_nope_head_dim") + rotary_dim,
        "attention.value_length_mla": config.size("v_head_dim"),
    }
    if q_lora_rank := config.size("q_lora_rank", 0):
        settings["attention.q_lora_rank"] = q_lora_rank
    rope = read_rope(config)
    if rope.get("rope_type") == "yarn":
        # GGUF has one factor for the whole head, and none for its rotary part alone.
        if "rope.scaling.attn_factor" in settings:
            raise rope.unsupported(rope.spelling("attention_factor", "mscale"))
        settings["rope.scaling.yarn_log_multiplier"] = 0.1 * rope.number("mscale_all_dim")
    return settings


def _v3_settings(config: HfConfig) -> Settings:
    return _latent_attention(config) | _v3_experts(config)


def _sparse_attention_settings(config: HfConfig) -> Settings:
    keys = {
        "attention.indexer.head_count": "index_n_heads",
        "attention.indexer.key_length": "index_head_dim",
        "attention.indexer.top_k": "index_topk",
    }
    return _v3_settings(config) | sizes(config, keys)


def _glm_dsa_settings(config: HfConfig) -> Settings:
    """A layer has an indexer of its own, or shares the choice of the last one that has."""
    config.require("indexer_rope_interleave", True)
    period = config.size("index_topk_freq", 1)
    offset = config.size("index_skip_topk_offset", 0)
    default = [max(layer - offset + 1, 0) % period == 0 for layer in range(config.num_layers)]
    pattern = config.get("index_topk_pattern")
    config = config.with_defaults(
        {"indexer_types": list(pattern) if isinstance(pattern, str) else pattern}
    )
    kinds = {"full": True, "F": True, "shared": False, "S": False}
    has_indexer = config.layer_flags("indexer_types", kinds, default)
    return _sparse_attention_settings(config) | {"attention.indexer.types": has_indexer}


def _glm4_settings(config: HfConfig) -> Settings:
    return decoder_settings(config) | rope_settings(config, partial=True) | _v3_experts(config)


def _split_keys_and_values(tensor: LazyTensor, settings: Settings) -> Tensors:
    """GGUF has a matrix for each head. That of the keys is transposed, to apply to the queries."""
    key_size = settings["attention.key_length_mla"] - settings["rope.dimension_count"]
    size = key_size + settings["attention.value_length_mla"]
    heads = tensor.reshape(settings["attention.head_count"], size, tensor.shape[-1])
    return {
        "attn_k_b": heads.take_rows(range(key_size)).transpose(),
        "attn_v_b": heads.take_rows(range(key_size, size)),
    }


_DEEPSEEK_V3 = Conversion(
    architecture="deepseek2",
    model_types=("deepseek_v3",),
    defaults={"first_k_dense_replace": 3, "rms_norm_eps": 1e-6, "rope_theta": 1e4},
    read_settings=_v3_settings,
    names=_NAMES,
    mtp_layers="dropped",
    splits=EXPERT_SPLITS | {"attn_kv_b": _split_keys_and_values},
)
_GLM_DEFAULTS = {"first_k_dense_replace": 1, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
CONVERSIONS = (
    _DEEPSEEK_V3,
    replace(
        _DEEPSEEK_V3,
        model_types=("deepseek_v2",),
        defaults={"rms_norm_eps": 1e-6, "rope_theta": 1e4},
        read_settings=lambda config: _latent_attention(config) | _v2_experts(config),
    ),
    replace(
        _DEEPSEEK_V3, model_types=("glm4_moe_lite",), defaults=_GLM_DEFAULTS, mtp_layers="kept"
    ),
    replace(
        _DEEPSEEK_V3,
        architecture="deepseek32",
        model_types=("deepseek_v32",),
        read_settings=_sparse_attention_settings,
        mtp_layers="kept",
    ),
    replace(
        _DEEPSEEK_V3,
        architecture="glm-dsa",
        model_types=("glm_moe_dsa",),
        defaults=_GLM_DEFAULTS | {"first_k_dense_replace": 3, "index_skip_topk_offset": 2},
        read_settings=_glm_dsa_settings,
        mtp_layers="kept",
    ),
    Conversion(
        architecture="glm4moe",
        model_types=("glm4_moe",),
        defaults=_GLM_DEFAULTS | {"partial_rotary_factor": 0.5},
        read_settings=_glm4_settings,
        names=MOE_NAMES | MTP_NAMES | {"post_attention_layernorm": "post_attention_norm"},
        mtp_layers="kept",
        splits=EXPERT_SPLITS,
    ),
)
