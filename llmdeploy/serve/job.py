"""One API request's sequences in the engine, seen from the event loop."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from llmdeploy.engine.request import Request
from llmdeploy.llm import LLM
from llmdeploy.options import Options
from llmdeploy.text.dialects import Call, Json
from llmdeploy.text.prompting import Prompt
from llmdeploy.text.reply import Piece

_TICK_SECONDS = 0.03


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


@dataclass
class Choice:
    """One sequence, with what has come of it so far."""

    index: int
    request: Request
    pieces: list[Piece] = field(default_factory=list)
    calls: list[tuple[str, Call]] = field(default_factory=list)  # each with its id

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def reasoning(self) -> str:
        return "".join(piece.reasoning for piece in self.pieces)

    def new_calls(self, piece: Piece) -> list[tuple[int, str, Call]]:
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
        self._events: deque[tuple[int, Piece | Exception]] = deque()
        self._arrived, self._impatient = asyncio.Event(), False
        self.before_waiting: Callable[[], Awaitable[None]] | None = None
        self._send: Callable[..., object]
        self.choices = []
        for i, prompt in enumerate(p for p in prompts for _ in range(each)):
            own = (
                options if options.seed is None else replace(options, seed=options.seed + i % each)
            )
            self.choices.append(Choice(i, llm.request(prompt, own, partial(self._listen, i))))

    def _listen(self, index: int, event: Piece | Exception) -> None:
        self._events.append((index, event))
        if self._impatient or isinstance(event, Exception) or event.finish:
            self._send(self._arrived.set)

    def start(self) -> None:
        self._send = asyncio.get_running_loop().call_soon_threadsafe
        for choice in self.choices:
            self.llm.engine.submit(choice.request)

    def cancel(self) -> None:
        for choice in self.choices:
            choice.request.ended = True
        self._events.append((0, ConnectionAbortedError("the client has gone")))
        self._arrived.set()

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

    async def pieces(self) -> AsyncIterator[tuple[Choice, Piece]]:
        unfinished = len(self.choices)
        while unfinished:
            while not self._events:
                await self._wait()
            index, piece = self._events.popleft()
            if isinstance(piece, Exception):
                raise piece
            choice = self.choices[index]
            choice.pieces.append(piece)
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
