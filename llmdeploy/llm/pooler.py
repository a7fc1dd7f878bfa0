"""Embeddings and reranking: texts in, vectors or scores out."""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from llmdeploy.engine.pooling_engine import PoolingEngine
from llmdeploy.engine.pooling_queue import PooledText, PoolingRequest
from llmdeploy.errors import InputError
from llmdeploy.text.prompt_processor import PromptProcessor, PromptTooLong

TextOrIds = str | Sequence[int]


class Pooler:
    """Makes requests for the engine. `max_tokens` truncates each text; without it, none is."""

    def __init__(self, engine: PoolingEngine, prompt_processor: PromptProcessor) -> None:
        self.engine = engine
        self.context = engine.loaded.plan.capacity.context
        self._prompt_processor = prompt_processor
        self._tokenizer = prompt_processor.tokenizer
        head = engine.loaded.plan.model.pooling_head
        assert head
        self.head = head
        self.max_total_tokens = 0  # of one request; 0 for no limit

    def embedding_request(
        self, texts: Iterable[TextOrIds], max_tokens: int | None = None
    ) -> PoolingRequest:
        if self.head.is_reranker:
            raise InputError("this model is a reranker, and gives scores instead of embeddings")
        return self._request(self._encode(text, max_tokens) for text in texts)

    def rerank_request(
        self, query: str, documents: Iterable[str], max_tokens: int | None = None
    ) -> PoolingRequest:
        if not self.head.is_reranker:
            raise InputError("this model gives embeddings, and has no classifier to rerank with")
        self._prompt_processor.check_text_size(query)
        return self._request(self._encode_pair(query, text, max_tokens) for text in documents)

    def run(self, request: PoolingRequest) -> np.ndarray:
        if not request.texts:
            return request.outputs
        self.engine.submit(request)
        try:
            return request.future.result()
        finally:
            request.future.cancel()  # after Ctrl-C, the rest of it must not run on

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and not 0 < dimensions <= self.head.output_size:
            raise InputError(f"dimensions must be from 1 to {self.head.output_size}")

    def _encode(self, text: TextOrIds, max_tokens: int | None) -> PooledText:
        if isinstance(text, str):
            self._prompt_processor.check_text_size(text)
            return PooledText(self._tokenizer.encode_input(text, max_tokens))
        return PooledText(self._prompt_processor.validate_token_ids(text)[:max_tokens])

    def _encode_pair(self, query: str, document: str, max_tokens: int | None) -> PooledText:
        self._prompt_processor.check_text_size(document)
        return PooledText(*self._tokenizer.encode_pair(query, document, max_tokens))

    def _request(self, texts: Iterable[PooledText]) -> PoolingRequest:
        checked = []
        num_tokens = 0
        for index, text in enumerate(texts):
            if not text.tokens:
                raise InputError(f"text {index} is empty")
            if len(text.tokens) > self.context:
                raise PromptTooLong(
                    f"text {index} has {len(text.tokens)} tokens, too many for the context of "
                    f"{self.context}; shorten it, or set truncate to true"
                )
            num_tokens += len(text.tokens)
            if self.max_total_tokens and num_tokens > self.max_total_tokens:
                raise InputError(f"a request is limited to {self.max_total_tokens:,} tokens in all")
            # A list would take ten times the memory.
            checked.append(text._replace(tokens=array("i", text.tokens)))
        return PoolingRequest(checked, self.head.output_size)


def shortened(vectors: np.ndarray, dimensions: int | None, *, normalize: bool) -> np.ndarray:
    """Keeps each vector's first `dimensions` values, and then scales it to length 1."""
    vectors = vectors[:, :dimensions]
    if not normalize:
        return vectors
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
