"""A running model: the Python API, and what every serving mode is built on.

It turns a prompt and options into a request for the engine, and the engine's tokens into text.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, cast

import numpy as np

from llmdeploy.engine.engine import Engine
from llmdeploy.engine.loop import EngineLoop
from llmdeploy.engine.pooling_engine import PoolingEngine
from llmdeploy.engine.request import Request
from llmdeploy.engine.thinking_budget import ThinkingBudget
from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.llm.logprobs import compute_logprobs
from llmdeploy.llm.messages import parse_chat
from llmdeploy.llm.options import Options
from llmdeploy.llm.pooler import Pooler, TextOrIds, shortened
from llmdeploy.plans.plan import Plan
from llmdeploy.progress import log
from llmdeploy.spec.recipe import Sampling
from llmdeploy.text.detokenizer import Detokenizer, ReplyDelta
from llmdeploy.text.grammar import GrammarMatcher
from llmdeploy.text.prompt_processor import Prompt, PromptProcessor

# These load JAX, which must not happen before a model is started.
lazy from llmdeploy.runner.memory_usage import describe_memory, measure_memory
lazy from llmdeploy.runner.startup import load_model, open_model

# A listener is called on the engine's thread, with what each token adds or with a failure.
Listener = Callable[[ReplyDelta | Exception], object]


class LLM:
    """Any number of threads may use it at once; their requests are batched."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        for notice in plan.notices:
            log.warning(notice)
        opened = open_model(plan)
        self.backend = opened.describe_backend()
        # This comes before the weights, so that a tokenizer that cannot be used fails early.
        self.prompt_processor = PromptProcessor(
            opened.header(),
            plan.model.vocab_size,
            plan.capacity.context,
            plan.projector.model if plan.projector else None,
            plan.serving.image_sources,
        )
        self.tokenizer = self.prompt_processor.tokenizer
        engine_class = PoolingEngine if plan.model.pooling_head else Engine
        self._engine: EngineLoop | None = engine_class(load_model(opened))
        for pool, usage in self.memory().items():
            log.info(describe_memory(pool, usage, plan.memory[pool]))

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the requests in flight with an error, and frees the model's memory."""
        engine = self._engine
        self._engine = None
        if engine:
            engine.close()

    @property
    def engine_loop(self) -> EngineLoop:
        """The engine, of whichever kind."""
        if self._engine is None:
            raise LlmdeployError("the model has been closed")
        return self._engine

    @property
    def engine(self) -> Engine:
        self.check_generates()
        return cast(Engine, self.engine_loop)

    @property
    def pooler(self) -> Pooler:
        engine = self.engine_loop
        if not isinstance(engine, PoolingEngine):
            raise InputError(
                f"{self.plan.name} generates text. To embed or rerank, serve a model that is made "
                "for it, or set model.pooling"
            )
        return Pooler(engine, self.prompt_processor)

    def check_generates(self) -> None:
        if problem := self.plan.model.generation_problem:
            raise InputError(f"{self.plan.name} {problem}")

    def memory(self) -> dict[str, Counter[str]]:
        """Returns the bytes that each pool really holds, named as in the Plan's `memory`."""
        return measure_memory(self.engine_loop.loaded)

    def tokenize(self, text: str) -> list[int]:
        """Returns the text's token ids, without adding a BOS token."""
        return self.tokenizer.encode(text)

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """Returns float32 [tokens, vocab_size], in which row i predicts the token after token i."""
        outcome: SimpleQueue[Exception | None] = SimpleQueue()

        def on_done(_: int) -> bool:
            outcome.put(None)
            return False

        request = Request(
            prompt=self.prompt_processor.validate_prompt_ids(tokens, room=0),
            max_tokens=1,
            sampling=Sampling(),
            use_prefix_cache=False,
            return_prompt_logits=True,
            on_token=on_done,
            on_error=outcome.put,
        )
        self.engine.submit(request)
        if error := outcome.get():
            raise error
        return np.concatenate(request.output.prompt_logits)

    def embed(
        self,
        texts: Sequence[TextOrIds],
        *,
        dimensions: int | None = None,
        normalize: bool = True,
        truncate: bool = False,
    ) -> np.ndarray:
        """Returns float32 [texts, size]. A text beyond the context needs `truncate`."""
        pooler = self.pooler
        pooler.check_dimensions(dimensions)
        max_tokens = pooler.context if truncate else None
        vectors = pooler.run(pooler.embedding_request(_as_list(texts), max_tokens))
        return shortened(vectors, dimensions, normalize=normalize)

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> np.ndarray:
        """Returns float32 [documents]: a score for each. Higher is more relevant."""
        pooler = self.pooler
        max_tokens = pooler.context if truncate else None
        return pooler.run(pooler.rerank_request(query, _as_list(documents), max_tokens))[:, 0]

    def generate(self, prompt: str | Sequence[int], **options: Any) -> Iterator[str]:
        """Streams the continuation of text or token ids. `options` are the fields of `Options`."""
        self.check_generates()
        return self._stream_text(self.prompt_processor.encode_text(prompt), Options(**options))

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Iterator[str]:
        """Streams the assistant's answer, without its reasoning, to messages in OpenAI's form."""
        self.check_generates()
        return self._stream_text(
            self.prompt_processor.encode_chat(parse_chat(messages)), Options(**options)
        )

    def _stream_text(self, prompt: Prompt, options: Options) -> Iterator[str]:
        return (delta.text for delta in self.stream(prompt, options) if delta.text)

    def stream(self, prompt: Prompt, options: Options) -> Iterator[ReplyDelta]:
        """Yields a delta for each token. Closing the iterator cancels the request."""
        events: SimpleQueue[ReplyDelta | Exception] = SimpleQueue()
        request = self.make_request(prompt, options, events.put)
        self.engine.submit(request)
        try:
            yield from read_deltas(events)
        finally:
            request.cancel()

    def make_request(self, prompt: Prompt, options: Options, listener: Listener) -> Request:
        """Builds a request for `engine.submit`."""
        grammar = self.prompt_processor.compile_grammar(prompt, options.structured_output)
        return self.make_request_with_grammar(prompt, options, listener, grammar)

    def make_request_with_grammar(
        self, prompt: Prompt, options: Options, listener: Listener, grammar: GrammarMatcher | None
    ) -> Request:
        """Takes the options' grammar already compiled, so that several requests can share it."""
        context_left = self.plan.capacity.context - len(prompt.ids)
        max_tokens = min(options.max_tokens or context_left, context_left)
        detokenizer = self._make_detokenizer(prompt, options, max_tokens)
        self.prompt_processor.validate_token_ids(options.logit_bias)
        thinking_budget = self._thinking_budget(options, detokenizer)
        pending_logits: list[np.ndarray] = []  # those of the token that is about to arrive

        def on_token(token: int) -> bool:
            logprobs = None
            if options.logprobs is not None:
                logprobs = compute_logprobs(pending_logits.pop(), token, options.logprobs)
            delta = detokenizer.add(token, logprobs)
            listener(delta)
            return not delta.finish_reason

        return Request(
            prompt=prompt.ids,
            images=prompt.images,
            max_tokens=max_tokens,
            sampling=options.sampling(self.plan.serving.sampling),
            seed=None if options.seed is None else options.seed % 2**64,
            logit_bias=dict(options.logit_bias),
            grammar=grammar,
            thinking_budget=thinking_budget,
            use_prefix_cache=options.cache_prompt,
            cache_scope=hashlib.sha256(options.cache_salt.encode(errors="surrogatepass")).digest(),
            on_token=on_token,
            on_error=listener,
            on_logits=None if options.logprobs is None else pending_logits.append,
        )

    def _make_detokenizer(self, prompt: Prompt, options: Options, max_tokens: int) -> Detokenizer:
        detokenizer = self.prompt_processor.make_detokenizer(
            prompt, max_tokens, options.stops, options.ignore_eos
        )
        detokenizer.stop_token_ids = set(
            self.prompt_processor.validate_token_ids(options.stop_token_ids)
        )
        detokenizer.include_stop_string = options.include_stop_str_in_output
        detokenizer.show_control = not options.skip_special_tokens
        return detokenizer

    def _thinking_budget(self, options: Options, detokenizer: Detokenizer) -> ThinkingBudget | None:
        if options.thinking_budget is None:
            return None
        return ThinkingBudget(
            max_tokens=options.thinking_budget,
            closing_tokens=self.prompt_processor.reasoning_end_ids(),
            is_thinking=lambda: detokenizer.parser.is_reasoning,
            max_draft_tokens=self.plan.capacity.draft_tokens,
        )


def _as_list(texts: Any) -> Any:
    """One string must not be taken for a list of its characters."""
    return [texts] if isinstance(texts, str) else texts


def read_deltas(events: SimpleQueue[ReplyDelta | Exception]) -> Iterator[ReplyDelta]:
    """Yields one request's deltas as its listener queues them, and raises its failure if any."""
    while True:
        event = events.get()
        if isinstance(event, Exception):
            raise event
        yield event
        if event.finish_reason:
            return
