"""Migrates the JSON of a saved plan from format 1 to format 2.

Most keys stay. Format 1 described a model layer by layer, at the sizes of one GPU's share, so the
GGUF metadata of format 2 is worked back from that. This needs none of the model's files.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from llmdeploy.checkpoint.tensor_names import layer_of

Json = dict[str, Any]

# The output matrices of each kind of block that format 1 could mark as `divided`.
_OUTPUTS = {
    "mixer": ("attn_output", "ssm_out"),
    "dense": ("ffn_down", "ffn_down_shexp"),
    "experts": ("ffn_down_exps",),
}
# A model that is cut short may have no layer of some kind. Its settings are still read.
_ANY_EXPERTS: Json = {
    **dict.fromkeys(("count", "used", "hidden", "shared_hidden", "groups", "groups_used"), 1),
    **{"sigmoid": False, "normalized": False, "scale": 1.0},
}
_ANY_DELTA_NET: Json = {"delta": {"keys": 1, "values": 1, "size": 1}, "taps": 2}


def migrate(plan: Json) -> Json:
    migrated = {"default_name": False, "digests": {}} | _model_plan(plan)
    migrated["format"] = 2
    migrated["profile"] = plan["profile"]
    if plan["draft"]:
        migrated["draft"] = _model_plan(plan["draft"])
    if plan["projector"]:
        migrated["projector"] = _projector(plan["projector"])
    return migrated


def _model_plan(plan: Json) -> Json:
    capacity = dict(plan["capacity"])
    capacity["bidirectional_image_tokens"] = capacity.pop("image_span")
    capacity["steps"] = [
        {
            "tokens": step["tokens"],
            "sequences": step["sequences"],
            "logit_rows": step["rows"],
            "images": step["pictured"] > 0,
        }
        for step in capacity["steps"]
    ]
    model = {
        "metadata": _metadata(plan["model"], plan["tensors"]),
        "mtp_layer": plan["model"]["layers"][-1]["drafts_from"] > 0,
        "sharded": _sharded(plan["model"], plan["tensors"]),
    }
    kept = {key: value for key, value in plan.items() if key != "profile"}
    return kept | {
        "kernels": _kernels(plan["kernels"]),
        "cpu_kernels": _kernels(plan["cpu_kernels"]),
        "capacity": capacity,
        "model": model,
    }


def _kernels(kernels: Json) -> Json:
    return {"dequantized_bytes": 0} | kernels


def _sharded(model: Json, tensors: Json) -> list[str]:
    names = ["output.weight"] if model["divided_head"] else []
    for i, layer in enumerate(model["layers"]):
        names += [f"blk.{i}.{stem}.weight" for kind in layer["divided"] for stem in _OUTPUTS[kind]]
    return [name for name in names if name in tensors]


def _metadata(model: Json, tensor_names: Iterable[str]) -> Json:
    """It gives the settings of every architecture. Each reads only its own."""
    layers = [_whole_layer(layer, model["devices"]) for layer in model["layers"]]
    stored_layers = 1 + max(layer_of(name) or 0 for name in tensor_names)
    main_layers = sum(not layer["drafts_from"] for layer in layers)
    settings = {
        "embedding_length": model["width"],
        "context_length": model["trained_context"],
        "attention.layer_norm_rms_epsilon": model["epsilon"],
        "block_count": stored_layers,
        "nextn_predict_layers": stored_layers - main_layers,
        "final_logit_softcapping": model["logit_cap"],
        "feed_forward_length": [layer["hidden"] or 1 for layer in layers],
    }
    mixers = [layer["mixer"] for layer in layers]
    settings |= _attention_settings(mixers, model["architecture"])
    settings |= _delta_net_settings(mixers)
    settings |= _expert_settings([layer["experts"] for layer in layers], model["architecture"])
    return {f"{model['architecture']}.{key}": value for key, value in settings.items()} | {
        "general.architecture": model["architecture"],
        "tokenizer.ggml.suppress_tokens": model["suppressed"],
    }


def _whole_layer(layer: Json, devices: int) -> Json:
    """Multiplies the sizes of one GPU's share back to those of the model."""

    def whole(sizes: Json, *keys: str) -> Json:
        return sizes | {key: sizes[key] * devices for key in keys}

    mixer = layer["mixer"]
    experts = layer["experts"]
    if "mixer" in layer["divided"]:
        if "delta" in mixer:
            mixer = mixer | {"delta": whole(mixer["delta"], "keys", "values")}
        elif mixer["heads"]["latent"]:
            mixer = mixer | {"heads": whole(mixer["heads"], "queries")}
        else:
            mixer = mixer | {"heads": whole(mixer["heads"], "queries", "keys")}
    if "dense" in layer["divided"]:
        layer = whole(layer, "hidden")
        if experts:
            experts = whole(experts, "shared_hidden")
    if "experts" in layer["divided"] and not experts["held"]:
        experts = whole(experts, "hidden")
    return layer | {"mixer": mixer, "experts": experts}


