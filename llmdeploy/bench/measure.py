"""Times the program that `apply` would run, through its scheduler and sampling."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING

import tomli

from llmdeploy.engine.request import Request
from llmdeploy.errors import InputError
from llmdeploy.llm.options import Options
from llmdeploy.planner.occupancy import plan_here
from llmdeploy.planner.speed import StepCosts
from llmdeploy.plans.plan import Plan
from llmdeploy.spec.loading import Loaded
from llmdeploy.spec.recipe import MAX_PARALLEL
from llmdeploy.text.chat import Chat, Turn
from llmdeploy.text.reply import ReplyDelta
from pallas_kernels.heads import PAGE_SIZE

_TASK_CONTEXT, _TASK_TOKENS = 1024, 200

if TYPE_CHECKING:
    from llmdeploy.llm.api import LLM


@dataclass(frozen=True)
class Case:
    prompt: int
    gen: int
    depth: int
    streams: int

    @property
    def context(self) -> int:
        return self.depth + self.prompt + self.gen + 1


@dataclass(frozen=True)
class Row(Case):
    """Speeds are medians, over all streams together. A spread is the standard deviation."""

    prefill_tps: float
    prefill_spread: float
    decode_tps: float
    decode_spread: float
    decode_gbps: float
    prefill_roofline: float  # the share reached of what the profile's figures allow
    decode_roofline: float
    predicted_prefill_tps: float
    predicted_decode_tps: float


def sized_for(loaded: Loaded, cases: Sequence[Case]) -> Plan:
    """The recipe's plan. What the recipe leaves unstated is sized for the largest case."""
    serving = loaded.recipe.serving
    least = _TASK_CONTEXT if serving.speculative else 0
    context = serving.context or max(least, *(case.context for case in cases))
    parallel = serving.parallel or max(case.streams for case in cases)
    if parallel > MAX_PARALLEL:
        raise InputError(f"--streams is limited to {MAX_PARALLEL}")
    pages = [case.streams * -(-case.context // PAGE_SIZE) for case in cases]
    cache_tokens = serving.cache_tokens or (
        None if serving.context else max(max(pages) * PAGE_SIZE, context)
    )
    sizes = {"context": context, "parallel": parallel, "cache_tokens": cache_tokens}
    recipe = loaded.recipe.model_copy(update={"serving": serving.model_copy(update=sizes)})
    plan = plan_here(replace(loaded, recipe=recipe))
    for case, needed in zip(cases, pages, strict=True):
        if case.context > context or case.streams > parallel or needed > plan.capacity.pool_pages:
            raise InputError(
                f"{case.streams} streams of {case.context} tokens do not fit the recipe's context "
                f"({context}), parallel ({parallel}) and cache_tokens "
                f"({plan.capacity.cache_tokens}); raise them with --set"
            )
    return plan


def measure(llm: LLM, case: Case, repeat: int) -> Row:
    plan, rng = llm.plan, random.Random(0)
    prefill, decode = zip(*(_run_once(llm, case, rng) for _ in range(repeat)), strict=True)
    prefill_tps, decode_tps = statistics.median(prefill), statistics.median(decode)
    ideal = StepCosts(plan, ideal=True)
    best, predicted = (work.speed(**vars(case)) for work in (ideal, StepCosts(plan)))
    nbytes = ideal.bytes_read(case.streams, case.depth + case.prompt + case.gen / 2)
    return Row(
        **vars(case),
        prefill_tps=prefill_tps,
        prefill_spread=statistics.pstdev(prefill),
        decode_tps=decode_tps,
        decode_spread=statistics.pstdev(decode),
        decode_gbps=nbytes * decode_tps / case.streams / 1e9,
        prefill_roofline=prefill_tps / best.prefill_tps,
        decode_roofline=decode_tps / best.decode_tps,
        predicted_prefill_tps=predicted.prefill_tps,
        predicted_decode_tps=predicted.decode_tps,
    )


@dataclass(frozen=True)
class TaskRow:
    """One stream's decoding of a real prompt, with speculation and without."""

    task: str
    prompt: int
    gen: int
    decode_tps: float
    plain_decode_tps: float
    acceptance: float  # the share of the guesses checked that stood
    guessed: float  # the share of the answer's tokens that were guesses


def tasks() -> dict[str, str]:
    return tomli.loads(Path(__file__).with_name("tasks.toml").read_text(encoding="utf-8"))


def measure_task(llm: LLM, task: str, text: str, repeat: int) -> TaskRow:
    prompter = llm.prompter
    prompt = (
        prompter.of_chat(Chat([Turn("user", text)]))
        if llm.tokenizer.template
        else prompter.of_text(text)
    )

    def answer(seed: int, speculates: bool) -> Request:
        events: SimpleQueue[ReplyDelta | Exception] = SimpleQueue()
        request = llm.request(prompt, Options(_TASK_TOKENS, seed=seed), events.put)
        request.speculates = speculates
        llm.engine.submit(request)
        while not isinstance(event := events.get(), Exception):
            if event.finish:
                return request
        raise event

    def decoded(requests: Sequence[Request]) -> tuple[int, float]:
        count = sum(len(r.tokens) - len(r.prompt) - 1 for r in requests)
        return count, count / max(sum(r.last_drawn - r.first_drawn for r in requests), 1e-9)

    plain, fast = zip(*((answer(n, False), answer(n, True)) for n in range(repeat)), strict=True)
    (count, speed), stood = decoded(fast), sum(request.accepted for request in fast)
    shares = stood / max(1, sum(request.drafted for request in fast)), stood / max(1, count)
    return TaskRow(task, len(prompt.ids), round(count / repeat), speed, decoded(plain)[1], *shares)


def _run_once(llm: LLM, case: Case, rng: random.Random) -> tuple[float, float]:
    """All streams reach the depth, then all prefill, then all decode: phases never overlap."""
    plan, engine = llm.plan, llm.engine
    failures: list[Exception] = []

    def deliver(event: int | Exception) -> bool:
        if isinstance(event, Exception):
            failures.append(event)
        return True

    requests = [
        Request(
            rng.choices(range(plan.model.vocab_size), k=case.depth + case.prompt),
            case.gen + 1,
            plan.serving.sampling,
            rng,
            deliver,
            reuse=False,
            speculates=False,
            pause_at=0,
        )
        for _ in range(case.streams)
    ]
    times = []
    try:
        for request in requests:
            engine.submit(request)
        for goal in (case.depth, case.depth + case.prompt, case.context - 1):
            engine.run_until(requests, goal)
            times.append(time.perf_counter())
    finally:
        for request in requests:
            request.ended = True
    if failures:
        raise failures[0]
    reached, prefilled, decoded = times
    return (
        case.streams * case.prompt / (prefilled - reached),
        case.streams * case.gen / (decoded - prefilled),
    )
