"""Embeddings and reranking, in the forms of OpenAI, Jina and Cohere, TEI, and llama-server."""

import base64
from typing import Any, Literal

import numpy as np
from pydantic import AliasChoices, Field, StrictInt, field_validator
from pydantic_core import to_json

from llmdeploy.engine.pooling_queue import PoolingRequest
from llmdeploy.errors import InputError
from llmdeploy.llm.api import LLM
from llmdeploy.llm.pooler import Pooler, shortened
from llmdeploy.llm.request_model import FailFastList, RequestModel
from llmdeploy.serve.job import MAX_PROMPT_TOKENS
from llmdeploy.serve.json_body import MAX_BODY_BYTES
from llmdeploy.serve.response_writer import LazyList, RawJson
from llmdeploy.text.json_values import Json

MAX_TEXTS = 16384
_EUCLIDEAN = 2  # as llama-server's embd_normalize, where -1 is none
_DECIMALS = 9  # float32 has no more, in a vector of length 1


class PoolingBody(RequestModel):
    """The body of a request to an embedding model or a reranker."""

    ignored_keys = {"model", "user"}

    truncate: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # vLLM's; -1 is the context

    def create_request(self, llm: LLM) -> PoolingRequest:
        """This tokenizes, so it must not run on the event loop."""
        pooler = llm.pooler
        pooler.max_total_tokens = MAX_PROMPT_TOKENS
        return self._tokenize(pooler)

    def _tokenize(self, pooler: Pooler) -> PoolingRequest:
        raise NotImplementedError

    def response(self, request: PoolingRequest, model_name: str) -> Any:
        """The body of the response to a finished request, in a form that `encode_json` takes."""
        raise NotImplementedError

    def _max_tokens(self, pooler: Pooler) -> int | None:
        stated = self.truncate_prompt_tokens
        if stated is None or stated == -1:
            return pooler.context if self.truncate or stated else None
        if not 0 < stated <= pooler.context:
            raise InputError(f"truncate_prompt_tokens must be -1, or from 1 to {pooler.context}")
        return stated


def _usage(request: PoolingRequest) -> Json:
    return {"prompt_tokens": request.num_tokens, "total_tokens": request.num_tokens}


class EmbeddingBody(PoolingBody):
    input: FailFastList[str | FailFastList[StrictInt]] = Field(
        min_length=1, max_length=MAX_TEXTS, validation_alias=AliasChoices("input", "content")
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    embd_normalize: Literal[-1, 2] = 2

    @field_validator("input", mode="before")
    @classmethod
    def _wrap_single_input(cls, value: Any) -> Any:
        is_batch = isinstance(value, list) and (not value or isinstance(value[0], str | list))
        return value if is_batch else [value]

    def _tokenize(self, pooler: Pooler) -> PoolingRequest:
        pooler.check_dimensions(self.dimensions)
        return pooler.embedding_request(self.input, self._max_tokens(pooler))

    def response(self, request: PoolingRequest, model_name: str) -> Any:
        vectors = self._vectors(request)

        def item(index: int) -> Json:
            return {"object": "embedding", "index": index, "embedding": self._json(vectors[index])}

        data = LazyList(lambda: map(item, range(len(vectors))))
        return {"object": "list", "model": model_name, "data": data, "usage": _usage(request)}

    def _vectors(self, request: PoolingRequest) -> np.ndarray:
        normalize = self.embd_normalize == _EUCLIDEAN
        return shortened(request.outputs, self.dimensions, normalize=normalize)

    def _json(self, vector: np.ndarray) -> str | RawJson:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        # The standard library would take longer to print the numbers than a small model runs.
        return RawJson(to_json(vector.astype(np.float64).round(_DECIMALS).tolist()).decode())


class LlamaEmbeddingBody(EmbeddingBody):
    """llama-server's /embedding, which gives a list of vectors for each text."""

    def response(self, request: PoolingRequest, model_name: str) -> Any:
        vectors = self._vectors(request)

        def item(index: int) -> Json:
            return {"index": index, "embedding": [self._json(vectors[index])]}

        return LazyList(lambda: map(item, range(len(vectors))))


class _Document(RequestModel):
    text: str


class RerankBody(PoolingBody):
    """With `texts` in place of `documents`, the response has TEI's form."""

    neutral_values = {"raw_scores": (True,)}

    query: str
    documents: FailFastList[str | _Document] = Field([], max_length=MAX_TEXTS)
    texts: FailFastList[str] = Field([], max_length=MAX_TEXTS)
    top_n: int | None = Field(None, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = Field(
        False, validation_alias=AliasChoices("return_documents", "return_text")
    )

    def _all_texts(self) -> list[str]:
        documents = [item if isinstance(item, str) else item.text for item in self.documents]
        if bool(documents) == bool(self.texts):
            raise InputError("give either documents or texts, as a list that is not empty")
        return documents or self.texts

    def _tokenize(self, pooler: Pooler) -> PoolingRequest:
        texts = self._all_texts()
        if len(self.query) * len(texts) > MAX_BODY_BYTES:  # it is tokenized with each of them
            raise InputError(
                f"the query's length times the documents is limited to {MAX_BODY_BYTES:,}"
            )
        return pooler.rerank_request(self.query, texts, self._max_tokens(pooler))

    def response(self, request: PoolingRequest, model_name: str) -> Any:
        texts = self._all_texts()
        scores = request.outputs[:, 0]
        results = []
        for index in np.argsort(-scores, kind="stable")[: self.top_n].tolist():
            score_key = "score" if self.texts else "relevance_score"
            result: Json = {"index": index, score_key: float(scores[index])}
            if self.return_documents:
                text = {"text": texts[index]}
                result |= text if self.texts else {"document": text}
            results.append(result)
        if self.texts:
            return results
        return {"object": "list", "model": model_name, "results": results, "usage": _usage(request)}
