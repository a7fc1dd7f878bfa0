"""Qwen2 and Qwen3, with experts, and the language models of Qwen3-VL."""

from dataclasses import replace

from llmdeploy.checkpoint.conversion.declaration import Conversion, Settings
from llmdeploy.checkpoint.conversion.rope import add_llama3_divisors, mrope_settings, rope_settings
from llmdeploy.checkpoint.conversion.settings import (
    decoder_settings,
    expert_counts,
    refuse_sliding_window,
)
from llmdeploy.checkpoint.conversion.tensors import EXPERT_SPLITS, MOE_NAMES
from llmdeploy.checkpoint.hf_config import HfConfig
from llmdeploy.checkpoint.lazy_tensor import LazyTensor


def _dense_settings(config: HfConfig) -> Settings:
    refuse_sliding_window(config)
    return decoder_settings(config) | rope_settings(config, other_types=("llama3",))


def expert_settings(config: HfConfig) -> Settings:
    config.require("norm_topk_prob", True)
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [])
    size = config.size("moe_intermediate_size")
    return expert_counts(config) | {"expert_feed_forward_length": size}


def _vl_settings(config: HfConfig) -> Settings:
    deepstack_layers = config.section("vision_config").items("deepstack_visual_indexes", int, [])
    return {
        **_dense_settings(config),
        **mrope_settings(config, default_sections=[24, 20, 20]),
        "n_deepstack_layers": len(deepstack_layers),
    }


def _with_outputs_as_rows(tensor: LazyTensor, shape: tuple[int, int]) -> LazyTensor:
    """Qwen3-VL's experts were published transposed. Like transformers, this goes by their shape."""
    return tensor if tensor.shape[1:] == shape else tensor.transpose()


def _orient_gate_and_up(tensor: LazyTensor, settings: Settings) -> LazyTensor:
    shape = (2 * settings["expert_feed_forward_length"], settings["embedding_length"])
    return _with_outputs_as_rows(tensor, shape)


def _orient_down(tensor: LazyTensor, settings: Settings) -> LazyTensor:
    shape = (settings["embedding_length"], settings["expert_feed_forward_length"])
    return _with_outputs_as_rows(tensor, shape)


def _vl_moe_settings(config: HfConfig) -> Settings:
    size = config.size("moe_intermediate_size")
    if config.size("hidden_size") in (size, 2 * size):  # Square experts could be either way round.
        raise config.unsupported("moe_intermediate_size")
    return _vl_settings(config) | expert_settings(config)


_QWEN2 = Conversion(
    architecture="qwen2",
    model_types=("qwen2",),
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4},
    read_settings=_dense_settings,
    names=MOE_NAMES,
    splits=EXPERT_SPLITS,
    finish=add_llama3_divisors,
)
CONVERSIONS = (
    _QWEN2,
    replace(_QWEN2, architecture="qwen3", model_types=("qwen3",)),
    replace(
        _QWEN2,
        architecture="qwen3moe",
        model_types=("qwen3_moe",),
        defaults={"rms_norm_eps": 1e-6, "rope_theta": 1e4, "norm_topk_prob": False},
        read_settings=lambda config: _dense_settings(config) | expert_settings(config),
    ),
    replace(
        _QWEN2,
        architecture="qwen3vl",
        model_types=("qwen3_vl", "qwen3_vl_text"),
        defaults={"head_dim": 128, "rms_norm_eps": 1e-6, "rope_theta": 5e5},
        read_settings=_vl_settings,
    ),
    replace(
        _QWEN2,
        architecture="qwen3vlmoe",
        model_types=("qwen3_vl_moe", "qwen3_vl_moe_text"),
        defaults={"rms_norm_eps": 1e-6, "rope_theta": 5e5},
        read_settings=_vl_moe_settings,
        transforms={
            "ffn_gate_up_exps.weight": _orient_gate_and_up,
            "ffn_down_exps.weight": _orient_down,
        },
    ),
)
