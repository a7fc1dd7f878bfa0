"""One API request's sequences in the engine, seen from the event loop."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from llmdeploy.engine.request import Request
from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.llm.api import LLM
from llmdeploy.llm.options import Options
from llmdeploy.serve.admission import Ticket
from llmdeploy.text.dialects import Call, Json
from llmdeploy.text.prompting import Prompt
from llmdeploy.text.reply import ReplyDelta

MAX_PROMPT_TOKENS = 1 << 22  # of one request, counted for each answer
_TICK_SECONDS = 0.03
# About what Python takes to hold these.
_BYTES_FOR_EACH_ID, _BYTES_FOR_EACH_COPY = 40, 8
_PIECE_BYTES, _ODDS_BYTES, _BYTES_FOR_EACH_TOP_TOKEN = 250, 250, 12
_SHARE_OF_A_FORK = 0.02  # of the compiled grammar
_COUNTED_AT_ONCE = 64 << 10


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


@dataclass
class Choice:
    """One sequence, with what has come of it so far."""

    index: int
    request: Request
    pieces: list[ReplyDelta] = field(default_factory=list)
    calls: list[tuple[str, Call]] = field(default_factory=list)  # each with its id
    length: int = 0  # of its text

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def reasoning(self) -> str:
        return "".join(piece.reasoning for piece in self.pieces)

    def new_calls(self, piece: ReplyDelta) -> list[tuple[int, str, Call]]:
        """Those of the latest piece, with their places and ids."""
        first = len(self.calls) - len(piece.calls)
        return [(i, *call) for i, call in enumerate(self.calls[first:], first)]


@dataclass(frozen=True)
class Usage:
    prompt: int  # tokens, those from the cache included
    cached: int
    generated: int
    decoded: int  # those that came after each sequence's first
    prefill_seconds: float
    decode_seconds: float
    drafted: int
    accepted: int

    @property
    def prefill_tps(self) -> float:
        return (self.prompt - self.cached) / self.prefill_seconds if self.prefill_seconds else 0.0

    @property
    def decode_tps(self) -> float:
        return self.decoded / self.decode_seconds if self.decode_seconds else 0.0

    def timings(self) -> Json:
        """As llama-server reports them."""
        drafts = (
            {"draft_n": self.drafted, "draft_n_accepted": self.accepted} if self.drafted else {}
        )
        return drafts | {
            "cache_n": self.cached,
            "prompt_n": self.prompt - self.cached,
            "prompt_ms": 1e3 * self.prefill_seconds,
            "prompt_per_token_ms": 1e3 / self.prefill_tps if self.prefill_tps else 0.0,
            "prompt_per_second": self.prefill_tps,
            "predicted_n": self.generated,
            "predicted_ms": 1e3 * self.decode_seconds,
            "predicted_per_token_ms": 1e3 / self.decode_tps if self.decode_tps else 0.0,
            "predicted_per_second": self.decode_tps,
        }


class Job:
    """Built on any thread. Once started, it must be cancelled when nobody listens any more."""

    def __init__(self, llm: LLM, prompts: Sequence[Prompt], options: Options, each: int) -> None:
        self.llm, self.id, self.created, self._each = llm, new_id(""), int(time.time()), each
        self._events: deque[tuple[int, ReplyDelta | Exception]] = deque()
        self._arrived, self._impatient = asyncio.Event(), False
        self.before_waiting: Callable[[], Awaitable[None]] | None = None
        self._send: Callable[..., object]
        self._ticket: Ticket | None = None
        self._uncounted = 0  # bytes of pieces that the ticket has not been told of
        self._piece_size = _PIECE_BYTES
        if options.logprobs is not None:
            self._piece_size += _ODDS_BYTES + _BYTES_FOR_EACH_TOP_TOKEN * options.logprobs
        self.cancelled = False
        # More would only make other clients wait behind them, so the rest follow as these end.
        self._at_once = min(len(prompts) * each, llm.plan.capacity.parallel)
        # Several prompts are raw text, which the grammar does not depend on.
        grammar = llm.prompter.matcher(prompts[0], options.format, self._at_once)
        self.size = 0  # bytes that it holds from the start
        if grammar:
            self.size += int(grammar.size * (1 + _SHARE_OF_A_FORK * self._at_once))
        for prompt in prompts:
            self.size += len(prompt.ids) * (_BYTES_FOR_EACH_ID + _BYTES_FOR_EACH_COPY * each)
        if sum(len(prompt.ids) for prompt in prompts) * each > MAX_PROMPT_TOKENS:
            raise InputError(f"n times the prompts' tokens is limited to {MAX_PROMPT_TOKENS:,}")
        self.choices = []
        for i, prompt in enumerate(p for p in prompts for _ in range(each)):
            own = (
                options if options.seed is None else replace(options, seed=options.seed + i % each)
            )
            request = llm.request_with(grammar, prompt, own, partial(self._listen, i))
            self.choices.append(Choice(i, request))
        self._later = deque(choice.request for choice in self.choices[self._at_once :])

    def _listen(self, index: int, event: ReplyDelta | Exception) -> None:
        """On the engine's thread."""
        if not isinstance(event, Exception):
            self._uncounted += self._piece_size
            if event.finish or self._uncounted > _COUNTED_AT_ONCE:
                try:
                    self._account(finished=bool(event.finish))
                except LlmdeployError as error:
                    event = error
        self._events.append((index, event))
        if self._impatient or isinstance(event, Exception) or event.finish:
            self._send(self._arrived.set)

    def _account(self, finished: bool) -> None:
        size, self._uncounted = self._uncounted, 0
        if self._ticket:
            if finished:
                self._ticket.free_place()
            try:
                self._ticket.hold_answer(size)
            except LlmdeployError:
                self._end_requests()
                raise
        if finished and self._later:
            with suppress(IndexError):  # `release` may have emptied it just now
                self.llm.engine.submit(self._later.popleft())

    def start(self, ticket: Ticket | None = None) -> None:
        self._send, self._ticket = asyncio.get_running_loop().call_soon_threadsafe, ticket
        for choice in self.choices[: self._at_once]:
            self.llm.engine.submit(choice.request)

    def _end_requests(self) -> None:
        for choice in self.choices:
            choice.request.ended = True

    def cancel(self) -> None:
        self.cancelled = True
        self._end_requests()
        self._events.append((0, ConnectionAbortedError("the client has gone")))
        self._arrived.set()

    def release(self) -> None:
        """Its requests refer back to it, which would keep their memory until a full collection."""
        self.choices, self.before_waiting = [], None
        self._later.clear()
        self._events.clear()

    async def _wait(self) -> None:
        """Waking this thread takes a core from the kernels, so quick tokens come in ticks."""
        loop = asyncio.get_running_loop()
        if self.before_waiting:
            await self.before_waiting()
        if any(choice.pieces for choice in self.choices):
            tick = (loop.time() // _TICK_SECONDS + 1) * _TICK_SECONDS  # the same for all jobs
            timer = loop.call_at(tick, self._arrived.set)
            await self._arrived.wait()
            timer.cancel()
        self._arrived.clear()
        self._impatient = True
        if not self._events:
            await self._arrived.wait()
            self._arrived.clear()
        self._impatient = False

    async def pieces(self) -> AsyncIterator[tuple[Choice, ReplyDelta]]:
        unfinished = len(self.choices)
        while unfinished:
            while not self._events:
                await self._wait()
            index, piece = self._events.popleft()
            if isinstance(piece, Exception):
                raise piece
            choice = self.choices[index]
            choice.pieces.append(piece)
            choice.length += len(piece.text)
            choice.calls += [(new_id("call_"), call) for call in piece.calls]
            unfinished -= bool(piece.finish)
            yield choice, piece

    async def finish(self) -> None:
        async for _ in self.pieces():
            pass

    def usage(self, only: Choice | None = None) -> Usage:
        """A prompt counts once, however many answers it has."""
        choices = [only] if only else self.choices
        requests = [choice.request for choice in choices]
        firsts, drawn = requests[:: self._each], [r for r in requests if r.first_drawn]
        start, first, last = (
            pick((getattr(r, name) for r in drawn), default=0.0)
            for pick, name in ((min, "started"), (min, "first_drawn"), (max, "last_drawn"))
        )
        return Usage(
            prompt=sum(len(r.prompt) for r in firsts),
            cached=sum(r.cached for r in firsts),
            generated=sum(len(choice.pieces) for choice in choices),
            decoded=sum(len(r.tokens) - len(r.prompt) - 1 for r in drawn),
            prefill_seconds=max((r.first_drawn for r in firsts if r.first_drawn), default=start)
            - start,
            decode_seconds=last - first,
            drafted=sum(r.drafted for r in requests),
            accepted=sum(r.accepted for r in requests),
        )
