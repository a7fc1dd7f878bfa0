"""The arrays that a file's tensor is held as, and each device's share of them. Imports no JAX."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from llmdeploy.models.description import (
    HEAD,
    SHARED_ENDS,
    Attention,
    DeltaNet,
    Description,
    LatentAttention,
    Layer,
    Mixer,
    block_of,
    layer_of,
)

MIXER_OUTPUTS = ("attn_output", "ssm_out")


@dataclass(frozen=True)
class Cut:
    """An axis as segments in some ratio, each of which the devices share evenly."""

    axis: int
    ratio: tuple[int, ...] = (1,)

    def pieces(self, own: int) -> list[int]:
        """The lengths that make up a device's `own` length."""
        return [own * part // sum(self.ratio) for part in self.ratio]

    def taken(self, own: int, device: int, devices: int) -> np.ndarray:
        pieces = self.pieces(own)
        starts = np.cumsum([0, *pieces]) * devices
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


def parts_of(model: Description, name: str, shape: tuple[int, ...]) -> dict[str, Part]:
    """None, the tensor itself, or its interleaved halves."""
    number = layer_of(name)
    if name.endswith((".input_scale", *SHARED_ENDS)) or (number or 0) >= len(model.layers):
        return {}  # for 4-bit activations, and for drafting tokens
    if number is None:
        divided = model.divided_head and name in (HEAD, "output.bias")
        return {name: _share(Part(shape), Cut(0) if divided else None, model.devices)}
    layer = model.layers[number]
    parts = _halves(layer.mixer, name, shape)
    if block_of(name) not in layer.divided:
        return parts
    return {own: _divided(layer, own, part, model.devices) for own, part in parts.items()}


def _halves(mixer: Mixer, name: str, shape: tuple[int, ...]) -> dict[str, Part]:
    halved = (*shape[:-2], shape[-2:][0] // 2, shape[-1])
    if name.endswith("ffn_gate_up_exps.weight"):
        names, run = [name.replace("gate_up", half) for half in ("gate", "up")], halved[-2]
    elif isinstance(mixer, Attention) and mixer.gated and ".attn_q." in name:
        names, run = [name, name.replace("attn_q", "attn_gate")], mixer.heads.size
        if name.endswith(".scale"):
            return dict.fromkeys(names, Part(shape))
    else:
        return {name: Part(shape)}
    return {part: Part(halved, run, half) for half, part in enumerate(names)}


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
        values = (1,) * (mixer.delta.values // mixer.delta.keys)  # each run uses every key head
        by_value = ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt", "ssm_out")
        return dict.fromkeys(by_value, values) | dict.fromkeys(
            ("attn_qkv", "ssm_conv1d"), (1, 1, *values)
        )
    latent = isinstance(mixer, LatentAttention)
    own = ("q_b", "k_b", "v_b") if latent else ("k", "v", "gate")
    plain = {f"attn_{stem}": (1,) for stem in ("q", "output", "sinks", *own)}
    return plain | {"attn_qkv": (mixer.heads.group, 1, 1)}


def _share(part: Part, cut: Cut | None, devices: int) -> Part:
    if cut is None:
        return part
    shape = tuple(size // devices if i == cut.axis else size for i, size in enumerate(part.shape))
    return replace(part, shape=shape, cut=cut)
