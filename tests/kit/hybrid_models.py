"""Small random models with Mamba-2 or short convolutions.

A pattern has a letter for each layer: M for Mamba-2, C for a convolution and * for attention. In
Nemotron, - is an MLP and E a mixture of experts.
"""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

from pallas_kernels.heads import MambaHeads
from tests.kit import make_gguf
from tests.kit.gguf_archs import ROUTER_GAIN, Dims, _attention, _experts, _mlp, _start


def _start_hybrid(arch, d, pattern, **options):
    b = _start(arch, replace(d, layers=len(pattern)), **options)
    b.meta["attention.head_count_kv"] = [d.kv_heads * (kind == "*") for kind in pattern]
    return b


def _mamba(b, p, heads):
    b.meta |= {
        "ssm.conv_kernel": 4,
        "ssm.state_size": heads.state_size,
        "ssm.group_count": heads.num_groups,
        "ssm.time_step_rank": heads.num_heads,
        "ssm.inner_size": heads.inner_size,
    }
    b.norm(f"{p}.attn_norm")
    b.matrix(f"{p}.ssm_in", heads.inner_size + heads.conv_dim + heads.num_heads, b.dims.dim)
    b.matrix(f"{p}.ssm_conv1d", heads.conv_dim, 4, f32=True)
    b.vector(f"{p}.ssm_conv1d.bias", heads.conv_dim)
    b.vector(f"{p}.ssm_dt.bias", heads.num_heads, mean=-1.5, std=1.0)
    b.vector(f"{p}.ssm_a", heads.num_heads, 1, mean=-0.3, std=0.16)  # it stays negative
    b.vector(f"{p}.ssm_d", heads.num_heads, 1, mean=1.0)
    b.vector(f"{p}.ssm_norm.weight", heads.num_groups, heads.group_size, mean=1.0)
    b.matrix(f"{p}.ssm_out", b.dims.dim, heads.inner_size)


def nemotron_h(d, *, pattern, heads, latent=0):
    b = _start_hybrid("nemotron_h_moe" if d.experts else "nemotron_h", d, pattern)
    b.meta["attention.layer_norm_epsilon"] = d.eps
    b.meta["feed_forward_length"] = [d.ff * (kind in "-E") for kind in pattern]
    if d.experts:
        b.meta |= {
            "expert_shared_count": 1,
            "expert_shared_feed_forward_length": d.ff,
            "expert_weights_norm": True,
            "expert_weights_scale": 2.5,
            "moe_latent_size": latent,
        }
    for i, kind in enumerate(pattern):
        p = f"blk.{i}"
        if kind == "M":
            _mamba(b, p, heads)
        elif kind == "*":
            _attention(b, p)
        else:
            suffix = "_shexp" if kind == "E" else ""
            b.norm(f"{p}.attn_norm")
            b.matrix(f"{p}.ffn_up{suffix}", d.ff, d.dim)
            b.matrix(f"{p}.ffn_down{suffix}", d.dim, d.ff)
        if kind == "E":
            b.matrix(f"{p}.ffn_gate_inp", d.experts, d.dim, gain=ROUTER_GAIN, f32=True)
            b.vector(f"{p}.exp_probs_b.bias", d.experts, std=0.1)
            b.matrix(f"{p}.ffn_up_exps", d.experts, d.expert_ff, latent or d.dim)
            b.matrix(f"{p}.ffn_down_exps", d.experts, latent or d.dim, d.expert_ff, gain=0.5)
        if kind == "E" and latent:
            b.matrix(f"{p}.ffn_latent_down", latent, d.dim)
            b.matrix(f"{p}.ffn_latent_up", d.dim, latent)
    return b


def granite_hybrid(d, *, pattern, heads):
    b = _start_hybrid("granitehybrid", d, pattern, tied=True)
    b.meta |= {
        "embedding_scale": 12.0,
        "residual_scale": 0.5,
        "logit_scale": 2.0,
        "rope.scaling.finetuned": False,
        "feed_forward_length": d.expert_ff,
        "expert_shared_feed_forward_length": d.ff,
    }
    for i, kind in enumerate(pattern):
        p = f"blk.{i}"
        if kind == "M":
            _mamba(b, p, heads)
        else:
            _attention(b, p)
        b.norm(f"{p}.ffn_norm")
        _experts(b, p)
        _mlp(b, p, d.ff, "_shexp")
    return b


def lfm2(d, *, pattern):
    """With experts, only the first layer is dense."""
    b = _start_hybrid("lfm2moe" if d.experts else "lfm2", d, pattern, tied=True)
    b.tensors[-1] = replace(b.tensors[-1], name="token_embd_norm.weight")
    b.meta["shortconv.l_cache"] = 3
    if d.experts:
        b.meta |= {"leading_dense_block_count": 1, "expert_gating_func": 2}
    for i, kind in enumerate(pattern):
        p = f"blk.{i}"
        if kind == "C":
            b.norm(f"{p}.attn_norm")
            b.matrix(f"{p}.shortconv.in_proj", 3 * d.dim, d.dim)
            b.matrix(f"{p}.shortconv.conv", d.dim, 3, f32=True)
            b.matrix(f"{p}.shortconv.out_proj", d.dim, d.dim)
        else:
            _attention(b, p, qk_norm=True)
        b.norm(f"{p}.ffn_norm")
        if d.experts and i:
            _experts(b, p)
            b.vector(f"{p}.exp_probs_b.bias", d.experts, std=0.1)
        else:
            _mlp(b, p, d.ff)
    return b


# fmt: off
_DENSE = Dims(layers=0, dim=128, heads=2, kv_heads=2, head_dim=64, ff=128, vocab=384, context=4096,
              rope_base=1e4, eps=1e-5)
_MOE = replace(_DENSE, experts=4, experts_used=2, expert_ff=64)
_TWO_GROUPS = MambaHeads(num_heads=4, num_groups=2, head_dim=48, state_size=32)
SMALL = {
    "nemotron-h": (partial(nemotron_h, pattern="M-*", heads=_TWO_GROUPS), _DENSE),
    "nemotron-h-latent": (partial(nemotron_h, pattern="ME*", heads=_TWO_GROUPS, latent=64), _MOE),
    "granite-hybrid": (partial(granite_hybrid, pattern="M*", heads=MambaHeads(4, 1, 64, 32)), _MOE),
    "lfm2": (partial(lfm2, pattern="C*"), _DENSE),
    "lfm2-moe": (partial(lfm2, pattern="C*"), _MOE),
}
# fmt: on


def write(name, folder):
    build, dims = SMALL[name]
    model = make_gguf.Model(build, dims, "llama-bpe")
    path = folder / f"{name}.gguf"
    with patch.dict(make_gguf.MODELS, {name: model}):
        make_gguf.write(name, path, fill=True)
    return path
