"""The model families that llmdeploy runs. To add one, list its file from `models/` here."""

from llmdeploy.arch.models import (
    bert,
    deepseek2,
    deepseek32,
    gemma3,
    gemma4,
    gemma4_vision,
    gemma_embedding,
    glm4_moe,
    glm_dsa,
    gpt_oss,
    granite,
    granite_hybrid,
    lfm2,
    llama,
    minimax_m2,
    mistral3,
    nemotron_h,
    phi3,
    qwen2,
    qwen3,
    qwen35,
    qwen35_vision,
    smollm3,
)

_LANGUAGE_MODELS = [
    llama.FAMILY,
    qwen2.FAMILY,
    qwen3.FAMILY,
    gpt_oss.FAMILY,
    deepseek2.FAMILY,
    deepseek32.FAMILY,
    glm_dsa.FAMILY,
    qwen35.FAMILY,
    gemma3.FAMILY,
    gemma4.FAMILY,
    smollm3.FAMILY,
    mistral3.FAMILY,
    phi3.FAMILY,
    granite.FAMILY,
    granite_hybrid.FAMILY,
    nemotron_h.FAMILY,
    lfm2.FAMILY,
    glm4_moe.FAMILY,
    minimax_m2.FAMILY,
    bert.FAMILY,
    gemma_embedding.FAMILY,
]
_VISION_ENCODERS = [
    qwen35_vision.FAMILY,
    gemma4_vision.FAMILY,
]

MODEL_FAMILIES = {name: family for family in _LANGUAGE_MODELS for name in family.architectures}
VISION_FAMILIES = {family.projector_type: family for family in _VISION_ENCODERS}
