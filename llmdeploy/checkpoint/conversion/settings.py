"""The settings that many families share, from config.json's keys to GGUF's."""

from gguf import ExpertGatingFuncType

from llmdeploy.checkpoint.conversion.declaration import Settings
from llmdeploy.checkpoint.hf_config import HfConfig

SIGMOID_GATING: Settings = {"expert_gating_func": int(ExpertGatingFuncType.SIGMOID)}


def sizes(config: HfConfig, keys: dict[str, str]) -> Settings:
    """Copies whole numbers. `keys` maps GGUF's keys to those of config.json."""
    return {gguf_key: config.size(key) for gguf_key, key in keys.items()}


def model_sizes(config: HfConfig) -> Settings:
    keys = {
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
    }
    return {"block_count": config.num_layers} | sizes(config, keys)


def decoder_settings(config: HfConfig, *, eps_key: str = "rms_norm_eps") -> Settings:
    """The settings of causal attention and gated MLPs, without those of RoPE."""
    config.require("hidden_act", "silu")
    config.require("is_causal", True)
    num_heads = config.size("num_attention_heads")
    return model_sizes(config) | {
        "attention.head_count_kv": config.size("num_key_value_heads", num_heads),
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.number(eps_key),
    }


def refuse_sliding_window(config: HfConfig) -> None:
    window = config.size("sliding_window", 0)
    is_used = config.flag("use_sliding_window", True)
    if is_used and 0 < window < config.size("max_position_embeddings"):
        raise config.unsupported("sliding_window")


def expert_counts(config: HfConfig) -> Settings:
    count_key = config.spelling("n_routed_experts", "num_experts", "num_local_experts")
    top_k_key = config.spelling("num_experts_per_tok", "top_k_experts")
    return sizes(config, {"expert_count": count_key, "expert_used_count": top_k_key})


def grouped_experts(config: HfConfig) -> Settings:
    """DeepSeek-V3's experts, which many families took over."""
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    keys = {
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
    }
    return {
        **expert_counts(config),
        **sizes(config, keys),
        "expert_shared_count": config.size("n_shared_experts", 0),
        "expert_weights_scale": config.number("routed_scaling_factor"),
        "expert_weights_norm": config.flag("norm_topk_prob", True),
    }


def all_but_every(period: int, num_layers: int) -> list[bool]:
    """A flag for each layer, which is false in the last of each period."""
    return [(layer + 1) % period != 0 for layer in range(num_layers)]


def sliding_layers(config: HfConfig, period: int) -> list[bool]:
    kinds = {"sliding_attention": True, "full_attention": False}
    return config.layer_flags("layer_types", kinds, all_but_every(period, config.num_layers))


def kv_heads_by_layer(settings: Settings, has_attention: list[bool]) -> Settings:
    """GGUF marks the layers without attention by their having no KV heads."""
    num_heads = settings["attention.head_count_kv"]
    return {"attention.head_count_kv": [num_heads if flag else 0 for flag in has_attention]}
