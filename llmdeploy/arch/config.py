"""A model as data: what the planner counts and the runner runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

from llmdeploy.arch.block import Block, Layer
from llmdeploy.arch.blocks.embedding import Embedding
from llmdeploy.arch.blocks.lm_head import LmHead
from llmdeploy.arch.blocks.per_layer_input import PerLayerEmbedding
from llmdeploy.arch.blocks.pooling import PoolingHead
from llmdeploy.arch.lora import lora_specs
from llmdeploy.arch.tensor_list import TensorList
from llmdeploy.arch.tensors import Role, TensorSpec
from pallas_kernels.heads import CACHE_TYPES, PAGE_SIZE, Heads


@dataclass(frozen=True, kw_only=True)
class BlockModel:
    """An embedding, layers and a head. Language models and vision encoders are both built so."""

    layer_name: ClassVar[str]  # with which the names of a layer's tensors begin

    architecture: str
    hidden_size: int
    norm_eps: float
    embedding: Block
    layers: tuple[Layer, ...]
    head: Block
    layer_inputs: PerLayerEmbedding | None = None
    tp_size: int = 1  # the devices that share it. A block that cannot be split runs on each
    names_in_file: frozenset[str] = field(repr=False)
    lora_ranks: Mapping[str, int] = field(default_factory=dict, hash=False, repr=False)  # by matrix
    # The GGUF metadata that this was read from. A saved plan holds that, and not the blocks.
    metadata: Mapping[str, Any] = field(compare=False, repr=False)

    def layer_prefix(self, layer: int) -> str:
        return f"{self.layer_name}.{layer}."

    def layer_anchor(self, layer: int) -> str:
        """The matrix at whose site a layer keeps its state, or finds the one that it shares."""
        source = self.layers[layer].kv_source
        if source is not None:
            layer = source
        return self.layer_prefix(layer) + self.layers[layer].anchor

    @cached_property
    def declared_tensors(self) -> list[TensorSpec]:
        """All that its blocks declare. A tensor that several blocks read comes up several times."""
        specs: list[TensorSpec] = []

        def tensors_of(block: Block, layer: int | None = None) -> TensorList:
            return TensorList(
                hidden_size=self.hidden_size,
                names_in_file=self.names_in_file,
                role=block.role,
                anchor=block.anchor,
                model_wide_anchor=self.layer_anchor(0),
                tp_size=block.tp_size,
                layer=layer,
                prefix="" if layer is None else self.layer_prefix(layer),
                specs=specs,
            )

        for block in filter(None, (self.embedding, self.layer_inputs, self.head)):
            block.declare_tensors(tensors_of(block))
        for i, layer in enumerate(self.layers):
            layer.declare_tensors(partial(tensors_of, layer=i))
        for spec in tuple(specs):
            if spec.name in self.lora_ranks and spec.is_matrix and not spec.is_table:
                specs += lora_specs(spec, self.lora_ranks[spec.name])
        return specs

    @cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        """The file's tensors that are loaded, by name."""
        return {spec.name: spec for spec in self.declared_tensors if spec.weights}

    @property
    def attention_heads(self) -> list[Heads]:
        """One device's heads, for each different attention block."""
        layers = dict.fromkeys(self.layers)
        works = (work for layer in layers for work in layer.work(self.hidden_size))
        return [heads for work in works for heads in (work.attention, work.indexer) if heads]


@dataclass(frozen=True, kw_only=True)
class ModelConfig(BlockModel):
    """A language model, an embedding model or a reranker."""

    layer_name = "blk"

    embedding: Embedding
    head: LmHead | PoolingHead
    vocab_size: int
    trained_context_length: int
    suppressed_tokens: tuple[int, ...] = ()  # never sampled
    has_mtp_layer: bool = False  # its last layer only predicts draft tokens
    # So many first layers are each followed by adding more features to an image's tokens.
    num_deepstack_layers: int = 0

    @property
    def pooling_head(self) -> PoolingHead | None:
        """None if the model generates text."""
        return self.head if isinstance(self.head, PoolingHead) else None

    @property
    def generation_problem(self) -> str | None:
        """The end of a message for whoever asks it to generate text, or None if it can."""
        head = self.pooling_head
        if head is None:
            return None
        if head.is_reranker:
            return "is a reranker, and cannot generate text; use /v1/rerank or llm.rerank"
        return "is an embedding model, and cannot generate text; use /v1/embeddings or llm.embed"

    @property
    def image_embed_dim(self) -> int:
        """The features that a vision encoder must give for each token."""
        return self.hidden_size * (1 + self.num_deepstack_layers)

    @cached_property
    def num_writing_layers(self) -> int:
        """The layers after these leave no state, so they can skip tokens that need no logits."""
        if self.pooling_head or self.num_deepstack_layers >= len(self.layers):
            return len(self.layers)
        with_state = (i for i, layer in reversed(list(enumerate(self.layers))) if layer.has_state)
        return 1 + max(next(with_state, 0), self.num_deepstack_layers)

    def multiplies(self, spec: TensorSpec) -> bool:
        """Whether a step reads all of it. A table is only looked up, unless it is the head."""
        is_head = self.head.tied and spec.name == self.head.anchor
        return spec.is_matrix and (is_head or not spec.is_table)

    @property
    def has_experts(self) -> bool:
        return any(spec.role == Role.EXPERTS for spec in self.tensors.values())

    @property
    def rollback_limit(self) -> int | None:
        """How many tokens before a state checkpoint a request can resume.

        It is 0 with a recurrent state, which cannot go back at all, and a page with sliding
        windows. It is None, for no limit, if the paged KV cache is all the state.
        """
        specs = [
            spec
            for layer in set(self.layers)
            for block in layer.blocks
            for spec in block.state(CACHE_TYPES["f16"], draft_tokens=0).values()
        ]
        if not all(spec.paged for spec in specs):
            return 0
        return PAGE_SIZE if any(spec.sliding_window for spec in specs) else None
