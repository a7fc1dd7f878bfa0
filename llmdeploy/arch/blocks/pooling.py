"""The head of an embedding model or a reranker, which gives one vector for each text."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from llmdeploy.arch.block import Block
from llmdeploy.arch.blocks.lm_head import OUTPUT_NORM
from llmdeploy.arch.settings import POOLING_TYPES, Settings
from llmdeploy.arch.tensor_list import TensorList
from llmdeploy.arch.tensors import Role
from llmdeploy.checkpoint.tensor_names import EMBEDDING, LM_HEAD

CLASSIFIER_HIDDEN = "cls"  # a tanh follows it, as in BERT's pooler
_CLASSIFIER = (CLASSIFIER_HIDDEN, "cls.output")
_DENSE_MODULES = ("dense_2", "dense_3")  # of sentence-transformers


@dataclass(frozen=True, kw_only=True)
class PoolingHead(Block):
    role = Role.HEAD
    tied: ClassVar[bool] = False

    pooling: Literal["mean", "cls", "last"]
    norm: str | None
    # The linear layers after pooling, in order, each with its number of outputs.
    projections: tuple[tuple[str, int], ...]
    is_reranker: bool  # the result is a score
    output_size: int

    @property
    def anchor(self) -> str:
        matrices = (f"{name}.weight" for name, outputs in self.projections if outputs > 1)
        return next(matrices, EMBEDDING)

    def declare_tensors(self, tensors: TensorList) -> None:
        if self.norm:
            tensors.norm(self.norm)
        inputs = tensors.hidden_size
        for name, outputs in self.projections:
            if outputs == 1:  # a file's [1, n] is read as a vector
                tensors.vector(f"{name}.weight", (inputs,))
                tensors.vector(f"{name}.bias", (1,), optional=True, placeholder=0)
            else:
                tensors.linear(name, (outputs, inputs))
            inputs = outputs
        tensors.unused(LM_HEAD)
        if not self.is_reranker:
            for name in _CLASSIFIER:
                tensors.unused(f"{name}.weight")
                tensors.unused(f"{name}.bias")


def read_pooling_head(settings: Settings, *, is_encoder: bool) -> PoolingHead | None:
    """Returns None for a model that generates text."""
    tensors = settings.header.tensors
    has_classifier = any(f"{name}.weight" in tensors for name in _CLASSIFIER)
    # Rerankers' files often leave the type to llama-server's --rerank.
    number = settings.integer("pooling_type", 0) or POOLING_TYPES["rank"] * has_classifier
    if not number and not is_encoder:
        return None
    kind = next((name for name, value in POOLING_TYPES.items() if value == number), None)
    if kind is None:
        raise settings.refusal("it states no known pooling; set model.pooling to mean, cls or last")
    is_reranker = kind == "rank"
    if is_reranker and not has_classifier:
        raise settings.refusal("it has no classifier (cls.output), so it cannot rerank")

    projections = []
    for name in _CLASSIFIER if is_reranker else _DENSE_MODULES:
        if info := tensors.get(f"{name}.weight"):
            projections.append((name, info.shape[0] if len(info.shape) > 1 else 1))
    output_size = projections[-1][1] if projections else settings.hidden_size
    # An encoder gives a logit. A decoder gives those of "yes" and "no".
    if is_reranker and output_size != (1 if is_encoder else 2):
        raise settings.refusal(f"it classifies into {output_size} labels, and is no reranker")
    if is_reranker:
        kind = "cls" if is_encoder else "last"
    return PoolingHead(
        pooling=kind,  # type: ignore[arg-type]
        norm=OUTPUT_NORM if f"{OUTPUT_NORM}.weight" in tensors else None,
        projections=tuple(projections),
        is_reranker=is_reranker,
        output_size=1 if is_reranker else output_size,
    )
