"""The architectures that llmdeploy runs, each as the layer that its header describes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from llmdeploy.arch.config import (
    EMBEDDING,
    LM_HEAD,
    Attention,
    DeltaNet,
    LatentAttention,
    Layer,
    ModelConfig,
    Rope,
)
from llmdeploy.arch.reading import MAX_HEAD_SIZE, Reading
from llmdeploy.arch.tensors import check_tensors
from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import InputError, RecipeError
from pallas_kernels.activation import GatedActivation
from pallas_kernels.heads import DeltaHeads, Heads

GELU = GatedActivation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
_SOFTMAX, _SIGMOID = 1, 2  # values of expert_gating_func


def _dense_or_sparse(model: Reading, i: int, mixer: Attention | DeltaNet) -> Layer:
    if model.count("expert_count", 0):
        return Layer(mixer, experts=model.experts(i))
    return Layer(mixer, model.hidden(i))


def _llama(model: Reading, i: int) -> Layer:
    heads = model.heads(i, interleaved_rope=True)
    heads = replace(heads, scale=model.number("attention.scale", 0) or heads.scale)
    return _dense_or_sparse(model, i, Attention(heads, model.rope()))


def _qwen2(model: Reading, i: int) -> Layer:
    return Layer(Attention(model.heads(i), model.rope()), model.hidden(i))


def _qwen3(model: Reading, i: int) -> Layer:
    return _dense_or_sparse(model, i, Attention(model.heads(i), model.rope(), head_norms=True))


def _gpt_oss(model: Reading, i: int) -> Layer:
    slides = model.all_but_every("attention.sliding_window_pattern", 2)[i]
    heads = replace(model.heads(i), sliding_window=model.count("attention.sliding_window") * slides)
    return Layer(
        Attention(heads, model.rope()),
        experts=model.experts(i),
        gate=GatedActivation(slope=1.702, limit=7.0, up_offset=1.0),
        feed_forward_norm="post_attention_norm",
    )


def _deepseek2(model: Reading, i: int) -> Layer:
    latent, rotary = model.count("attention.kv_lora_rank"), model.count("rope.dimension_count")
    size, rope = model.count("attention.key_length_mla"), model.rope()
    for key, value in (
        ("head_count_kv", 1),
        ("key_length", latent + rotary),
        ("value_length", latent),
    ):
        model.require(f"attention.{key}", value)
    if rotary % 2 or rotary >= size or latent + rotary > MAX_HEAD_SIZE:
        raise model.refusal(f"its heads turn {rotary} of {size}, with a latent of {latent}")
    # YaRN's gain applies to the whole head here, not just to its rotary part.
    gain = rope.magnitude
    if multiplier := model.number("rope.scaling.yarn_log_multiplier", 0):
        gain, rope = 1 + multiplier * math.log(rope.stretch), replace(rope, magnitude=1.0)
    queries = model.count("attention.head_count")
    heads = Heads(
        queries, 1, latent + rotary, gain**2 / math.sqrt(size), rotary, True, latent_dim=latent
    )
    ranks = model.count("attention.q_lora_rank", 0), size - rotary
    mixer = LatentAttention(heads, rope, *ranks, model.count("attention.value_length_mla"))

    if (scoring := model.count("expert_gating_func")) not in (_SOFTMAX, _SIGMOID):
        raise model.refusal(f"expert_gating_func {scoring} is not supported")
    experts = model.experts(i)
    experts = replace(
        experts,
        sigmoid=scoring == _SIGMOID,
        normalized=model.flag("expert_weights_norm", False),
        shared_hidden=experts.hidden * model.count("expert_shared_count"),
    )
    dense = i < model.count("leading_dense_block_count", 0)
    return Layer(mixer, model.hidden(i)) if dense else Layer(mixer, experts=experts)


def _qwen35(model: Reading, i: int) -> Layer:
    delta = DeltaHeads(
        *(model.count(f"ssm.{n}") for n in ("group_count", "time_step_rank", "state_size"))
    )
    model.require("ssm.inner_size", delta.num_v_heads * delta.head_dim)
    recurrent = DeltaNet(delta, model.count("ssm.conv_kernel"))
    if delta.num_v_heads % delta.num_k_heads or recurrent.taps < 2:
        raise model.refusal(f"its delta net has {delta} and {recurrent.taps} taps")
    rope = replace(model.rope(), sections=model.sections())
    attention = Attention(model.heads(i), rope, head_norms=True, gated=True)
    recurs = model.all_but_every(
        "attention.recurrent_layers", model.count("full_attention_interval", 4)
    )
    layer = _dense_or_sparse(model, i, recurrent if i < model.layers and recurs[i] else attention)
    if layer.experts:
        shared = model.count("expert_shared_feed_forward_length", 0) or model.hidden(i)
        layer = replace(layer, experts=replace(layer.experts, shared_hidden=shared))
    return replace(layer, feed_forward_norm="post_attention_norm")


def _gemma4(model: Reading, i: int) -> Layer:
    window = model.count("attention.sliding_window")
    local, overall = Rope(model.number("rope.freq_base_swa", 1e4), divided=False), model.rope()
    slides = model.all_but_every("attention.sliding_window_pattern", 6)[i]
    heads = [model.heads(i, suffix=suffix) for suffix in ("", "_swa")][slides]
    heads = replace(heads, scale=1.0, sliding_window=window * slides, normed_values=True)
    experts = model.experts(i) if model.count("expert_count", 0) else None
    mixer = Attention(heads, local if slides else overall, head_norms=True)
    return Layer(mixer, model.hidden(i), experts, GELU, sandwich=True)


ARCHITECTURES: dict[str, Callable[[Reading, int], Layer]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3,
    "gpt-oss": _gpt_oss,
    "deepseek2": _deepseek2,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "gemma4": _gemma4,
}


def describe(header: Header, drafting: bool = False) -> ModelConfig:
    """With `drafting`, the last layer is the model's own drafting layer."""
    if (name := header.architecture) not in ARCHITECTURES:
        raise InputError(
            f"{header.name}: the architecture '{name}' is not supported; "
            f"llmdeploy runs: {', '.join(ARCHITECTURES)}"
        )
    model = Reading(header)
    vocabulary = header.tensors[EMBEDDING].shape[0] if EMBEDDING in header.tensors else 0
    suppressed = header.metadata.get("tokenizer.ggml.suppress_tokens", np.zeros(0, int))
    if not isinstance(suppressed, np.ndarray):
        raise model.refusal("its suppress_tokens are not a list of ids")
    description = ModelConfig(
        name,
        model.width,
        vocabulary,
        model.count("context_length"),
        model.number("attention.layer_norm_rms_epsilon"),
        tuple(ARCHITECTURES[name](model, i) for i in range(model.layers)),
        tied=LM_HEAD not in header.tensors,
        suppressed_tokens=tuple(int(i) for i in suppressed if 0 <= i < vocabulary),
    )
    if name == "gemma4":
        cap = model.number("final_logit_softcapping", 30)
        description = replace(description, embedding_scale=math.sqrt(model.width), logit_cap=cap)
    if drafting:
        if model.stored_layers != model.layers + 1 or ARCHITECTURES[name] is not _qwen35:
            problem = f"{header.name} has no drafting layer of Qwen3.5's or 3.6's kind"
            raise RecipeError(("serving", "speculative", "type"), problem)
        own = replace(_qwen35(model, model.layers), drafts_from=model.width)
        description = replace(description, layers=(*description.layers, own))
    model.finish()
    check_tensors(model, description)
    return description
