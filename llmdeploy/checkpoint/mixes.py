"""Chooses each matrix's type under a mix such as Q4_K_M, by the same rules as llama-quantize.

A mix has a base type for most matrices, and gives more bits to those whose errors matter most.
"""

from collections.abc import Mapping

from llmdeploy.checkpoint.header import block_size
from llmdeploy.checkpoint.tensor_names import EMBEDDING, LM_HEAD, ROUTER, layer_of

FLOAT_TYPES = ("F32", "F16", "BF16")
# This maps each mix to its base type.
MIX_BASE_TYPES = {
    "Q8_0": "Q8_0",
    "Q6_K": "Q6_K",
    "Q5_K_M": "Q5_K",
    "Q4_K_M": "Q4_K",
    "Q4_K_S": "Q4_K",
    "Q3_K_M": "Q3_K",
    "Q4_0": "Q4_0",
    **{name: name for name in FLOAT_TYPES},
}
# The keys are all types that the quantizer can make. Each maps to the type that takes its place in
# a matrix whose rows are not a whole number of its blocks.
FALLBACK_TYPES = {
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "TQ2_0": "Q4_0",
    **dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", *FLOAT_TYPES), "F16"),
}
_VALUE_PROJECTIONS = ("attn_v", "attn_qkv", "attn_qkv_gate")
# These keep their stored types. They are small, and an error in a router changes which experts run.
_KEPT = (ROUTER, "per_layer_model_proj")
_MIXTRAL_EXPERTS = 8


def type_that_fits(type_name: str, num_columns: int) -> str:
    """Returns the type, or its first fallback whose block size divides a row."""
    while num_columns % block_size(type_name)[0]:
        type_name = FALLBACK_TYPES[type_name]
    return type_name


def mix_types(mix: str, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """Returns the type of each matrix in `shapes`, except for those that keep theirs."""
    base_type = MIX_BASE_TYPES[mix]
    num_layers = 1 + max(layer_of(name) or 0 for name in shapes)
    # A tied embedding counts as the output, and llama-quantize takes Gemma's second one along.
    output_matrices = (
        (LM_HEAD,) if LM_HEAD in shapes else (EMBEDDING, "per_layer_token_embd.weight")
    )
    value_projections = [name for name in shapes if name.split(".")[-2] in _VALUE_PROJECTIONS]
    value_projections.sort(key=lambda name: layer_of(name) or 0)
    # With eight experts, as in Mixtral, attention is so small a part that it gets more bits.
    boost_attention = mix not in FLOAT_TYPES and any(
        "_exps" in name and shape[0] == _MIXTRAL_EXPERTS for name, shape in shapes.items()
    )

    def choose_type(name: str) -> str:
        if name in output_matrices:
            return base_type if mix in ("Q8_0", *FLOAT_TYPES) else "Q6_K"
        if boost_attention and (name in value_projections or "attn_k." in name):
            return "Q8_0"
        if boost_attention and "attn_output" in name and base_type in ("Q3_K", "Q4_K"):
            return "Q5_K"
        if name in value_projections:
            return _sensitive_matrix_type(
                mix,
                index=value_projections.index(name),
                count=len(value_projections),
                q3_k_m_boosted=2,
                q4_k_s_boosted=4,
            )
        if "ffn_down" in name:
            return _sensitive_matrix_type(
                mix,
                index=layer_of(name) or 0,
                count=num_layers,
                q3_k_m_boosted=num_layers // 16,
                q4_k_s_boosted=num_layers // 8,
            )
        if "attn_output" in name and mix == "Q3_K_M":
            return "Q4_K"
        return base_type

    return {name: choose_type(name) for name in shapes if name.split(".")[-2] not in _KEPT}


def _sensitive_matrix_type(
    mix: str, *, index: int, count: int, q3_k_m_boosted: int, q4_k_s_boosted: int
) -> str:
    """Returns the type of a value or down projection, which is number `index` of `count` such.

    The last two arguments say how many of the first ones get Q5_K under those mixes.
    """
    if mix == "Q3_K_M":
        return "Q5_K" if index < q3_k_m_boosted else "Q4_K"
    if mix == "Q4_K_S" and index < q4_k_s_boosted:
        return "Q5_K"
    if mix in ("Q4_K_M", "Q5_K_M") and _use_more_bits(index, count):
        return "Q6_K"
    return MIX_BASE_TYPES[mix]


def _use_more_bits(index: int, count: int) -> bool:
    """llama.cpp's rule picks the first and the last eighth, and every third between them."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2
