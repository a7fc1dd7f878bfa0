"""RoPE's settings in all their spellings, and the scalings that GGUF stores as tensors."""

import math
from dataclasses import replace

import numpy as np

from llmdeploy.checkpoint.conversion.declaration import Order, Settings, Tensors
from llmdeploy.checkpoint.hf_config import HfConfig
from llmdeploy.checkpoint.lazy_tensor import constant
from llmdeploy.checkpoint.tensor_names import ROPE_DIVISORS

_TOP_LEVEL_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


def read_rope(config: HfConfig) -> HfConfig:
    """Returns `rope_parameters`, filled in from the older keys.

    Where it has a part for each kind of layer, this is the part for full attention.
    """
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if rope.get("full_attention"):
        rope = rope.section("full_attention")
    defaults = {key: config.get(key) for key in _TOP_LEVEL_KEYS}
    rope = rope.with_defaults(defaults | {"rope_type": rope.get("type", "default")})
    return replace(rope, name=config.name)


def rope_settings(
    config: HfConfig,
    *,
    other_types: tuple[str, ...] = (),
    partial: bool = False,
    implied_mscale: float | None = None,
) -> Settings:
    """Covers linear scaling and YaRN. The caller sees to its `other_types` of scaling.

    `partial` says that the family may rotate a part of each head. `implied_mscale` is the factor
    on cosines and sines that the architecture derives under YaRN, if it is not the usual one.
    """
    rope = read_rope(config)
    rope.require("rope_type", "default", "linear", "yarn", *other_types)
    if not partial:
        rope.require("partial_rotary_factor", 1)
    settings: Settings = {
        "rope.dimension_count": int(config.head_dim * rope.number("partial_rotary_factor", 1)),
        "rope.freq_base": rope.number("rope_theta"),
    }
    kind = rope.get("rope_type")
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    if kind == "yarn":
        settings |= _yarn_settings(rope, config.size("max_position_embeddings"), implied_mscale)
    return settings


def _yarn_settings(rope: HfConfig, context: int, implied_mscale: float | None) -> Settings:
    rope.require("extrapolation_factor", 1)
    rope.require("attn_factor", 1)
    original_context = rope.size("original_max_position_embeddings", context)
    settings: Settings = {"rope.scaling.original_context_length": original_context}
    for key in ("beta_fast", "beta_slow"):
        if rope.get(key):
            settings[f"rope.scaling.yarn_{key}"] = rope.number(key)
    if rope.get("truncate") is not None:
        settings["rope.scaling.yarn_truncate"] = rope.flag("truncate")

    mscale = yarn_mscale(rope, 1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        on_whole_head = yarn_mscale(rope, rope.number("mscale_all_dim"))
        mscale = yarn_mscale(rope, rope.number("mscale")) / on_whole_head
    correction = rope.number("attention_factor", mscale) / (implied_mscale or yarn_mscale(rope, 1))
    if not math.isclose(correction, 1):
        settings["rope.scaling.attn_factor"] = correction
    return settings


def yarn_mscale(rope: HfConfig, multiplier: float) -> float:
    return 1 + 0.1 * multiplier * math.log(max(1, rope.number("factor", 1)))


def mrope_settings(config: HfConfig, default_sections: list[int]) -> Settings:
    rope = read_rope(config)
    rope.require("mrope_interleaved", True)
    sections = rope.items("mrope_section", int, default_sections)
    return {"rope.dimension_sections": [*sections, 0, 0, 0][:4]}


def add_llama3_divisors(config: HfConfig, tensors: Tensors) -> None:
    """GGUF stores Llama 3.1's RoPE scaling as a divisor for each frequency.

    A frequency that completes few rotations within the original context is divided by `factor`.
    One that completes many is kept, and those between are blended.
    """
    rope = read_rope(config)
    if rope.get("rope_type") != "llama3":
        return
    frequencies = rope.number("rope_theta") ** (-np.arange(0, config.head_dim, 2) / config.head_dim)
    rotations = rope.size("original_max_position_embeddings", 8192) * frequencies / math.tau
    bounds = [rope.number("low_freq_factor", 1), rope.number("high_freq_factor", 4)]
    unscaled_share = np.interp(rotations, bounds, [0, 1])
    scaled_share = (1 - unscaled_share) / rope.number("factor", 1)
    tensors[ROPE_DIVISORS] = constant(1 / (unscaled_share + scaled_share))


def _interleaved_pairs(head_count_key: str) -> Order:
    def order(settings: Settings) -> np.ndarray:
        # A hybrid model has a count for each layer.
        query_heads = int(np.max(settings["attention.head_count"]))
        num_heads = int(np.max(settings.get(head_count_key, query_heads)))
        head_dim = settings.get("attention.key_length", settings["embedding_length"] // query_heads)
        return np.arange(num_heads * head_dim).reshape(num_heads, 2, -1).swapaxes(1, 2).ravel()

    return order


# Hugging Face's RoPE pairs output i with i + head_dim / 2. GGUF's llama pairs neighbours.
INTERLEAVED_ROPE = {
    "attn_q": _interleaved_pairs("attention.head_count"),
    "attn_k": _interleaved_pairs("attention.head_count_kv"),
}
