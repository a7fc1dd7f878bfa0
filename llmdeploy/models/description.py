"""A model as data: what the planner counts and the blocks run. Imports no JAX."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pallas_kernels.gate import Gate
from pallas_kernels.heads import DeltaHeads, Heads

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
ROPE_DIVISORS = "rope_freqs.weight"


@dataclass(frozen=True)
class Rope:
    base: float
    stretch: float = 1.0  # positions are divided by this
    # YaRN stretches only the slow pairs: those that turn less than `slow_turns` times within the
    # original context fully, those that turn more than `fast_turns` times not at all.
    yarn_context: int = 0
    fast_turns: float = 32.0
    slow_turns: float = 1.0
    whole_bounds: bool = True  # that range starts and ends on whole pairs
    magnitude: float = 1.0
    divided: bool = True  # by the file's `rope_freqs`, if it has them

    def frequencies(self, rotary: int) -> np.ndarray:
        pair = np.arange(rotary // 2)
        stretched = np.ones(len(pair))
        if self.yarn_context:
            fast, slow = (
                rotary / 2 * math.log(self.yarn_context / (turns * math.tau), self.base)
                for turns in (self.fast_turns, self.slow_turns)
            )
            if self.whole_bounds:
                fast, slow = math.floor(fast), math.ceil(slow)
            low, high = max(fast, 0), min(slow, rotary - 1)
            stretched = np.clip((pair - low) / max(high - low, 1e-3), 0, 1)
        return self.base ** (-2 * pair / rotary) * (1 - stretched + stretched / self.stretch)


@dataclass(frozen=True)
class Attention:
    heads: Heads
    rope: Rope
    head_norms: bool = False  # of queries and keys
    gated: bool = False  # each head's query is followed by a gate for its output


@dataclass(frozen=True)
class LatentAttention:
    """MLA with the key projection absorbed into the queries, so only the latent is cached."""

    heads: Heads
    rope: Rope
    query_rank: int  # 0: queries are projected directly
    plain_size: int  # of a query head, without its rotary part
    output_size: int  # of a head


@dataclass(frozen=True)
class DeltaNet:
    delta: DeltaHeads
    taps: int  # of its causal convolution


Mixer = Attention | LatentAttention | DeltaNet


@dataclass(frozen=True)
class Experts:
    count: int
    used: int
    hidden: int
    sigmoid: bool = False  # scores; otherwise a softmax
    normalized: bool = True  # the chosen experts' shares add up to `scale`
    scale: float = 1.0
    groups: int = 1
    groups_used: int = 1
    shared_hidden: int = 0  # of an expert that every token uses


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    hidden: int = 0  # of the dense feed-forward network
    experts: Experts | None = None
    gate: Gate = Gate()
    feed_forward_norm: str = "ffn_norm"
    sandwich: bool = False  # each branch is normed again before it joins the residual

    @property
    def heads(self) -> Heads | None:
        return None if isinstance(self.mixer, DeltaNet) else self.mixer.heads


@dataclass(frozen=True)
class Description:
    architecture: str
    width: int
    vocabulary: int
    trained_context: int
    epsilon: float
    layers: tuple[Layer, ...]
    embedding_scale: float = 1.0
    logit_cap: float = 0.0
    suppressed: tuple[int, ...] = ()  # tokens that are never drawn

    @property
    def attention_heads(self) -> list[Heads]:
        return [layer.heads for layer in self.layers if layer.heads]

    def parts(self, name: str, shape: tuple[int, ...]) -> dict[str, Part]:
        """The arrays that a file's tensor is held as: none, itself, or its interleaved halves."""
        number, halved = layer_of(name), (*shape[:-2], shape[-2:][0] // 2, shape[-1])
        if name.endswith(".input_scale") or (number or 0) >= len(self.layers):
            return {}  # for 4-bit activations, and for drafting tokens
        mixer = self.layers[number or 0].mixer
        if name.endswith("ffn_gate_up_exps.weight"):
            names, run = [name.replace("gate_up", half) for half in ("gate", "up")], halved[-2]
        elif isinstance(mixer, Attention) and mixer.gated and ".attn_q." in name:
            names, run = [name, name.replace("attn_q", "attn_gate")], mixer.heads.size
            if name.endswith(".scale"):
                return dict.fromkeys(names, Part(shape))
        else:
            return {name: Part(shape)}
        return {part: Part(halved, run, half) for half, part in enumerate(names)}


@dataclass(frozen=True)
class Part:
    shape: tuple[int, ...]
    run: int = 0  # if set, the tensor's rows go to its two halves in turns, so many at a time
    half: int = 0


def layer_of(tensor: str) -> int | None:
    parts = tensor.split(".")
    return int(parts[1]) if parts[0] == "blk" else None


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Matrices stay in their format; every other tensor is held as float32."""
    return math.prod(shape[:-1]) > 1 and name.endswith(".weight") and "conv1d" not in name
