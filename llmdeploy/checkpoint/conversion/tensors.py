"""The names and transforms of tensors that many families share."""

import numpy as np

from llmdeploy.checkpoint.conversion.declaration import Settings, Split, Tensors
from llmdeploy.checkpoint.lazy_tensor import LazyTensor


def gated_mlp_names(module: str, suffix: str = "") -> dict[str, str]:
    return {f"{module}.{part}_proj": f"ffn_{part}{suffix}" for part in ("gate", "up", "down")}


def numbered_mlp_names(module: str, suffix: str = "") -> dict[str, str]:
    parts = {"w1": "gate", "w3": "up", "w2": "down"}
    return {f"{module}.{number}": f"ffn_{part}{suffix}" for number, part in parts.items()}


def stacked_expert_names(module: str) -> dict[str, str]:
    """Transformers 5 holds all experts in two tensors, and may save them so."""
    return {
        f"{module}.gate_up_proj": "ffn_gate_up_exps.weight",
        f"{module}.down_proj": "ffn_down_exps.weight",
    }


DECODER_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    **gated_mlp_names("mlp"),
}
MOE_NAMES = {
    **DECODER_NAMES,
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    **gated_mlp_names("mlp.experts.*", "_exps"),
    **stacked_expert_names("mlp.experts"),
    **gated_mlp_names("mlp.shared_experts", "_shexp"),
}
MTP_NAMES = {
    "eh_proj": "nextn.eh_proj",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "shared_head.norm": "nextn.shared_head_norm",
    "shared_head.head": "nextn.shared_head_head",
}


def split_gate_and_up(suffix: str) -> Split:
    def split(tensor: LazyTensor, _: Settings) -> Tensors:
        gate, up = np.arange(tensor.shape[-2]).reshape(2, -1)
        return {
            f"ffn_gate{suffix}": tensor.take_rows(gate),
            f"ffn_up{suffix}": tensor.take_rows(up),
        }

    return split


EXPERT_SPLITS = {"ffn_gate_up_exps": split_gate_and_up("_exps")}


def add_one(tensor: LazyTensor, _: Settings) -> LazyTensor:
    """Some norms store their weights as the difference from one."""
    return tensor.map(lambda values: values + 1)


def negative_exp(tensor: LazyTensor, _: Settings) -> LazyTensor:
    """Turns `A_log` into the rate of decay."""
    return tensor.map(lambda values: -np.exp(values))


def squeeze_convolution(tensor: LazyTensor, _: Settings) -> LazyTensor:
    """A depthwise convolution is stored as [channels, 1, taps]."""
    return tensor.reshape(tensor.shape[0], tensor.shape[-1])
