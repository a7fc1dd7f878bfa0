"""The type that each matrix gets under a name such as Q4_K_M: the same as llama-quantize gives."""

from __future__ import annotations

from collections.abc import Mapping

from llmdeploy.checkpoint.header import block_size
from llmdeploy.checkpoint.tensor_names import EMBEDDING, LM_HEAD, layer_of

FLOATS = ("F32", "F16", "BF16")
MIXES = {"Q8_0": "Q8_0", "Q6_K": "Q6_K", "Q5_K_M": "Q5_K", "Q4_K_M": "Q4_K", "Q4_K_S": "Q4_K"}
MIXES |= {"Q3_K_M": "Q3_K", "Q4_0": "Q4_0", **{name: name for name in FLOATS}}
# The types that can be made, each with the one to use where rows are no whole number of its blocks.
FALLBACKS = {"Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "TQ2_0": "Q4_0"}
FALLBACKS |= dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", *FLOATS), "F16")
_VALUE_PROJECTIONS = ("attn_v", "attn_qkv", "attn_qkv_gate")


def fitting(kind: str, columns: int) -> str:
    return kind if columns % block_size(kind)[0] == 0 else fitting(FALLBACKS[kind], columns)


def mix_types(mix: str, matrices: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """Routers are left out: they are tiny, and their errors flip experts."""
    layers = 1 + max(layer_of(name) or 0 for name in matrices)
    values = [name for name in matrices if name.split(".")[-2] in _VALUE_PROJECTIONS]
    values.sort(key=lambda name: layer_of(name) or 0)
    # With eight experts, as in Mixtral, attention is so small a part that it gets more bits.
    eight = mix not in FLOATS and any("_exps" in n and s[0] == 8 for n, s in matrices.items())
    types = {}
    for name in (name for name in matrices if "ffn_gate_inp" not in name):
        kind = None
        if name == (LM_HEAD if LM_HEAD in matrices else EMBEDDING):
            kind = None if mix in ("Q8_0", *FLOATS) else "Q6_K"
        elif eight and (name in values or "attn_k." in name):
            kind = "Q8_0"
        elif eight and "attn_output" in name and MIXES[mix] in ("Q3_K", "Q4_K"):
            kind = "Q5_K"
        elif name in values:
            kind = _sensitive(mix, values.index(name), len(values), few=2, some=4)
        elif "ffn_down" in name:
            kind = _sensitive(mix, layer_of(name) or 0, layers, few=layers // 16, some=layers // 8)
        elif "attn_output" in name and mix == "Q3_K_M":
            kind = "Q4_K"
        types[name] = kind or MIXES[mix]
    return types


def _sensitive(mix: str, place: int, count: int, few: int, some: int) -> str | None:
    """More bits for the value and down projections, above all in the first and last layers."""
    if mix == "Q3_K_M":
        return "Q5_K" if place < few else "Q4_K"
    if mix == "Q4_K_S":
        return "Q5_K" if place < some else None
    favoured = place < count // 8 or place >= 7 * count // 8 or (place - count // 8) % 3 == 2
    return "Q6_K" if favoured and mix in ("Q4_K_M", "Q5_K_M") else None