def _attention_settings(mixers: list[Json], architecture: str) -> Json:
    attention = [mixer for mixer in mixers if "heads" in mixer]
    if not attention:
        return {"attention.head_count": 1, "attention.key_length": 2}
    # Where only one of the two kinds of layer occurs, it stands in for the other.
    full = next((mixer for mixer in attention if not mixer["heads"]["window"]), attention[0])
    sliding = next((mixer for mixer in attention if mixer["heads"]["window"]), attention[0])
    heads = [(mixer if "heads" in mixer else full)["heads"] for mixer in mixers]
    settings = {
        "attention.head_count": [layer["queries"] for layer in heads],
        "attention.head_count_kv": [layer["keys"] for layer in heads],
        "attention.key_length": full["heads"]["size"],
        "rope.dimension_count": full["heads"]["rotary"],
        "attention.scale": full["heads"]["scale"],
        "attention.sliding_window_pattern": [layer["window"] > 0 for layer in heads],
        "attention.sliding_window": sliding["heads"]["window"] or 1,
        "attention.key_length_swa": sliding["heads"]["size"],
        "rope.dimension_count_swa": sliding["heads"]["rotary"],
        "rope.freq_base_swa": sliding["rope"]["base"],
    }
    settings |= _rope_settings(full["rope"])
    if architecture == "deepseek2":
        settings |= _latent_attention_settings(full)
    return settings


def _rope_settings(rope: Json) -> Json:
    settings = {
        "rope.freq_base": rope["base"],
        "rope.scaling.factor": rope["stretch"],
        "rope.scaling.attn_factor": rope["magnitude"],
        "rope.dimension_sections": rope["sections"],
    }
    if not rope["yarn_context"]:
        return settings
    yarn_mscale = 1 + 0.1 * math.log(rope["stretch"])
    return settings | {
        "rope.scaling.type": "yarn",
        "rope.scaling.attn_factor": _as_float32(rope["magnitude"] / yarn_mscale),
        "rope.scaling.original_context_length": rope["yarn_context"],
        "rope.scaling.yarn_beta_fast": rope["fast_turns"],
        "rope.scaling.yarn_beta_slow": rope["slow_turns"],
        "rope.scaling.yarn_truncate": rope["whole_bounds"],
    }


def _latent_attention_settings(mixer: Json) -> Json:
    heads = mixer["heads"]
    qk_head_dim = mixer["plain_size"] + heads["rotary"]
    settings = {
        "attention.head_count": heads["queries"],
        "attention.head_count_kv": 1,
        "attention.kv_lora_rank": heads["latent"],
        "attention.q_lora_rank": mixer["query_rank"],
        "attention.key_length_mla": qk_head_dim,
        "attention.value_length_mla": mixer["output_size"],
    }
    mscale = math.sqrt(heads["scale"] * math.sqrt(qk_head_dim))
    if not math.isclose(mscale, mixer["rope"]["magnitude"]):
        multiplier = (mscale - 1) / math.log(mixer["rope"]["stretch"])
        settings["rope.scaling.yarn_log_multiplier"] = _as_float32(multiplier)
        settings["rope.scaling.attn_factor"] = 1.0
    return settings


def _delta_net_settings(mixers: list[Json]) -> Json:
    delta_net = next((mixer for mixer in mixers if "delta" in mixer), _ANY_DELTA_NET)
    return {
        "attention.recurrent_layers": ["delta" in mixer for mixer in mixers],
        "ssm.group_count": delta_net["delta"]["keys"],
        "ssm.time_step_rank": delta_net["delta"]["values"],
        "ssm.state_size": delta_net["delta"]["size"],
        "ssm.conv_kernel": delta_net["taps"],
    }


def _expert_settings(layers: list[Json | None], architecture: str) -> Json:
    experts = next(filter(None, layers), None)
    if experts is None and architecture != "deepseek2":
        return {}
    experts = experts or _ANY_EXPERTS
    return {
        "leading_dense_block_count": layers.count(None),
        "expert_count": experts["count"],
        "expert_used_count": experts["used"],
        "expert_feed_forward_length": [(layer or experts)["hidden"] for layer in layers],
        "expert_shared_feed_forward_length": experts["shared_hidden"],
        "expert_shared_count": experts["shared_hidden"] // experts["hidden"],
        "expert_gating_func": 2 if experts["sigmoid"] else 1,
        "expert_weights_norm": experts["normalized"],
        "expert_weights_scale": experts["scale"],
        "expert_group_count": experts["groups"],
        "expert_group_used_count": experts["groups_used"],
    }


def _projector(projector: Json) -> Json:
    vision = projector["vision"]
    settings = {
        "block_count": vision["layers"],
        "embedding_length": vision["width"],
        "attention.head_count": vision["heads"],
        "attention.layer_norm_epsilon": vision["epsilon"],
        "feed_forward_length": vision["hidden"],
        "patch_size": vision["patch"],
        "image_mean": vision["mean"],
        "image_std": vision["deviation"],
    }
    metadata = {"general.architecture": "clip", "clip.projector_type": vision["kind"]}
    return {
        "source": projector["source"],
        "metadata": metadata | {f"clip.vision.{key}": value for key, value in settings.items()},
        "site": projector["site"],
        "kernels": _kernels(projector["kernels"]),
        "max_image_tokens": vision["most_tokens"],
        "head_dim_multiple": 64 if projector["kernels"]["family"] == "pallas" else 16,
        "chunk_patches": projector["chunk"],
        "cache_type": "f32" if projector["exact"] else "f16",
        "tensors": projector["tensors"],
    }


def _as_float32(value: float) -> float:
    """The file held a float32, so this undoes the rounding of working back to it."""
    return float(np.float32(value))
