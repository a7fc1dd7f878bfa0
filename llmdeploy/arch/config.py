"""A model as data: what the planner counts and the blocks run. Imports no JAX."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from llmdeploy.checkpoint.tensor_names import EMBEDDING as EMBEDDING
from llmdeploy.checkpoint.tensor_names import LM_HEAD as LM_HEAD
from llmdeploy.checkpoint.tensor_names import ROPE_DIVISORS as ROPE_DIVISORS
from llmdeploy.checkpoint.tensor_names import layer_of as layer_of
from pallas_kernels.activation import GatedActivation
from pallas_kernels.heads import PAGE_SIZE, DeltaHeads, Heads

SHARED_ENDS = ("nextn.embed_tokens.weight", "nextn.shared_head_head.weight")  # copies, unused
Block = Literal["mixer", "dense", "experts"]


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

    sections: tuple[int, ...] = ()  # how many pairs turn with an image's time, row and column

    def axes(self, rotary: int) -> np.ndarray:
        """Which of those three each pair follows. They take turns until their share is used."""
        turn, axis = np.divmod(np.arange(rotary // 2) % max(1, sum(self.sections)), 3)
        return np.where(turn < np.array(self.sections or (0, 0, 0))[axis], axis, 0)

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
    top_k_groups: int = 1
    shared_hidden: int = 0  # of an expert that every token uses
    held: int = 0  # by each device, if whole experts are dealt out


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    hidden: int = 0  # of the dense feed-forward network
    experts: Experts | None = None
    gate: GatedActivation = GatedActivation()
    feed_forward_norm: str = "ffn_norm"
    sandwich: bool = False  # each branch is normed again before it joins the residual
    divided: tuple[Block, ...] = ()  # the blocks of which each device computes a share
    drafts_from: int = 0  # the width of the hidden state, if this layer only drafts tokens

    @property
    def heads(self) -> Heads | None:
        return None if isinstance(self.mixer, DeltaNet) else self.mixer.heads


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    hidden_size: int
    vocab_size: int
    trained_context_length: int
    norm_eps: float
    layers: tuple[Layer, ...]
    tied: bool = False  # the embedding is the head too
    embedding_scale: float = 1.0
    logit_cap: float = 0.0
    suppressed_tokens: tuple[int, ...] = ()  # tokens that are never drawn
    tp_size: int = 1  # that divide its blocks. The layers' sizes are then those of one share
    divided_head: bool = False

    @property
    def head(self) -> str:
        return EMBEDDING if self.tied else LM_HEAD

    @property
    def rollback_limit(self) -> int | None:
        """How many tokens before a state checkpoint a request can resume.

        None if the paged KV cache is all the state, so that no checkpoint is needed.
        """
        if not all(layer.heads for layer in self.layers):
            return 0
        return PAGE_SIZE if any(heads.sliding_window for heads in self.attention_heads) else None

    @property
    def attention_heads(self) -> list[Heads]:
        return [layer.heads for layer in self.layers if layer.heads]


@cache
def block_of(tensor: str) -> Block:
    """Of a layer's tensor. The norms and the router count as the dense block's."""
    stem = tensor.split(".")[2]
    if stem.startswith(("attn_", "ssm_")):
        return "mixer"
    return "experts" if stem.endswith("_exps") else "dense"


@cache
def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Matrices stay in their format; every other tensor is held as float32."""
    return math.prod(shape[:-1]) > 1 and name.endswith(".weight") and "conv1d" not in name
