"""A running model: the Python API, and what every serving mode is built on."""

from __future__ import annotations

import operator
import queue
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.errors import JaxRuntimeError
from pydantic import ValidationError

from llmdeploy.checkpoint.convert import runnable
from llmdeploy.engine import backend
from llmdeploy.engine.engine import Engine
from llmdeploy.engine.program import Program
from llmdeploy.engine.scheduler import Request
from llmdeploy.engine.weights import load_weights
from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.planner.plan import Plan
from llmdeploy.progress import log
from llmdeploy.spec.recipe import Sampling
from llmdeploy.text.reply import Piece, Reply
from llmdeploy.text.template import ChatTemplate
from llmdeploy.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]
Listener = Callable[[Piece | Exception], object]


class PromptTooLong(InputError):
    pass


@dataclass(frozen=True)
class Options:
    """What one request may set. None takes the recipe's value, or the rest of the context."""

    max_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    seed: int | None = None
    ignore_eos: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None


class LLM:
    """Any number of threads may use it at once; their requests are batched."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        for notice in plan.notices:
            log.warning(notice)
        device = backend.open_device(plan)
        self.backend = backend.describe(plan, device)
        types = {name: tensor.type for name, tensor in plan.tensors.items()}
        if plan.weights == "random" and not plan.source.file:
            raise InputError("model.weights: random needs a GGUF source, for its tokenizer")
        stored = (
            None if plan.weights == "random" else runnable(plan.source, types, plan.kernels.threads)
        )
        header = stored[1] if stored else plan.source.header()
        self.tokenizer = Tokenizer(header)
        self._template = ChatTemplate(
            header.metadata.get("tokenizer.chat_template"), self.tokenizer
        )
        try:
            program = Program(plan, device, load_weights(plan, stored, device))
        except JaxRuntimeError as error:  # above all, a card that something else has filled
            raise LlmdeployError(f"cannot start on {self.backend}: {error}") from None
        self._engine: Engine | None = Engine(program)

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the requests in flight with an error, and frees the model's memory."""
        engine, self._engine = self._engine, None
        if engine:
            engine.close()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise LlmdeployError("the model has been closed")
        return self._engine

    def tokenize(self, text: str) -> list[int]:
        """Token ids, adding no BOS."""
        return self.tokenizer.encode(text)

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """float32 [tokens, vocabulary]: row i predicts the token after tokens[i]."""
        rows: list[np.ndarray] = []
        done: queue.SimpleQueue[int | Exception] = queue.SimpleQueue()

        def finish(event: int | Exception) -> bool:
            done.put(event)
            return False

        ids = self._checked(tokens, room=0)
        self.engine.submit(Request(ids, 1, Sampling(), random.Random(), finish, rows))
        if isinstance(event := done.get(), Exception):
            raise event
        return np.concatenate(rows)

    def generate(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Continues text or token ids. `options` are the fields of `Options`."""
        pieces = self.pieces(self.prompt_ids(prompt), Options(**options))
        return (piece.text for piece in pieces if piece.text)

    def chat(self, messages: Sequence[Mapping[str, str]], **options: Any) -> Iterator[str]:
        """The assistant's answer to messages that each hold a `role` and a `content`."""
        return self.generate(self.chat_ids(messages), **options)

    def chat_ids(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        return self.prompt_ids(self._template.render(messages))

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            # Text that cannot fit is refused before the time is spent to tokenize it.
            if len(prompt) > 2 * self.plan.capacity.context * self.tokenizer.longest_spelling:
                raise PromptTooLong(
                    f"the prompt has {len(prompt)} characters, far more than the context of "
                    f"{self.plan.capacity.context} tokens can hold"
                )
            prompt = self.tokenizer.encode_prompt(prompt)
        return self._checked(prompt, room=1)

    def _checked(self, tokens: Iterable[int], room: int) -> list[int]:
        ids, context = list(map(operator.index, tokens)), self.plan.capacity.context
        if not ids:
            raise InputError("the prompt is empty")
        if min(ids) < 0 or max(ids) >= self.plan.model.vocabulary:
            raise InputError(f"token ids must be from 0 to {self.plan.model.vocabulary - 1}")
        if len(ids) + room > context:
            raise PromptTooLong(
                f"the prompt has {len(ids)} tokens, too many for the context of {context}"
            )
        return ids

    def start(self, ids: list[int], options: Options, listener: Listener) -> Request:
        """Queues ids from `prompt_ids`. Set the result's `ended` to cancel."""
        if options.max_tokens is not None and options.max_tokens < 1:
            raise InputError("max_tokens must be at least 1")
        room = self.plan.capacity.context - len(ids)
        limit = min(options.max_tokens or room, room)
        stops = [options.stop] if isinstance(options.stop, str) else options.stop or ()
        reply = Reply(self.tokenizer, limit, stops, options.ignore_eos)

        def deliver(event: int | Exception) -> bool:
            piece = event if isinstance(event, Exception) else reply.add(event)
            listener(piece)
            return isinstance(piece, Piece) and not piece.finish

        request = Request(ids, limit, self._sampling(options), random.Random(options.seed), deliver)
        self.engine.submit(request)
        return request

    def pieces(self, ids: list[int], options: Options) -> Iterator[Piece]:
        """One piece for each token, the last with its `finish`."""
        events: queue.SimpleQueue[Piece | Exception] = queue.SimpleQueue()
        request = self.start(ids, options, events.put)
        try:
            while not isinstance(event := events.get(), Exception):
                yield event
                if event.finish:
                    return
            raise event
        finally:
            request.ended = True

    def _sampling(self, options: Options) -> Sampling:
        given = {k: v for k in Sampling.model_fields if (v := getattr(options, k)) is not None}
        try:
            return Sampling(**self.plan.serving.sampling.model_dump() | given)
        except ValidationError as failure:
            error = failure.errors()[0]
            raise InputError(f"{error['loc'][0]}: {error['msg'].lower()}") from None
