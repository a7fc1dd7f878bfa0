"""Models with DeepSeek sparse attention, and their float64 reference."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np

from tests.kit import make_gguf
from tests.kit.reference import Reference, softmax


def blueprint(dims, *, dense, arch, top_k, indexer_heads, indexer_dim, has_indexer=None):
    """`dense` builds the same model without sparse attention."""
    b = dense(dims)
    b.arch = arch
    b.meta |= {
        "attention.indexer.head_count": indexer_heads,
        "attention.indexer.key_length": indexer_dim,
        "attention.indexer.top_k": top_k,
    }
    if has_indexer:
        b.meta["attention.indexer.types"] = has_indexer
    for layer in range(dims.layers):
        if has_indexer is None or has_indexer[layer]:
            prefix = f"blk.{layer}.indexer"
            q_rank = b.meta["attention.q_lora_rank"]
            b.matrix(f"{prefix}.attn_q_b", indexer_heads * indexer_dim, q_rank)
            b.matrix(f"{prefix}.attn_k", indexer_dim, dims.dim)
            b.matrix(f"{prefix}.proj", indexer_heads, dims.dim, f32=True)
            b.norm(f"{prefix}.k_norm", indexer_dim)
            b.vector(f"{prefix}.k_norm.bias", indexer_dim)
    return b


def _sparse(dense, dims=None, dense_options=None, **options):
    build = partial(blueprint, dense=partial(dense.build, **dense_options or {}), **options)
    return replace(dense, build=build, dims=replace(dense.dims, **dims or {}))


_tiny = partial(
    _sparse,
    make_gguf.TINY["tiny-deepseek2"],
    dense_options={"q_rank": 64, "kv_rank": 64},
    indexer_heads=6,
    indexer_dim=64,
)
_SMALL = {"dim": 64, "ff": 64, "expert_ff": 64, "experts": 8, "experts_used": 2, "head_dim": 64}
MODELS = {
    "tiny-deepseek32": _tiny(_SMALL | {"layers": 3}, arch="deepseek32", top_k=12),
    "tiny-glm-dsa": _tiny(_SMALL, arch="glm-dsa", top_k=40, has_indexer=[True, False] * 2),
    "deepseek-v3.2": _sparse(
        make_gguf.SKELETONS["deepseek-v3.1"],
        arch="deepseek32",
        top_k=2048,
        indexer_heads=64,
        indexer_dim=128,
    ),
}


def write(name, path, *, layers=None, metadata=None):
    """`metadata` replaces some of the model's keys. None removes one."""
    model = MODELS[name]

    def build(dims):
        b = model.build(dims)
        b.meta = {key: x for key, x in (b.meta | (metadata or {})).items() if x is not None}
        return b

    with patch.dict(make_gguf.MODELS, {name: replace(model, build=build)}):
        make_gguf.write(name, path, layers=layers, fill=name.startswith("tiny"))
    return path


class SparseReference(Reference):
    """For models whose norms all have an epsilon of 1e-6."""

    def __init__(self, path):
        super().__init__(path)
        self.interleaved_indexer = self.arch == "glm-dsa"
        self.arch = "deepseek2"

    def latent_attention(self, x):
        n, dims, base = len(x), self.meta["rope.dimension_count"], self.meta["rope.freq_base"]
        low_rank = self.norm(self.linear(x, "attn_q_a"), "attn_q_a_norm")
        if "indexer.proj" in self.w:
            self.is_selected = self.select(x, low_rank)
        q = self.linear(low_rank, "attn_q_b").reshape(n, self.heads, -1)
        kv = self.linear(x, "attn_kv_a_mqa")
        latent = self.norm(kv[:, :-dims], "attn_kv_a_norm")
        q_rope, k_rope = (self.rope(t[..., -dims:], dims, base) for t in (q, kv[:, None]))
        scores = q[..., :-dims].swapaxes(0, 1) @ (latent @ self.w["attn_k_b"]).mT
        scores += q_rope.swapaxes(0, 1) @ k_rope[:, 0].T
        scores *= self.mscale**2 / np.sqrt(q.shape[-1])
        weights = softmax(np.where(self.is_selected, scores, -np.inf))
        out = weights @ latent @ self.w["attn_v_b"].mT
        return self.linear(out.swapaxes(0, 1).reshape(n, -1), "attn_output")

    def select(self, x, low_rank):
        """The mask [query, key]."""
        n = len(x)
        k = self.linear(x, "indexer.attn_k")
        k = self.norm(k - k.mean(1, keepdims=True), "indexer.k_norm")
        k = self.indexer_rope(k[:, None] + self.w["indexer.k_norm.bias"])[:, 0]
        q = self.indexer_rope(self.linear(low_rank, "indexer.attn_q_b").reshape(n, -1, k.shape[1]))
        scores = np.einsum("th,ths->ts", self.linear(x, "indexer.proj"), np.maximum(q @ k.T, 0))
        is_visible = np.tri(n, dtype=bool)
        order = np.argsort(np.where(is_visible, -scores, np.inf), stable=True)
        return is_visible & (order.argsort() < self.meta["attention.indexer.top_k"])

    def indexer_rope(self, x):
        """Halves are interleaved first. Queries and keys are reordered alike, so scores stay."""
        dims = self.meta["rope.dimension_count"]
        order = np.arange(x.shape[-1])
        if not self.interleaved_indexer:
            order[:dims] = np.arange(dims).reshape(2, -1).T.ravel()
        return self.rope(x[..., order], dims, self.meta["rope.freq_base"])
