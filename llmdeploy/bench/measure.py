"""Times the model as `apply` would run it, including the scheduler and sampling.

A case times prefill and decode on random tokens. A task times speculation on a real prompt. The
fields of `Row` and `TaskRow` are the keys of `bench --json`.
"""

import random
import statistics
import time
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from llmdeploy.engine.request import Request, RequestOutput
from llmdeploy.errors import InputError
from llmdeploy.llm.api import LLM, read_deltas
from llmdeploy.llm.options import Options
from llmdeploy.planner.occupancy import plan_here
from llmdeploy.planner.speed import StepCosts
from llmdeploy.plans.plan import Plan
from llmdeploy.spec.loading import LoadedRecipe
from llmdeploy.spec.recipe import MAX_PARALLEL
from llmdeploy.text.chat import Chat, ChatMessage
from llmdeploy.text.detokenizer import ReplyDelta
from llmdeploy.text.prompt_processor import Prompt
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.heads import PAGE_SIZE

_TASK_CONTEXT = 1024
_TASK_MAX_TOKENS = 200


@dataclass(frozen=True)
class Case:
    """Each of `streams` requests has `depth` tokens cached, prefills `prompt`, decodes `gen`."""

    prompt: int
    gen: int
    depth: int
    streams: int

    @property
    def context(self) -> int:
        return self.depth + self.prompt + self.gen + 1  # the prefill samples a token too


@dataclass(frozen=True)
class Row(Case):
    """Speeds are medians, over all streams together. A spread is the standard deviation."""

    prefill_tps: float
    prefill_spread: float
    decode_tps: float
    decode_spread: float
    decode_gbps: float
    prefill_roofline: float  # the speed as a share of what the profile's figures allow
    decode_roofline: float
    predicted_prefill_tps: float
    predicted_decode_tps: float


@dataclass(frozen=True)
class TaskRow:
    """The decode speed of one stream on a real prompt, with speculation and without."""

    task: str
    prompt: int
    gen: int
    decode_tps: float
    plain_decode_tps: float
    acceptance: float  # the share of the verified draft tokens that were accepted
    guessed: float  # the share of the answer's tokens that were accepted draft tokens


class _Speeds(NamedTuple):
    prefill_tps: float
    decode_tps: float


def plan_for_cases(loaded: LoadedRecipe, cases: Sequence[Case]) -> Plan:
    """Plans the recipe. Sizes that the recipe leaves unstated are chosen to fit every case."""
    serving = loaded.recipe.serving
    min_context = _TASK_CONTEXT if serving.speculative else 0
    context = serving.context or max(min_context, *(case.context for case in cases))
    parallel = serving.parallel or max(case.streams for case in cases)
    if parallel > MAX_PARALLEL:
        raise InputError(f"--streams is limited to {MAX_PARALLEL}")
    cache_tokens = serving.cache_tokens
    if not cache_tokens and not serving.context:
        cache_tokens = max(max(map(_num_pages, cases)) * PAGE_SIZE, context)

    sizes = {
        "host_cache_tokens": 0,
        "context": context,
        "parallel": parallel,
        "cache_tokens": cache_tokens,
    }
    recipe = loaded.recipe.model_copy(update={"serving": serving.model_copy(update=sizes)})
    plan = plan_here(replace(loaded, recipe=recipe))
    if problem := plan.model.generation_problem:
        raise InputError(f"bench times prefill and decoding, and {plan.name} {problem}")
    for case in cases:
        fits_cache = _num_pages(case) <= plan.capacity.pool_pages
        if case.context > context or case.streams > parallel or not fits_cache:
            raise InputError(
                f"{case.streams} streams of {case.context} tokens do not fit the recipe's context "
                f"({context}), parallel ({parallel}) and cache_tokens "
                f"({plan.capacity.cache_tokens}); raise them with --set"
            )
    return plan


def _num_pages(case: Case) -> int:
    return case.streams * ceil_div(case.context, PAGE_SIZE)


