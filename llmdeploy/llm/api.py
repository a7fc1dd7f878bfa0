"""A running model: the Python API, and what every serving mode is built on."""

from __future__ import annotations

import hashlib
import queue
import random
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from llmdeploy.engine.engine import Engine
from llmdeploy.engine.request import Request
from llmdeploy.engine.startup import start_engine
from llmdeploy.engine.thinking_budget import ThinkingBudget
from llmdeploy.errors import LlmdeployError
from llmdeploy.llm.messages import read_chat
from llmdeploy.llm.options import Options
from llmdeploy.plans.plan import Plan
from llmdeploy.progress import log
from llmdeploy.quantize.convert import runnable
from llmdeploy.runner import backend
from llmdeploy.runner.measuring import beside_plan, held_memory
from llmdeploy.spec.recipe import Sampling
from llmdeploy.text.grammar import Matcher
from llmdeploy.text.prompting import Prompt, Prompter
from llmdeploy.text.reply import Logprobs, ReplyDelta

Listener = Callable[[ReplyDelta | Exception], object]
_LEAST_LOGPROB = -9999.0  # as OpenAI reports an impossible token; JSON has no infinity


class LLM:
    """Any number of threads may use it at once; their requests are batched."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        for notice in plan.notices:
            log.warning(notice)
        self._devices = backend.open_devices(plan)
        self.backend = backend.describe(plan, self._devices)
        stored = runnable(plan)
        header = stored[1] if stored else plan.source.header()
        self.prompter = Prompter(
            header,
            plan.model.vocab_size,
            plan.capacity.context,
            plan.projector.vision if plan.projector else None,
            plan.serving.image_sources,
        )
        self.tokenizer = self.prompter.tokenizer
        self._engine: Engine | None = start_engine(plan, self._devices, stored)
        for pool, held in self.memory().items():
            log.info(beside_plan(pool, held, plan.memory[pool]))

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

    def memory(self) -> dict[str, Counter[str]]:
        """What each pool really holds, in the terms of the Plan's `memory`."""
        return held_memory(self.engine, self._devices)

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

        ids = self.prompter.checked(tokens, room=0)
        self.engine.submit(Request(ids, 1, Sampling(), random.Random(), finish, rows, reuse=False))
        if isinstance(event := done.get(), Exception):
            raise event
        return np.concatenate(rows)

    def generate(self, prompt: str | Sequence[int], **options: Any) -> Iterator[str]:
        """Continues text or token ids. `options` are the fields of `Options`."""
        return self._texts(self.prompter.of_text(prompt), Options(**options))

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Iterator[str]:
        """The assistant's answer, without its reasoning, to messages in OpenAI's form."""
        return self._texts(self.prompter.of_chat(read_chat(messages)), Options(**options))

    def _texts(self, prompt: Prompt, options: Options) -> Iterator[str]:
        return (piece.text for piece in self.pieces(prompt, options) if piece.text)

    def request(self, prompt: Prompt, options: Options, listener: Listener) -> Request:
        """For `engine.submit`. Set its `ended` to cancel."""
        grammar = self.prompter.matcher(prompt, options.format)
        return self.request_with(grammar, prompt, options, listener)

    def request_with(
        self, grammar: Matcher | None, prompt: Prompt, options: Options, listener: Listener
    ) -> Request:
        """With the options' grammar compiled already, so that several answers can share it."""
        room = self.plan.capacity.context - len(prompt.ids)
        limit, rows = min(options.max_tokens or room, room), list[np.ndarray]()
        reply = self.prompter.reply(prompt, limit, options.stops, options.ignore_eos)
        reply.stop_token_ids = set(self.prompter.known(options.stop_token_ids))
        reply.include_stop = options.include_stop_str_in_output
        reply.show_control = not options.skip_special_tokens
        self.prompter.known(options.logit_bias)
        budget: ThinkingBudget | None = None
        if options.thinking_budget is not None:
            ending, drafts = self.prompter.thought_ending(), self.plan.capacity.draft_tokens
            budget = ThinkingBudget(options.thinking_budget, ending, drafts)

        def deliver(event: int | Exception) -> bool:
            if isinstance(event, Exception):
                listener(event)
                return False
            piece = reply.add(
                event, _odds(rows.pop(), event, options.logprobs or 0) if rows else None
            )
            if budget and (own := itself()):
                budget.before_token(own, reply.reader.thinking)
            listener(piece)
            return not piece.finish

        request = Request(
            prompt.ids,
            limit,
            options.sampling(self.plan.serving.sampling),
            random.Random(None if options.seed is None else options.seed % 2**64),
            deliver,
            observe=None if options.logprobs is None else rows.append,
            grammar=grammar.fork() if grammar else None,
            logit_bias=dict(options.logit_bias),
            images=prompt.images,
            reuse=options.cache_prompt,
            cache_scope=hashlib.sha256(options.cache_salt.encode(errors="surrogatepass")).digest(),
        )
        itself = weakref.ref(request)  # a cycle would keep its prompt until a full collection
        if budget:
            budget.before_token(request, reply.reader.thinking)
        return request

    def pieces(self, prompt: Prompt, options: Options) -> Iterator[ReplyDelta]:
        """One piece for each token, the last with its `finish`."""
        events: queue.SimpleQueue[ReplyDelta | Exception] = queue.SimpleQueue()
        self.engine.submit(request := self.request(prompt, options, events.put))
        try:
            while not isinstance(event := events.get(), Exception):
                yield event
                if event.finish:
                    return
            raise event
        finally:
            request.ended = True


def _odds(logits: np.ndarray, token: int, count: int) -> Logprobs:
    shifted = logits - logits.max()
    total = float(np.log(np.exp(shifted).sum()))
    best = np.argpartition(shifted, -count)[-count:] if count else np.zeros(0, int)
    best = best[np.argsort(-shifted[best], kind="stable")]
    logprobs = np.maximum(shifted[[token, *best]].astype(np.float64) - total, _LEAST_LOGPROB)
    return Logprobs(
        float(logprobs[0]), array("i", best.tolist()), array("d", logprobs[1:].tolist())
    )
