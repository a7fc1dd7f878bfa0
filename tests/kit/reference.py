"""A slow float64 forward pass of the tiny models: the specification that logits are held to."""

import math
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np

Array = np.ndarray


def sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(x / 2)


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def softmax(x: Array) -> Array:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def top(scores: Array, k: int) -> Array:
    """Mask of the k largest entries in each row."""
    return scores >= np.sort(scores, -1)[..., -k, None]


def attend(
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    window: int = 0,
    sinks: Array | None = None,
    ahead: Array | int = 0,
) -> Array:
    """Causal attention on [token, head, dim]; neighbouring query heads share a KV head."""
    n, heads, _ = q.shape
    k, v = (np.repeat(t, heads // t.shape[1], 1) for t in (k, v))
    age = np.arange(n)[:, None] - np.arange(n)
    scores = q.swapaxes(0, 1) @ k.transpose(1, 2, 0) * scale
    scores = np.where((age >= -np.reshape(ahead, (-1, 1))) & (age < (window or n)), scores, -np.inf)
    if sinks is not None:
        scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (heads, n, 1))], -1)
    return (softmax(scores)[..., :n] @ v.swapaxes(0, 1)).swapaxes(0, 1).reshape(n, -1)


class Reference:
    def __init__(self, path: Path) -> None:
        reader = gguf.GGUFReader(path)
        self.arch = reader.fields["general.architecture"].contents()
        self.meta = {
            key.removeprefix(f"{self.arch}."): field.contents()
            for key, field in reader.fields.items()
            if key.startswith(f"{self.arch}.")
        }
        self.all = {
            t.name.removesuffix(".weight"): gguf.dequantize(t.data, t.tensor_type).astype(float)
            for t in reader.tensors
        }
        self.w = self.all  # narrowed to the current layer by logits()
        self.eps = self.meta["attention.layer_norm_rms_epsilon"]
        self.heads = self.meta["attention.head_count"]
        self.yarn = self.meta.get("rope.scaling.factor", 1.0)
        self.mscale = 1 + 0.1 * math.log(self.yarn)

    def norm(self, x: Array, name: str = "") -> Array:
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.eps)
        return x * self.w[name] if name else x

    def linear(self, x: Array, name: str) -> Array:
        return x @ self.w[name].T + self.w.get(f"{name}.bias", 0)

    def rope(self, x: Array, dims: int, base: float, divisors: Array | float = 1.0) -> Array:
        pair = np.arange(dims // 2)
        frequency = base ** (-2 * pair / dims) / divisors
        if self.yarn != 1:
            original = self.meta["rope.scaling.original_context_length"]
            fast, slow = (dims / 2 * math.log(original / (t * math.tau), base) for t in (32, 1))
            low, high = max(math.floor(fast), 0), min(math.ceil(slow), dims - 1)
            slowed = np.clip((pair - low) / (high - low), 0, 1)
            frequency = frequency * (1 - slowed + slowed / self.yarn)
        turn = np.exp(1j * np.arange(len(x))[:, None, None] * frequency)
        adjacent = self.arch in ("llama", "deepseek2")
        a, b = (2 * pair, 2 * pair + 1) if adjacent else (pair, pair + dims // 2)
        z, out = (x[..., a] + 1j * x[..., b]) * turn, x.copy()
        out[..., a], out[..., b] = z.real, z.imag
        return out

    def attention(self, x: Array, layer: int) -> Array:
        n, m = len(x), self.meta
        slides = self.arch == "gpt-oss" and layer % 2 == 0
        if self.arch == "gemma4":
            slides = m["attention.sliding_window_pattern"][layer]
        swa = "_swa" if slides and self.arch == "gemma4" else ""
        head = m[f"attention.key_length{swa}"]
        q = self.linear(x, "attn_q").reshape(n, self.heads, -1)
        q, gate = q[..., :head], q[..., head:]  # qwen35: each head's gate follows its query
        k = self.linear(x, "attn_k").reshape(n, -1, head)
        v = self.linear(x, "attn_v").reshape(n, -1, head) if "attn_v" in self.w else k
        if "attn_q_norm" in self.w:
            q, k = self.norm(q, "attn_q_norm"), self.norm(k, "attn_k_norm")
        dims, base = m.get(f"rope.dimension_count{swa}", head), m[f"rope.freq_base{swa}"]
        divisors = 1.0 if swa else self.all.get("rope_freqs", 1.0)
        q, k = (self.rope(t, dims, base, divisors) for t in (q, k))
        scale = self.mscale**2 / math.sqrt(head)
        if self.arch == "gemma4":
            v, scale = self.norm(v), 1.0
        window = m["attention.sliding_window"] if slides else 0
        out = attend(q, k, v, scale, window, self.w.get("attn_sinks"))
        return self.linear(out * sigmoid(gate.reshape(n, -1)) if gate.size else out, "attn_output")

    def latent_attention(self, x: Array) -> Array:
        n, dims, base = len(x), self.meta["rope.dimension_count"], self.meta["rope.freq_base"]
        q = self.linear(self.norm(self.linear(x, "attn_q_a"), "attn_q_a_norm"), "attn_q_b")
        q, kv = q.reshape(n, self.heads, -1), self.linear(x, "attn_kv_a_mqa")
        latent = self.norm(kv[:, :-dims], "attn_kv_a_norm")
        k_rope = np.repeat(self.rope(kv[:, None, -dims:], dims, base), self.heads, 1)
        q = np.concatenate([q[..., :-dims], self.rope(q[..., -dims:], dims, base)], -1)
        k = np.concatenate([(latent @ self.w["attn_k_b"]).swapaxes(0, 1), k_rope], -1)
        v = (latent @ self.w["attn_v_b"].mT).swapaxes(0, 1)
        return self.linear(attend(q, k, v, self.mscale**2 / math.sqrt(q.shape[-1])), "attn_output")

    def delta_net(self, x: Array) -> Array:
        n, size, k_heads = len(x), self.meta["ssm.state_size"], self.meta["ssm.group_count"]
        taps = self.w["ssm_conv1d"].T
        padded = np.pad(self.linear(x, "attn_qkv"), ((len(taps) - 1, 0), (0, 0)))
        mixed = silu(np.sum([padded[i : i + n] * tap for i, tap in enumerate(taps)], 0))
        q, k, v = np.split(mixed.reshape(n, -1, size), [k_heads, 2 * k_heads], 1)
        q, k = (t / np.linalg.norm(t, axis=-1, keepdims=True) for t in (q, k))
        q, k = (np.tile(t, (1, v.shape[1] // k_heads, 1)) for t in (q, k))  # tiled, not repeated
        rate = np.logaddexp(0, self.linear(x, "ssm_alpha") + self.w["ssm_dt.bias"])
        decay, beta = np.exp(self.w["ssm_a"] * rate), sigmoid(self.linear(x, "ssm_beta"))
        state, out = np.zeros((v.shape[1], size, size)), np.empty_like(v)
        for t in range(n):
            state *= decay[t, :, None, None]
            error = v[t] - np.einsum("hk,hkv->hv", k[t], state)
            state += np.einsum("h,hk,hv->hkv", beta[t], k[t], error)
            out[t] = np.einsum("hk,hkv->hv", q[t], state) / math.sqrt(size)
        out = self.norm(out, "ssm_norm").reshape(n, -1) * silu(self.linear(x, "attn_gate"))
        return self.linear(out, "ssm_out")

    def glu(self, gate: Array, up: Array) -> Array:
        if self.arch == "gpt-oss":
            gate = np.minimum(gate, 7)
            return gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)
        return (gelu if self.arch == "gemma4" else silu)(gate) * up

    def mlp(self, x: Array, suffix: str = "") -> Array:
        hidden = self.glu(self.linear(x, f"ffn_gate{suffix}"), self.linear(x, f"ffn_up{suffix}"))
        return self.linear(hidden, f"ffn_down{suffix}")

    def experts(self, x: Array, router_input: Array) -> Array:
        m, routed = self.meta, self.linear(router_input, "ffn_gate_inp")
        scores = sigmoid(routed) if self.arch == "deepseek2" else softmax(routed)
        rank = scores + self.w.get("exp_probs_b.bias", 0)  # the bias only affects the choice
        if (groups := m.get("expert_group_count", 1)) > 1:
            grouped = rank.reshape(len(x), groups, -1)
            best = top(np.sort(grouped, -1)[..., -2:].sum(-1), m["expert_group_used_count"])
            rank = np.where(best[..., None], grouped, -np.inf).reshape(rank.shape)
        weights = scores * top(rank, m["expert_used_count"])
        weights *= m.get("expert_weights_scale", 1) / weights.sum(-1, keepdims=True)

        def apply(h: Array, name: str) -> Array:
            return h @ self.w[name].mT + self.w.get(f"{name}.bias", np.zeros((1, 1)))[:, None]

        if "ffn_gate_up_exps" in self.w:
            gate, up = np.split(apply(x, "ffn_gate_up_exps"), 2, -1)
        else:
            gate, up = apply(x, "ffn_gate_exps"), apply(x, "ffn_up_exps")
        weights = weights * self.w.get("ffn_down_exps.scale", 1)
        return np.einsum("te,etd->td", weights, apply(self.glu(gate, up), "ffn_down_exps"))

    def gemma_block(self, x: Array, layer: int) -> Array:
        x = x + self.norm(self.attention(self.norm(x, "attn_norm"), layer), "post_attention_norm")
        dense = self.norm(self.mlp(self.norm(x, "ffn_norm")), "post_ffw_norm_1")
        router_input = self.norm(x, "ffn_gate_inp.scale") / math.sqrt(x.shape[-1])
        sparse = self.experts(self.norm(x, "pre_ffw_norm_2"), router_input)
        both = self.norm(dense + self.norm(sparse, "post_ffw_norm_2"), "post_ffw_norm")
        return (x + both) * self.w["layer_output_scale"]

    def block(self, x: Array, layer: int) -> Array:
        h = self.norm(x, "attn_norm")
        if "ssm_a" in self.w:
            x = x + self.delta_net(h)
        else:
            x = x + (self.latent_attention(h) if "attn_q_a" in self.w else self.attention(h, layer))
        h = self.norm(x, "ffn_norm" if "ffn_norm" in self.w else "post_attention_norm")
        x = x + (self.experts(h, h) if "ffn_gate_inp" in self.w else self.mlp(h))
        if "ffn_gate_inp_shexp" in self.w:
            return x + self.mlp(h, "_shexp") * sigmoid(h @ self.w["ffn_gate_inp_shexp"])[:, None]
        return x + self.mlp(h, "_shexp") if "ffn_up_shexp" in self.w else x

    def logits(self, tokens: Sequence[int]) -> Array:
        gemma, x = self.arch == "gemma4", self.all["token_embd"][list(tokens)]
        if gemma:
            x = x * math.sqrt(x.shape[-1])
        for layer in range(self.meta["block_count"] - self.meta.get("nextn_predict_layers", 0)):
            p = f"blk.{layer}."
            self.w = {k.removeprefix(p): w for k, w in self.all.items() if k.startswith(p)}
            x = self.gemma_block(x, layer) if gemma else self.block(x, layer)
        self.w = self.all
        self.hidden = self.norm(x, "output_norm")
        out = self.hidden @ self.all.get("output", self.all["token_embd"]).T
        cap = self.meta.get("final_logit_softcapping")
        return cap * np.tanh(out / cap) if cap else out

    def guesses(self, tokens: Sequence[int], count: int) -> list[int]:
        """What the drafting layer expects after the tokens, one guess from another."""
        self.logits(tokens[:-1])
        tokens, last = list(tokens), self.meta["block_count"] - 1
        before = np.vstack([0 * self.hidden[:1], self.hidden])
        self.w = {
            k.removeprefix(f"blk.{last}."): w
            for k, w in self.all.items()
            if k.startswith(f"blk.{last}.")
        }
        for _ in range(count):
            both = (
                self.norm(self.all["token_embd"][tokens], "nextn.enorm"),
                self.norm(before, "nextn.hnorm"),
            )
            x = self.block(self.linear(np.hstack(both), "nextn.eh_proj"), last)
            before = np.vstack([before, self.norm(x[-1:], "nextn.shared_head_norm")])
            tokens.append(int((self.all["output"] @ before[-1]).argmax()))
        return tokens[-count:]