def measure_case(llm: LLM, case: Case, repeat: int) -> Row:
    rng = random.Random(0)
    trials = [_time_case(llm, case, rng) for _ in range(repeat)]
    prefill_speeds = [trial.prefill_tps for trial in trials]
    decode_speeds = [trial.decode_tps for trial in trials]
    prefill_tps = statistics.median(prefill_speeds)
    decode_tps = statistics.median(decode_speeds)

    ideal_costs = StepCosts(llm.plan, ideal=True)
    roofline = ideal_costs.speed(**vars(case))
    predicted = StepCosts(llm.plan).speed(**vars(case))
    mean_depth = case.depth + case.prompt + case.gen / 2
    bytes_per_step = ideal_costs.bytes_read(case.streams, mean_depth)
    return Row(
        **vars(case),
        prefill_tps=prefill_tps,
        prefill_spread=statistics.pstdev(prefill_speeds),
        decode_tps=decode_tps,
        decode_spread=statistics.pstdev(decode_speeds),
        decode_gbps=bytes_per_step * decode_tps / case.streams / 1e9,
        prefill_roofline=prefill_tps / roofline.prefill_tps,
        decode_roofline=decode_tps / roofline.decode_tps,
        predicted_prefill_tps=predicted.prefill_tps,
        predicted_decode_tps=predicted.decode_tps,
    )


def _time_case(llm: LLM, case: Case, rng: random.Random) -> _Speeds:
    """All streams reach the depth, then all prefill, then all decode, so phases never overlap."""
    failures: list[Exception] = []
    requests = [
        Request(
            prompt=rng.choices(range(llm.plan.model.vocab_size), k=case.depth + case.prompt),
            max_tokens=case.gen + 1,
            sampling=llm.plan.serving.sampling,
            seed=rng.getrandbits(64),
            use_prefix_cache=False,
            speculate=False,
            start_paused=True,
            on_token=lambda _: True,
            on_error=failures.append,
        )
        for _ in range(case.streams)
    ]

    def seconds_until(position: int) -> float:
        start = time.perf_counter()
        llm.engine.run_until(requests, position)
        return time.perf_counter() - start

    try:
        for request in requests:
            llm.engine.submit(request)
        llm.engine.run_until(requests, case.depth)
        prefill_seconds = seconds_until(case.depth + case.prompt)
        decode_seconds = seconds_until(case.depth + case.prompt + case.gen)
    finally:
        for request in requests:
            request.cancel()
    if failures:
        raise failures[0]
    return _Speeds(
        prefill_tps=case.streams * case.prompt / prefill_seconds,
        decode_tps=case.streams * case.gen / decode_seconds,
    )


def load_tasks() -> dict[str, str]:
    """Returns each task's prompt, by the task's name."""
    return tomllib.loads(Path(__file__).with_name("tasks.toml").read_text(encoding="utf-8"))


def measure_task(llm: LLM, task: str, text: str, repeat: int) -> TaskRow:
    if llm.tokenizer.chat_template:
        prompt = llm.prompt_processor.encode_chat(Chat([ChatMessage("user", text)]))
    else:
        prompt = llm.prompt_processor.encode_text(text)
    plain = []
    speculative = []
    for seed in range(repeat):
        plain.append(_generate(llm, prompt, seed=seed, speculate=False))
        speculative.append(_generate(llm, prompt, seed=seed, speculate=True))

    num_decoded = _num_decoded(speculative)
    num_drafted = sum(output.num_draft_tokens for output in speculative)
    num_accepted = sum(output.num_accepted_tokens for output in speculative)
    return TaskRow(
        task=task,
        prompt=len(prompt.ids),
        gen=round(num_decoded / repeat),
        decode_tps=_decode_tps(speculative),
        plain_decode_tps=_decode_tps(plain),
        acceptance=num_accepted / max(1, num_drafted),
        guessed=num_accepted / max(1, num_decoded),
    )


def _generate(llm: LLM, prompt: Prompt, *, seed: int, speculate: bool) -> RequestOutput:
    events: SimpleQueue[ReplyDelta | Exception] = SimpleQueue()
    options = Options(max_tokens=_TASK_MAX_TOKENS, seed=seed)
    request = replace(llm.make_request(prompt, options, events.put), speculate=speculate)
    llm.engine.submit(request)
    for _ in read_deltas(events):
        pass
    return request.output


def _num_decoded(outputs: Sequence[RequestOutput]) -> int:
    return sum(len(output.tokens) - 1 for output in outputs)  # the first comes from the prefill


def _decode_tps(outputs: Sequence[RequestOutput]) -> float:
    seconds = sum(output.last_token_time - output.first_token_time for output in outputs)
    return _num_decoded(outputs) / seconds if seconds else 0.0
