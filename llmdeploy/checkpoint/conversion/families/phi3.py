"""Phi-3, 3.5 and 4, with LongRoPE."""

import math

from llmdeploy.checkpoint.conversion.declaration import Conversion, Settings, Tensors
from llmdeploy.checkpoint.conversion.rope import (
    read_rope,
    rope_settings,
)
from llmdeploy.checkpoint.conversion.settings import (
    decoder_settings,
)
from llmdeploy.checkpoint.conversion.tensors import (
    DECODER_NAMES,
)
from llmdeploy.checkpoint.hf_config import HfConfig
from llmdeploy.checkpoint.lazy_tensor import constant

_LONGROPE_NAMES = ("longrope", "su")


def _read_settings(config: HfConfig) -> Settings:
    rope = read_rope(config)
    rope.require("rope_type", "default", *_LONGROPE_NAMES)
    original_context = rope.size("original_max_position_embeddings")
    settings = {
        **decoder_settings(config),
        **rope_settings(config, other_types=_LONGROPE_NAMES, partial=True),
        "rope.scaling.original_context_length": original_context,
        "attention.sliding_window": config.size("sliding_window", 0),
    }
    if rope.get("rope_type") in _LONGROPE_NAMES:
        factor = rope.number("factor", settings["context_length"] / original_context)
        mscale = math.sqrt(1 + math.log(max(1, factor), max(2, original_context)))
        settings["rope.scaling.attn_factor"] = rope.number("attention_factor", mscale)
    return settings


def _add_rope_factors(config: HfConfig, tensors: Tensors) -> None:
    rope = read_rope(config)
    if rope.get("rope_type") in _LONGROPE_NAMES:
        for length in ("long", "short"):
            factors = rope.items(f"{length}_factor", float)
            tensors[f"rope_factors_{length}.weight"] = constant(factors)


CONVERSIONS = (
    Conversion(
        architecture="phi3",
        model_types=("phi3",),
        defaults={
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e4,
        },
        read_settings=_read_settings,
        names=DECODER_NAMES | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
        finish=_add_rope_factors,
    ),
)
