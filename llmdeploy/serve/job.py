"""Connects one API request to the engine: its choices go in, and deltas come to the event loop."""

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
from llmdeploy.serve.admission import Reservation
from llmdeploy.text.detokenizer import ReplyDelta
from llmdeploy.text.prompt_processor import Prompt
from llmdeploy.text.tool_call_formats import Json, ToolCall

MAX_PROMPT_TOKENS = 1 << 22  # in one API request, counting a prompt once for each of its choices
_TICK_SECONDS = 0.03

# These estimate the memory that Python takes, for admission control.
_BYTES_PER_PROMPT_TOKEN = 40
_BYTES_PER_COPIED_TOKEN = 8  # each choice has its own list of the prompt's tokens
_BYTES_PER_DELTA = 250
_BYTES_PER_LOGPROBS = 250
_BYTES_PER_TOP_LOGPROB = 12
_GRAMMAR_FORK_SHARE = 0.02  # a fork's size, as a share of the compiled grammar's
_MAX_UNREPORTED_BYTES = 64 << 10  # reporting takes a lock, so it is not done for each token


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


@dataclass
class Choice:
    """One of a job's answers, as far as the event loop has received it."""

    index: int
    request: Request
    deltas: list[ReplyDelta] = field(default_factory=list)
    tool_calls: list[tuple[str, ToolCall]] = field(default_factory=list)  # each with its id
    text_length: int = 0  # characters of text

    @property
    def text(self) -> str:
        return "".join(delta.text for delta in self.deltas)

    @property
    def reasoning(self) -> str:
        return "".join(delta.reasoning for delta in self.deltas)

    def new_tool_calls(self, delta: ReplyDelta) -> list[tuple[int, str, ToolCall]]:
        """Returns the tool calls of the latest delta, each with its index and its id."""
        first_index = len(self.tool_calls) - len(delta.tool_calls)
        return [
            (index, call_id, call)
            for index, (call_id, call) in enumerate(self.tool_calls[first_index:], first_index)
        ]


@dataclass(frozen=True)
class Usage:
    """The integers count tokens."""

    prompt_tokens: int  # includes the cached ones
    cached_tokens: int
    generated_tokens: int
    decoded_tokens: int  # excludes each choice's first token, which comes from the prefill
    prefill_seconds: float
    decode_seconds: float
    draft_tokens: int
    accepted_tokens: int

    @property
    def prefill_tps(self) -> float:
        return (
            (self.prompt_tokens - self.cached_tokens) / self.prefill_seconds
            if self.prefill_seconds
            else 0.0
        )

    @property
    def decode_tps(self) -> float:
        return self.decoded_tokens / self.decode_seconds if self.decode_seconds else 0.0

    def timings(self) -> Json:
        """Returns the `timings` object of llama-server's responses."""
        speculation: Json = {}
        if self.draft_tokens:
            speculation = {"draft_n": self.draft_tokens, "draft_n_accepted": self.accepted_tokens}
        return speculation | {
            "cache_n": self.cached_tokens,
            "prompt_n": self.prompt_tokens - self.cached_tokens,
            "prompt_ms": 1e3 * self.prefill_seconds,
            "prompt_per_token_ms": 1e3 / self.prefill_tps if self.prefill_tps else 0.0,
            "prompt_per_second": self.prefill_tps,
            "predicted_n": self.generated_tokens,
            "predicted_ms": 1e3 * self.decode_seconds,
            "predicted_per_token_ms": 1e3 / self.decode_tps if self.decode_tps else 0.0,
            "predicted_per_second": self.decode_tps,
        }


