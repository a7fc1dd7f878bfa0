"""Writes copies of a model whose projections are fused, as llama.cpp's converter can fuse them."""

import numpy as np

from tests.kit.editing import rewrite, stored_tensors

# Each fused tensor, and the projections that are stacked in it.
FUSIONS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),  # always, for dense Qwen3.5
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),  # with --fuse-qkv
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),  # with --fuse-gate-up-exps
}
_MAX_LAYERS = 16  # No tiny model has more.


def fuse(source, target, fusions=tuple(FUSIONS)):
    """Fuses in every layer that has all of a fusion's projections. Returns `target`."""
    tensors = stored_tensors(source)
    changes = {}
    for layer in range(_MAX_LAYERS):
        for fused in fusions:
            for suffix, output_axis in (("weight", -2), ("bias", -1)):
                names = [f"blk.{layer}.{projection}.{suffix}" for projection in FUSIONS[fused]]
                if all(name in tensors for name in names):
                    stacked = np.concatenate([tensors[name] for name in names], output_axis)
                    changes |= dict.fromkeys(names, None)
                    changes[f"blk.{layer}.{fused}.{suffix}"] = stacked
    assert changes, "the model has nothing to fuse"
    return rewrite(source, target, tensors=changes)
