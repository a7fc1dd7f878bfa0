"""One device's share of a model under a tensor or an expert split.

A block whose sizes do not divide into whole heads and whole quantization blocks stays whole, and
every device computes it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from llmdeploy.arch.config import Block, DeltaNet, Layer, ModelConfig, block_of, layer_of
from llmdeploy.arch.parts import parts_of
from llmdeploy.checkpoint.header import TensorInfo, block_size
from llmdeploy.spec.recipe import Split

_MULTIPLE = 32  # of rows and of columns, for every kind of kernel
_BLOCKS: tuple[Block, ...] = ("mixer", "dense", "experts")


def divide(
    model: ModelConfig, tensors: Mapping[str, TensorInfo], split: Split, devices: int
) -> ModelConfig:
    def with_blocks(refused: set[tuple[int | None, Block]]) -> ModelConfig:
        layers = list(model.layers)
        for i, block in ((i, b) for i in range(len(layers)) for b in _BLOCKS):
            if (i, block) not in refused:
                layers[i] = _share(layers[i], block, split, devices) or layers[i]
        head = not model.tied and model.vocab_size % (devices * _MULTIPLE) == 0
        return replace(model, layers=tuple(layers), tp_size=devices, divided_head=head)

    tried = with_blocks(set())
    return with_blocks(
        {(layer_of(n), block_of(n)) for n, info in tensors.items() if _cuts_a_block(tried, n, info)}
    )


def _cuts_a_block(model: ModelConfig, name: str, info: TensorInfo) -> bool:
    multiple = max(_MULTIPLE, block_size(info.type)[0])
    return any(
        piece % multiple
        for part in parts_of(model, name, info.shape).values()
        if part.cut and 0 < part.cut.axis == len(part.shape) - 1 and name.endswith(".weight")
        for piece in part.cut.pieces(part.shape[-1])
    )


def _share(layer: Layer, block: Block, split: Split, devices: int) -> Layer | None:
    mixer, experts, done = (
        layer.mixer,
        layer.experts,
        replace(layer, divided=(*layer.divided, block)),
    )
    if block == "dense":
        shared = experts.shared_hidden if experts else 0
        if not layer.hidden + shared or layer.hidden % devices or shared % devices:
            return None
        experts = replace(experts, shared_hidden=shared // devices) if experts else None
        return replace(done, hidden=layer.hidden // devices, experts=experts)
    if block == "experts":
        if not experts or (experts.count if split == "expert" else experts.hidden) % devices:
            return None
        if split == "expert":
            return replace(done, experts=replace(experts, held=experts.count // devices))
        return replace(done, experts=replace(experts, hidden=experts.hidden // devices))
    if isinstance(mixer, DeltaNet):
        delta = mixer.delta
        share = replace(
            delta,
            num_k_heads=delta.num_k_heads // devices,
            num_v_heads=delta.num_v_heads // devices,
        )
        return (
            None
            if delta.num_k_heads % devices
            else replace(done, mixer=replace(mixer, delta=share))
        )
    heads = mixer.heads
    if (heads.num_heads if heads.latent_dim else heads.num_kv_heads) % devices:
        return None
    keys = heads.num_kv_heads if heads.latent_dim else heads.num_kv_heads // devices
    heads = replace(heads, num_heads=heads.num_heads // devices, num_kv_heads=keys)
    return replace(done, mixer=replace(mixer, heads=heads))