class Job:
    """It can be built on any thread. Once started, it must be cancelled when nobody listens."""

    def __init__(self, llm: LLM, prompts: Sequence[Prompt], options: Options, n: int) -> None:
        """Makes `n` choices for each prompt."""
        self.llm = llm
        self.id = new_id("")
        self.created = int(time.time())
        self.cancelled = False
        self.before_waiting: Callable[[], Awaitable[None]] | None = None
        self._choices_per_prompt = n

        # The engine's thread appends events with their choice's index, and the event loop pops.
        self._events: deque[tuple[int, ReplyDelta | Exception]] = deque()
        self._wakeup = asyncio.Event()
        self._wake_on_next_token = False
        self._call_on_loop: Callable[..., object]

        self._reservation: Reservation | None = None
        self._unreported_bytes = 0  # held by deltas that the ticket does not count yet
        self._delta_bytes = _BYTES_PER_DELTA
        if options.logprobs is not None:
            self._delta_bytes += _BYTES_PER_LOGPROBS + _BYTES_PER_TOP_LOGPROB * options.logprobs

        # Each submitted choice holds a fork of the grammar. So those beyond the number of slots are
        # deferred until earlier ones end.
        self._max_concurrent = min(len(prompts) * n, llm.plan.capacity.parallel)
        # If there are several prompts they are raw text, on which the grammar does not depend.
        grammar = llm.prompt_processor.compile_grammar(
            prompts[0], options.structured_output, self._max_concurrent
        )
        num_prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
        if num_prompt_tokens * n > MAX_PROMPT_TOKENS:
            raise InputError(f"n times the prompts' tokens is limited to {MAX_PROMPT_TOKENS:,}")

        # The bytes that the job holds before it has generated anything.
        self.initial_bytes = num_prompt_tokens * (
            _BYTES_PER_PROMPT_TOKEN + _BYTES_PER_COPIED_TOKEN * n
        )
        if grammar:
            self.initial_bytes += int(
                grammar.compiled_bytes * (1 + _GRAMMAR_FORK_SHARE * self._max_concurrent)
            )

        self.choices: list[Choice] = []
        for prompt in prompts:
            for seed_offset in range(n):
                choice_options = options
                if options.seed is not None:
                    choice_options = replace(options, seed=options.seed + seed_offset)
                index = len(self.choices)
                listener = partial(self._on_event, index)
                request = llm.make_request_with_grammar(prompt, choice_options, listener, grammar)
                self.choices.append(Choice(index, replace(request, client=self.id)))
        self._deferred = deque(choice.request for choice in self.choices[self._max_concurrent :])

    def start(self, reservation: Reservation | None = None) -> None:
        self._call_on_loop = asyncio.get_running_loop().call_soon_threadsafe
        self._reservation = reservation
        for choice in self.choices[: self._max_concurrent]:
            self.llm.engine.submit(choice.request)

    def cancel(self) -> None:
        self.cancelled = True
        self._cancel_requests()
        self._events.append((0, ConnectionAbortedError("the client has gone")))
        self._wakeup.set()

    def release(self) -> None:
        """Breaks the reference cycles, which would keep its memory until a full collection."""
        self.choices = []
        self.before_waiting = None
        self._deferred.clear()
        self._events.clear()

    async def deltas(self) -> AsyncIterator[tuple[Choice, ReplyDelta]]:
        """Yields each delta of each choice, after adding it to that choice."""
        num_unfinished = len(self.choices)
        while num_unfinished:
            while not self._events:
                await self._wait_for_events()
            index, event = self._events.popleft()
            if isinstance(event, Exception):
                raise event
            choice = self.choices[index]
            choice.deltas.append(event)
            choice.text_length += len(event.text)
            choice.tool_calls += [(new_id("call_"), call) for call in event.tool_calls]
            if event.finish_reason:
                num_unfinished -= 1
            yield choice, event

    async def wait_until_finished(self) -> None:
        """Waits until every choice is complete."""
        async for _ in self.deltas():
            pass

    def usage(self, only: Choice | None = None) -> Usage:
        """Counts all choices, or `only` one. A prompt counts once, however many choices it has."""
        choices = [only] if only else self.choices
        outputs = [choice.request.output for choice in choices]
        first_requests = [choice.request for choice in choices[:: self._choices_per_prompt]]
        decoding = [output for output in outputs if output.first_token_time]

        prefill_start = min((output.start_time for output in decoding), default=0.0)
        prefill_ends = [request.output.first_token_time for request in first_requests]
        decode_start = min((output.first_token_time for output in decoding), default=0.0)
        decode_end = max((output.last_token_time for output in decoding), default=0.0)
        return Usage(
            prompt_tokens=sum(len(request.prompt) for request in first_requests),
            cached_tokens=sum(request.output.num_cached_tokens for request in first_requests),
            generated_tokens=sum(len(choice.deltas) for choice in choices),
            decoded_tokens=sum(len(output.tokens) - 1 for output in decoding),
            prefill_seconds=max([prefill_start, *prefill_ends]) - prefill_start,
            decode_seconds=decode_end - decode_start,
            draft_tokens=sum(output.num_draft_tokens for output in outputs),
            accepted_tokens=sum(output.num_accepted_tokens for output in outputs),
        )

    async def _wait_for_events(self) -> None:
        """Waking the event loop takes a core from the kernels, so fast tokens are read in ticks.

        A first token, or one that takes longer than a tick, wakes the loop as soon as it arrives.
        """
        loop = asyncio.get_running_loop()
        if self.before_waiting:
            await self.before_waiting()
        if any(choice.deltas for choice in self.choices):
            next_tick = (loop.time() // _TICK_SECONDS + 1) * _TICK_SECONDS  # the same for all jobs
            timer = loop.call_at(next_tick, self._wakeup.set)
            await self._wakeup.wait()
            timer.cancel()
        self._wakeup.clear()
        self._wake_on_next_token = True
        if not self._events:
            await self._wakeup.wait()
            self._wakeup.clear()
        self._wake_on_next_token = False

    def _on_event(self, index: int, event: ReplyDelta | Exception) -> None:
        """This and what it calls run on the engine's thread."""
        if not isinstance(event, Exception):
            self._unreported_bytes += self._delta_bytes
            try:
                if event.finish_reason:
                    self._on_choice_finished()
                elif self._unreported_bytes > _MAX_UNREPORTED_BYTES:
                    self._report_memory()
            except LlmdeployError as error:
                event = error
        self._events.append((index, event))
        if self._wake_on_next_token or isinstance(event, Exception) or event.finish_reason:
            self._call_on_loop(self._wakeup.set)

    def _on_choice_finished(self) -> None:
        if self._reservation:
            self._reservation.release_sequence()
        self._report_memory()
        if self._deferred:
            with suppress(IndexError):  # `release` may have emptied it just now
                self.llm.engine.submit(self._deferred.popleft())

    def _report_memory(self) -> None:
        """Cancels the requests and raises if the answers have outgrown their share of memory."""
        nbytes = self._unreported_bytes
        self._unreported_bytes = 0
        if self._reservation:
            try:
                self._reservation.reserve_output_bytes(nbytes)
            except LlmdeployError:
                self._cancel_requests()
                raise

    def _cancel_requests(self) -> None:
        for choice in self.choices:
            choice.request.cancel()
