"""The arrays that a file's tensor is held as, and each device's share of them. Imports no JAX."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from llmdeploy.arch.config import (
    LM_HEAD,
    SHARED_ENDS,
    Attention,
    DeltaNet,
    LatentAttention,
    Layer,
    Mixer,
    ModelConfig,
    block_of,
    layer_of,
)

MIXER_OUTPUTS = ("attn_output", "ssm_out")


@dataclass(frozen=True)
class Cut:
    """An axis from `start` on, as segments in some ratio, each of which devices share evenly."""

    axis: int
    ratio: tuple[int, ...] = (1,)
    start: int = 0  # not 0 for a projection that follows another in a fused tensor
    replicated: bool = False  # every device takes the same range instead of a share

    def pieces(self, own: int) -> list[int]:
        """The lengths that make up a device's `own` length."""
        return [own * part // sum(self.ratio) for part in self.ratio]

    def taken(self, own: int, device: int, devices: int) -> np.ndarray:
        """The indices along the axis that a device holds."""
        if self.replicated:
            return self.start + np.arange(own)
        pieces = self.pieces(own)
        starts = self.start + np.cumsum([0, *pieces]) * devices
        return np.hstack(
            [s + device * n + np.arange(n) for s, n in zip(starts, pieces, strict=False)]
        )


@dataclass(frozen=True)
class Part:
    shape: tuple[int, ...]  # on one device
    run: int = 0  # if set, the tensor's rows go to its two halves in turns, so many at a time
    half: int = 0
    cut: Cut | None = None
    once: bool = False  # a bias of a sum over devices: all but the first hold zeros


def parts_of(model: ModelConfig, name: str, shape: tuple[int, ...]) -> dict[str, Part]:
    """None, the tensor itself, or the separate projections that a fused tensor holds."""
    number = layer_of(name)
    if name.endswith((".input_scale", *SHARED_ENDS)) or (number or 0) >= len(model.layers):
        return {}  # for 4-bit activations, and for drafting tokens
    if number is None:
        divided = model.divided_head and name in (LM_HEAD, "output.bias")
        return {name: _share(Part(shape), Cut(0) if divided else None, model.tp_size)}
    layer = model.layers[number]
    parts = _unfused(layer.mixer, name, shape)
    if block_of(name) not in layer.divided:
        return parts
    return {own: _divided(layer, own, part, model.tp_size) for own, part in parts.items()}


def _unfused(mixer: Mixer, name: str, shape: tuple[int, ...]) -> dict[str, Part]:
    stem = name.split(".")[2]
    if not (projections := _projections(mixer, stem, shape)):
        return {name: Part(shape)}
    if name.endswith(".scale"):  # one factor for the whole tensor, so for each projection in it
        projections = dict.fromkeys(projections, Part(shape))
    return {name.replace(stem, own): part for own, part in projections.items()}


def _projections(mixer: Mixer, stem: str, shape: tuple[int, ...]) -> dict[str, Part]:
    """What a fused matrix holds, by the names that the blocks use. Empty for any other tensor.

    The mixer's sizes may be those of one device's share, so only their ratios are used.
    """
    rows = shape[-2] if len(shape) > 1 else 0
    if stem == "ffn_gate_up_exps":
        halved = (*shape[:-2], rows // 2, shape[-1])
        return {
            "ffn_gate_exps": Part(halved, run=rows // 2, half=0),
            "ffn_up_exps": Part(halved, run=rows // 2, half=1),
        }
    if stem == "ssm_beta_alpha":
        return _stacked(rows, shape[-1], ssm_beta=1, ssm_alpha=1)
    if stem == "attn_qkv_gate" and isinstance(mixer, DeltaNet):
        delta = mixer.delta
        return _stacked(
            rows, shape[-1], attn_qkv=delta.conv_dim, attn_gate=delta.num_v_heads * delta.head_dim
        )
    if stem in ("attn_q", "attn_qkv") and isinstance(mixer, Attention) and mixer.gated:
        key_value = {"attn_k": 1, "attn_v": 1} if stem == "attn_qkv" else {}
        parts = _stacked(rows, shape[-1], attn_q=2 * mixer.heads.queries_per_kv, **key_value)
        # Each head's query is followed by its gate.
        both = parts["attn_q"]
        query = replace(both, shape=(both.shape[0] // 2, shape[-1]), run=mixer.heads.head_dim)
        return parts | {"attn_q": query, "attn_gate": replace(query, half=1)}
    return {}


def _stacked(rows: int, columns: int, **ratios: int) -> dict[str, Part]:
    """Projections that follow each other, with row counts in these ratios."""
    parts, start = {}, 0
    for stem, ratio in ratios.items():
        count = rows * ratio // sum(ratios.values())
        parts[stem] = Part((count, columns), cut=Cut(0, start=start, replicated=True))
        start += count
    return parts


def _divided(layer: Layer, name: str, part: Part, devices: int) -> Part:
    """A block's first matrices are cut by rows and its last by columns, so one sum joins them."""
    stem, block = name.split(".")[2], block_of(name)
    if block == "experts" and layer.experts and layer.experts.held:
        return _share(part, Cut(0), devices)
    ratio = _ratios(layer.mixer).get(stem) if block == "mixer" else (1,)
    outer = block == "dense" and stem.removesuffix("_shexp") not in (
        "ffn_gate",
        "ffn_up",
        "ffn_down",
    )
    if not ratio or outer or name.endswith(".scale"):
        return part
    if stem not in MIXER_OUTPUTS and not stem.startswith("ffn_down"):
        return _share(part, Cut(int(block == "experts"), ratio), devices)
    if name.endswith(".bias"):
        return replace(part, once=True)
    return _share(part, Cut(len(part.shape) - 1, ratio), devices)


def _ratios(mixer: Mixer) -> dict[str, tuple[int, ...]]:
    """The mixer's tensors that are cut by heads."""
    if isinstance(mixer, DeltaNet):
        values = (1,) * (
            mixer.delta.num_v_heads // mixer.delta.num_k_heads
        )  # each run uses every key head
        by_value = ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt", "ssm_out")
        return dict.fromkeys(by_value, values) | dict.fromkeys(
            ("attn_qkv", "ssm_conv1d"), (1, 1, *values)
        )
    latent = isinstance(mixer, LatentAttention)
    own = ("q_b", "k_b", "v_b") if latent else ("k", "v", "gate")
    plain = {f"attn_{stem}": (1,) for stem in ("q", "output", "sinks", *own)}
    return plain | {"attn_qkv": (mixer.heads.queries_per_kv, 1, 1)}


def _share(part: Part, cut: Cut | None, devices: int) -> Part:
    if cut is None:
        return part
    shape = tuple(size // devices if i == cut.axis else size for i, size in enumerate(part.shape))
    start = part.cut.start if part.cut else 0
    return replace(part, shape=shape, cut=replace(cut, start=start))
