"""Hands a step's results to the requests: verifies draft tokens, and calls the callbacks."""

import time
from contextlib import suppress

import numpy as np

from llmdeploy.engine.scheduler import Batch, Scheduler
from llmdeploy.engine.sequence import SequenceState
from llmdeploy.errors import LlmdeployError
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.progress import log
from llmdeploy.runner.sampling_metadata import NAN_TOKEN
from pallas_kernels.heads import CACHE_TYPES


class OutputProcessor:
    def __init__(self, plan: ModelPlan, scheduler: Scheduler) -> None:
        self._plan = plan
        self._scheduler = scheduler

    def process_step(self, batch: Batch, sampled: list[int], logits: np.ndarray | None) -> None:
        """`sampled` has a token for each row. `logits` is needed only if a request wants them."""
        first_row = 0
        for sequence, chunk in batch:
            on_logits = sequence.request.on_logits
            draft_tokens = chunk.draft_tokens
            sequence.output.num_draft_tokens += len(draft_tokens)
            for index in range(chunk.logit_rows):
                token = sampled[first_row + index]
                if on_logits and logits is not None and not sequence.has_ended:
                    on_logits(logits[first_row + index])
                if token == NAN_TOKEN:
                    self._fail_on_nan(sequence)
                if not sequence.has_ended:
                    _append_token(sequence, token)
                # The next row is valid only if the model sampled the very token that was drafted.
                is_accepted = index < len(draft_tokens) and token == draft_tokens[index]
                if not is_accepted or sequence.has_ended:
                    break
                sequence.output.num_accepted_tokens += 1
                self._scheduler.accept_draft_token(sequence)
            first_row += chunk.logit_rows

    def process_prompt_logits(self, sequence: SequenceState, logits: np.ndarray) -> None:
        sequence.output.prompt_logits.append(logits)
        if not np.isfinite(logits).all():
            self._fail_on_nan(sequence)
        elif sequence.is_decoding and not sequence.has_ended:
            _call_on_token(sequence, 0)

    def fail_all(self, error: Exception) -> None:
        for sequence in (*self._scheduler.running, *self._scheduler.queue.waiting):
            _fail(sequence, error)

    def _fail_on_nan(self, sequence: SequenceState) -> None:
        """The kernels never clamp: whatever overflows becomes NaN, and shows up in the logits."""
        self._scheduler.exclude_from_prefix_cache(sequence)  # any of its pages may hold the NaN
        _fail(sequence, LlmdeployError(f"the model's logits are NaN: {_explain_nan(self._plan)}"))


def _append_token(sequence: SequenceState, token: int) -> None:
    if sequence.grammar and (error := sequence.grammar.accept_token(token)):
        _fail(sequence, error)
        return
    sequence.tokens.append(token)
    output = sequence.output
    output.tokens.append(token)
    output.last_token_time = time.perf_counter()
    if not output.first_token_time:
        output.first_token_time = output.last_token_time
    _call_on_token(sequence, token)
    if sequence.thinking:  # only after the callback has read the token is it known what it meant
        sequence.grammar = sequence.thinking.constrain_next_token(sequence.grammar)


def _call_on_token(sequence: SequenceState, token: int) -> None:
    try:
        if not sequence.request.on_token(token):
            sequence.output.finished = True
    except Exception as error:  # it fails this request, and must not stop the others
        log.error("A reply could not be read", exc_info=True)
        _fail(sequence, LlmdeployError(f"the reply could not be read: {error!r:.200}"))


def _fail(sequence: SequenceState, error: Exception) -> None:
    if sequence.has_ended:
        return
    with suppress(Exception):  # a broken callback must not stop the other requests
        sequence.request.on_error(error)
    sequence.output.finished = True


def _explain_nan(plan: ModelPlan) -> str:
    cache = CACHE_TYPES[plan.capacity.cache_type]
    if plan.kernels.family == "pallas":
        return (
            "unless the model file is damaged, a value overflowed the float16 that the pallas "
            "kernels multiply in. Set kernels to gemm, and quantization.kv_cache to bf16 or f32"
        )
    if cache.name in ("bf16", "f32"):
        return "a weight is not finite, or an activation passed float32's range"
    return (
        f"unless the model file is damaged, a value overflowed the {cache.name} KV cache, "
        f"which holds up to {cache.max_magnitude:,.0f}. Set quantization.kv_cache to bf16 or f32"
    )
