"""Checks that a header holds exactly the tensors that its Description will use."""

from __future__ import annotations

from llmdeploy.arch.config import (
    EMBEDDING,
    LM_HEAD,
    ROPE_DIVISORS,
    SHARED_ENDS,
    Attention,
    DeltaNet,
    Experts,
    LatentAttention,
    Layer,
    ModelConfig,
)
from llmdeploy.arch.reading import Reading


def check_tensors(reading: Reading, model: ModelConfig) -> None:
    claims, width = _Claims(reading, model.hidden_size), model.hidden_size
    claims.tensor(EMBEDDING, model.vocab_size, width)
    if claims.has(LM_HEAD):
        claims.linear("output", model.vocab_size, width)
    claims.tensor("output_norm.weight", width)
    for i, layer in enumerate(model.layers):
        if not isinstance(layer.mixer, DeltaNet) and layer.mixer.rope.divided:
            claims.prefix = ""
            claims.tensor(ROPE_DIVISORS, layer.mixer.heads.rotary_dim // 2, optional=True)
        claims.prefix = f"blk.{i}."
        claims.layer(layer)
    drafting = tuple(f"blk.{i}." for i in range(len(model.layers), reading.stored_layers))
    if extra := sorted(name for name in claims.unclaimed if not name.startswith(drafting)):
        raise reading.refusal(f"the tensor {extra[0]} is not supported")


class _Claims:
    def __init__(self, reading: Reading, width: int) -> None:
        self._reading, self._tensors, self._width = reading, reading.header.tensors, width
        self.unclaimed, self.prefix = set(self._tensors), ""

    def has(self, name: str) -> bool:
        return self.prefix + name in self._tensors

    def tensor(self, name: str, *shape: int, optional: bool = False) -> None:
        name = self.prefix + name
        self.unclaimed.discard(name)
        if (found := self._tensors.get(name)) is None:
            if not optional:
                raise self._reading.refusal(f"the tensor {name} is missing")
        elif found.shape != shape:
            raise self._reading.refusal(
                f"{name} has the shape {found.shape}, but its settings imply {shape}"
            )

    def linear(self, name: str, *shape: int, bias: bool = True) -> None:
        self.tensor(f"{name}.weight", *shape)
        if bias:
            self.tensor(f"{name}.bias", *shape[:-1], optional=True)
        for kind in ("scale", "input_scale"):
            self.tensor(f"{name}.{kind}", *shape[:-2] or (1,), optional=True)

    def norms(self, *names: str, size: int = 0) -> None:
        for name in names:
            self.tensor(f"{name}.weight", size or self._width)

    def layer(self, layer: Layer) -> None:
        self.norms("attn_norm", layer.feed_forward_norm)
        if isinstance(layer.mixer, Attention):
            self._attention(layer.mixer)
        elif isinstance(layer.mixer, LatentAttention):
            self._latent_attention(layer.mixer)
        else:
            self._delta_net(layer.mixer)
        if layer.hidden:
            self._network("", layer.hidden)
        if layer.experts:
            self._experts(layer.experts, layer.sandwich)
        if layer.drafts_from:
            self.linear("nextn.eh_proj", self._width, 2 * self._width)
            self.norms("nextn.enorm", "nextn.hnorm")
            self.tensor("nextn.shared_head_norm.weight", self._width, optional=True)
            self.unclaimed -= {self.prefix + name for name in SHARED_ENDS}
        if layer.sandwich:
            self.norms("post_attention_norm", "post_ffw_norm")
            self.tensor("layer_output_scale.weight", 1, optional=True)

    def _fusable(self, fused: str, **rows: int) -> None:
        """Projections of the hidden state, either apart or stacked in one matrix."""
        if self.has(f"{fused}.weight"):
            self.linear(fused, sum(rows.values()), self._width, bias=False)
        else:
            for name, count in rows.items():
                self.linear(name, count, self._width)

    def _attention(self, mixer: Attention) -> None:
        heads, width = mixer.heads, self._width
        queries, keys = heads.num_heads * heads.head_dim, heads.num_kv_heads * heads.head_dim
        query_rows = 2 * queries if mixer.gated else queries
        if self.has("attn_qkv.weight"):
            self.linear("attn_qkv", query_rows + 2 * keys, width, bias=not mixer.gated)
        else:
            self.linear("attn_q", query_rows, width, bias=not mixer.gated)
            self.linear("attn_k", keys, width)
            if self.has("attn_v.weight") or not heads.normed_values:
                self.linear("attn_v", keys, width)
        self.linear("attn_output", width, queries)
        self.tensor("attn_sinks.weight", heads.num_heads, optional=True)
        if mixer.head_norms:
            self.norms("attn_q_norm", "attn_k_norm", size=heads.head_dim)

    def _latent_attention(self, mixer: LatentAttention) -> None:
        heads, width = mixer.heads, self._width
        queries = heads.num_heads * (mixer.plain_size + heads.rotary_dim)
        if mixer.query_rank:
            self.linear("attn_q_a", mixer.query_rank, width)
            self.norms("attn_q_a_norm", size=mixer.query_rank)
        self.linear(
            "attn_q_b" if mixer.query_rank else "attn_q", queries, mixer.query_rank or width
        )
        self.linear("attn_kv_a_mqa", heads.head_dim, width)
        self.norms("attn_kv_a_norm", size=heads.latent_dim)
        self.tensor("attn_k_b.weight", heads.num_heads, heads.latent_dim, mixer.plain_size)
        self.tensor("attn_v_b.weight", heads.num_heads, mixer.output_size, heads.latent_dim)
        self.linear("attn_output", width, heads.num_heads * mixer.output_size)

    def _delta_net(self, mixer: DeltaNet) -> None:
        delta, width = mixer.delta, self._width
        self._fusable(
            "attn_qkv_gate", attn_qkv=delta.conv_dim, attn_gate=delta.num_v_heads * delta.head_dim
        )
        self._fusable("ssm_beta_alpha", ssm_beta=delta.num_v_heads, ssm_alpha=delta.num_v_heads)
        self.tensor("ssm_conv1d.weight", delta.conv_dim, mixer.taps)
        for name in ("ssm_dt.bias", "ssm_a"):
            self.tensor(name, delta.num_v_heads)
        self.norms("ssm_norm", size=delta.head_dim)
        self.linear("ssm_out", width, delta.num_v_heads * delta.head_dim)

    def _network(self, suffix: str, hidden: int, *stack: int) -> None:
        if stack and self.has("ffn_gate_up_exps.weight"):
            self.linear("ffn_gate_up_exps", *stack, 2 * hidden, self._width, bias=False)
        else:
            for name in ("gate", "up"):
                self.linear(f"ffn_{name}{suffix}", *stack, hidden, self._width)
        self.linear(f"ffn_down{suffix}", *stack, self._width, hidden)

    def _experts(self, experts: Experts, sandwich: bool) -> None:
        self.tensor("ffn_gate_inp.weight", experts.count, self._width)
        for name in ("ffn_gate_inp.bias", "exp_probs_b.bias"):
            self.tensor(name, experts.count, optional=True)
        self._network("_exps", experts.hidden, experts.count)
        if experts.shared_hidden:
            self._network("_shexp", experts.shared_hidden)
            self.tensor("ffn_gate_inp_shexp.weight", self._width, optional=True)
        if sandwich:
            self.tensor("ffn_gate_inp.scale", self._width)
            self.norms("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
