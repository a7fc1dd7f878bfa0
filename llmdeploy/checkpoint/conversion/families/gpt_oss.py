"""gpt-oss, with its experts in MXFP4 or as floats."""

import numpy as np

from llmdeploy.checkpoint.conversion.declaration import Conversion, Settings, Tensors
from llmdeploy.checkpoint.conversion.rope import rope_settings
from llmdeploy.checkpoint.conversion.settings import (
    all_but_every,
    decoder_settings,
    expert_counts,
    sizes,
    sliding_layers,
)
from llmdeploy.checkpoint.conversion.tensors import DECODER_NAMES, stacked_expert_names
from llmdeploy.checkpoint.hf_config import HfConfig
from llmdeploy.checkpoint.lazy_tensor import mxfp4

_NAMES = {
    **DECODER_NAMES,
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
    **stacked_expert_names("mlp.experts"),
    **{
        f"mlp.experts.{projection}_proj_{part}": f"ffn_{projection}_exps.{part}"
        for projection in ("gate_up", "down")
        for part in ("bias", "blocks", "scales")
    },
}


def _read_settings(config: HfConfig) -> Settings:
    config.require("swiglu_limit", 7)
    config.require("swiglu_alpha", 1.702)
    if sliding_layers(config, period=2) != all_but_every(2, config.num_layers):
        raise config.unsupported("layer_types")
    keys = {
        "attention.sliding_window": "sliding_window",
        "expert_feed_forward_length": "intermediate_size",
    }
    if not config.get("rope_scaling") and not config.get("rope_parameters"):
        raise config.refusal("rope_scaling is missing")  # Transformers' default is not plain RoPE.
    return {
        **decoder_settings(config),
        **rope_settings(config),
        **expert_counts(config),
        **sizes(config, keys),
    }


def _unpack_experts(config: HfConfig, tensors: Tensors) -> None:
    """Joins MXFP4's codes and scales, and parts the gate from up: their outputs take turns."""
    for name in [name for name in tensors if name.endswith("_exps.blocks")]:
        module = name.removesuffix(".blocks")
        if f"{module}.scales" in tensors:
            tensors[f"{module}.weight"] = mxfp4(tensors.pop(name), tensors.pop(f"{module}.scales"))
    for name in [name for name in tensors if ".ffn_gate_up_exps." in name]:
        fused = tensors.pop(name)
        take = fused.take_columns if name.endswith(".bias") else fused.take_rows
        gate, up = np.arange(fused.shape[1]).reshape(-1, 2).T
        tensors[name.replace("gate_up", "gate")] = take(gate)
        tensors[name.replace("gate_up", "up")] = take(up)


CONVERSIONS = (
    Conversion(
        architecture="gpt-oss",
        model_types=("gpt_oss",),
        defaults={"head_dim": 64, "rms_norm_eps": 1e-5, "rope_theta": 1.5e5},
        read_settings=_read_settings,
        names=_NAMES,
        transforms={"ffn_*_exps.weight": lambda tensor, _: tensor.transpose()},
        finish=_unpack_experts,
    ),
)
