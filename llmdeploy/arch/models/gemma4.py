"""Gemma 4: mostly sliding-window attention, sandwich norms, and experts or per-layer inputs."""

from dataclasses import replace

from llmdeploy.arch.block import Block, Layer
from llmdeploy.arch.blocks.attention import Attention, read_heads
from llmdeploy.arch.blocks.lm_head import LmHead
from llmdeploy.arch.blocks.mlp import GELU, Mlp, read_mlp
from llmdeploy.arch.blocks.moe import has_experts, read_moe
from llmdeploy.arch.blocks.parallel_feed_forward import ParallelFeedForward
from llmdeploy.arch.blocks.per_layer_input import PerLayerEmbedding, PerLayerInput
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.models.gemma3 import read_sliding_rope, scale_embedding
from llmdeploy.arch.rope import read_rope
from llmdeploy.arch.settings import Settings

_PER_LAYER_SIZE = "embedding_length_per_layer_input"


def read_layer(settings: Settings, layer: int) -> Layer:
    kv_source = _kv_source(settings, layer)
    attention = replace(_read_attention(settings, layer), shares_kv=kv_source is not None)
    blocks: dict[str, Block] = {
        "post_attention_norm": attention,
        "post_ffw_norm": _read_feed_forward(settings, layer),
    }
    if size := settings.integer(_PER_LAYER_SIZE, 0):
        blocks["post_norm"] = PerLayerInput(size=size)
    return Layer(
        tuple(blocks.values()), post_norms=tuple(blocks), has_output_scale=True, kv_source=kv_source
    )


def _kv_source(settings: Settings, layer: int) -> int | None:
    """The last layers of E2B and E4B read the cache of the last earlier layer of their kind."""
    first_sharing = settings.num_layers - settings.integer("attention.shared_kv_layers", 0)
    if layer < first_sharing:
        return None
    is_sliding = settings.layer_pattern("attention.sliding_window_pattern", default_period=6)
    alike = [i for i in range(first_sharing) if is_sliding[i] == is_sliding[layer]]
    if not alike or _read_attention(settings, alike[-1]) != _read_attention(settings, layer):
        raise settings.refusal(f"layer {layer} shares a KV cache, and no earlier layer is like it")
    return alike[-1]


def _read_attention(settings: Settings, layer: int) -> Attention:
    # Both kinds of layer are read each time, so that no setting counts as unread.
    heads = read_heads(settings, layer)
    rope = read_rope(settings)
    sliding_heads = replace(
        read_heads(settings, layer, key_suffix="_swa"),
        sliding_window=settings.integer("attention.sliding_window"),
    )
    sliding_rope = read_sliding_rope(settings)
    if settings.layer_pattern("attention.sliding_window_pattern", default_period=6)[layer]:
        heads = sliding_heads
        rope = sliding_rope
    return Attention(heads=replace(heads, scale=1.0, normed_values=True), rope=rope, qk_norm=True)


def _read_feed_forward(settings: Settings, layer: int) -> Mlp | ParallelFeedForward:
    mlp = replace(read_mlp(settings, layer), activation=GELU)
    if not has_experts(settings):
        return mlp
    moe = read_moe(settings, layer)
    moe = replace(moe, activation=GELU, norm="pre_ffw_norm_2", router_has_norm=True)
    return ParallelFeedForward(mlp=mlp, moe=moe)


def _read_layer_inputs(settings: Settings, vocab_size: int) -> PerLayerEmbedding | None:
    size = settings.integer(_PER_LAYER_SIZE, 0)
    if not size:
        return None
    return PerLayerEmbedding(vocab_size=vocab_size, num_layers=settings.num_layers, size=size)


def _cap_logits(settings: Settings, head: LmHead) -> LmHead:
    return replace(head, logit_softcap=settings.number("final_logit_softcapping", 30))


FAMILY = ModelFamily(
    architectures=("gemma4",),
    read_layer=read_layer,
    adjust_embedding=scale_embedding,
    adjust_head=_cap_logits,
    read_layer_inputs=_read_layer_inputs,
)
