"""The thread that runs steps for as long as there are requests."""

from __future__ import annotations

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from llmdeploy.engine.image_queue import ImageQueue
from llmdeploy.engine.request import Request
from llmdeploy.engine.scheduler import Entry, Scheduler
from llmdeploy.engine.speculation.speculator import Speculator
from llmdeploy.errors import LlmdeployError
from llmdeploy.plans.plan import ModelPlan
from llmdeploy.progress import log
from llmdeploy.runner.model_runner import ModelRunner
from llmdeploy.runner.sampler import Sampler
from llmdeploy.runner.sampling import NOT_A_NUMBER
from llmdeploy.spec.machine import usable_threads
from pallas_kernels.heads import CACHE_TYPES

_IDLE_SECONDS = 1.0


@dataclass(frozen=True)
class _Launched:
    entries: list[Entry]
    logits: Any  # None unless a request observes them
    drawn: jax.Array


class Engine:
    def __init__(
        self,
        runners: list[ModelRunner],
        drawing: Sampler,
        speculator: Speculator | None,
        seeing: ImageQueue | None,
    ) -> None:
        """The first program is the model's; any other serves it."""
        self.runners, self.speculator, runner = runners, speculator, runners[0]
        self.runner, self.drawing, network = runner, drawing, runner.plan
        self.scheduler = Scheduler(network.capacity, network.model.rollback_limit)
        self.seeing = seeing
        self.failure: LlmdeployError | None = None  # why it takes no more requests
        self._launched: _Launched | None = None
        self._changed = threading.Condition()
        self._idle = False
        self._masker = ThreadPoolExecutor(1, "llmdeploy-grammars")
        kernels = network.cpu_kernels
        self._spare_core = usable_threads() > (kernels.decode_threads or kernels.threads)
        self._thread = threading.Thread(target=self._serve, name="llmdeploy-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> None:
        with self._changed:
            if self.failure:
                raise self.failure
            self.scheduler.waiting.append(request)
            self._changed.notify_all()

    def run_until(self, requests: list[Request], position: int) -> None:
        """Lets paused requests go on to `position`, and waits until the engine is idle."""
        with self._changed:
            for request in requests:
                request.pause_at = position
            self._idle = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._idle or self.failure)
            if self.failure:
                raise self.failure

    def stop(self) -> None:
        self._fail(LlmdeployError("the model has been closed"))

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _fail(self, failure: LlmdeployError) -> None:
        with self._changed:
            self.failure = self.failure or failure
            self._changed.notify_all()

    def _serve(self) -> None:
        try:
            while self._wait_for_work():
                self._step()
            self.runner.peers.stop_followers()
        except LlmdeployError as error:
            self._fail(error)
        except Exception as error:  # the cache was donated to the step that failed, so it is gone
            self._fail(LlmdeployError(f"the model failed: {error}"))
        self._masker.shutdown()
        for request in (*self.scheduler.running, *self.scheduler.waiting):
            _deliver(request, self.failure or LlmdeployError())

    def _wait_for_work(self) -> bool:
        while True:
            with self._changed:
                self.scheduler.admit()
                if (
                    self.failure
                    or self._launched
                    or any(r.runnable for r in self.scheduler.running)
                ):
                    return not self.failure
                self._idle = True
                self._changed.notify_all()
                if self._changed.wait(_IDLE_SECONDS):
                    continue
            self.runner.peers.heartbeat()

    def _step(self) -> None:
        runner, scheduler = self.runner, self.scheduler
        while scheduler.copies:
            runner.copy(scheduler.copies.pop(0))
        for request in scheduler.running:
            if request.logits is not None:
                self._collect_logits(request, request.logits)
        if self.seeing:
            self.seeing.advance(scheduler.running)
        started = time.perf_counter()
        if not self._speculate():
            self._launch(scheduler.next_step({}), runner.plan.async_scheduling)
        if self.speculator:
            self.speculator.earn(time.perf_counter() - started)

    def _speculate(self) -> bool:
        """Runs a step with guesses, unless a prompt is waiting or none seems worth a check."""
        speculator, scheduler = self.speculator, self.scheduler
        requests = [request for request in scheduler.running if request.runnable]
        if not speculator or not requests or not all(request.decoding for request in requests):
            return False
        if self._launched:
            if not speculator.wants(requests):
                return False
            self._finish()
            return True  # some may have ended, so the next turn starts afresh
        drafts = speculator.propose(requests, scheduler.reserve)
        guesses, started = sum(map(len, drafts.values())), time.perf_counter()
        ahead = self.runner.plan.async_scheduling and not guesses and not speculator.wants(requests)
        self._launch(scheduler.next_step(drafts), ahead)
        if not ahead:
            stood = sum(request.last_accepted for request in requests)
            speculator.settle(requests, guesses, stood, time.perf_counter() - started)
        return True

    def _launch(self, entries: list[Entry], ahead: bool) -> None:
        """With `ahead`, the step's tokens are left for after the next one has been queued."""
        if not entries:
            self.runner.peers.heartbeat()  # an image can take longer than they would wait
            return self._finish()
        runner, scheduler = self.runner, self.scheduler
        runs = [entry.run for entry in entries]
        shape = runner.shape_for(runs)
        # A forward pass that is not merely queued keeps this thread, so another makes the masks.
        # Without a core to spare, that costs more than making them afterwards.
        constrained = (
            self._spare_core and not ahead and any(entry.request.grammar for entry in entries)
        )
        early = (
            self._masker.submit(self.drawing.masks, entries, shape.logit_rows)
            if constrained
            else None
        )
        logits = runner.forward(shape, runs, self._launched.drawn if self._launched else None)
        self._finish()
        scheduler.launched(entries)
        masks = early.result() if early else self.drawing.masks(entries, shape.logit_rows)
        observed = logits if any(entry.request.observe for entry in entries) else None
        self._launched = _Launched(entries, observed, self.drawing(logits, entries, masks))
        if not ahead:
            self._finish()

    def _collect_logits(self, request: Request, into: list[np.ndarray]) -> None:
        shape = self.runner.logit_shape
        run = self.scheduler.advance(request, shape.logit_rows).run
        into.append(
            np.asarray(self.runner.forward(shape, [replace(run, logit_rows=run.num_tokens)]))[
                : run.num_tokens
            ]
        )
        if not np.isfinite(into[-1]).all():
            self._fail_on_nan(request)
        elif request.decoding:
            _deliver(request, 0)

    def _fail_on_nan(self, request: Request) -> None:
        """Kernels never clamp: what overflows becomes NaN, and arrives here through the logits."""
        # Any of its pages may hold the NaN, so they get tokens that match no prompt.
        request.reuse = False
        for page in request.pages:
            page.tokens = [NOT_A_NUMBER] * len(page.tokens)
        cause = _cause_of_nan(self.runner.plan)
        _deliver(request, LlmdeployError(f"the model's logits are NaN: {cause}"))

    def _finish(self) -> None:
        """Waits for the last step's tokens, and hands them out."""
        if (step := self._launched) is None:
            return
        self._launched, row = None, 0
        drawn = np.asarray(step.drawn).tolist()
        for entry in step.entries:
            request, draft = entry.request, entry.draft
            request.drafted += len(draft)
            for i, token in enumerate(drawn[row : row + entry.run.logit_rows]):
                if request.observe and not request.ended:
                    request.observe(np.asarray(step.logits)[row + i])
                if token == NOT_A_NUMBER:
                    self._fail_on_nan(request)
                _accept(request, token)
                if request.ended or [token] != draft[i : i + 1]:
                    break
                request.scheduled += 1
                request.accepted += 1
                request.last_accepted, request.last_rejected = i + 1, len(draft) - i - 1
            row += entry.run.logit_rows


def _accept(request: Request, token: int) -> None:
    if request.ended:
        return
    if request.grammar and (refusal := request.grammar.accept(token)):
        return _deliver(request, refusal)
    request.tokens.append(token)
    request.last_drawn = time.perf_counter()
    request.first_drawn = request.first_drawn or request.last_drawn
    _deliver(request, token)


def _deliver(request: Request, event: int | Exception) -> None:
    if request.ended:
        return
    try:
        going_on = request.deliver(event) and not isinstance(event, Exception)
    except Exception as error:  # it fails this request, and must not stop the others
        going_on = False
        if not isinstance(event, Exception):
            log.error("A reply could not be read", exc_info=True)
            _deliver(request, LlmdeployError(f"the reply could not be read: {error!r:.200}"))
    if not going_on:
        request.ended = True


def _cause_of_nan(network: ModelPlan) -> str:
    cache = CACHE_TYPES[network.capacity.cache_type]
    if network.kernels.family == "pallas":
        return (
            "unless the model file is damaged, a value overflowed the float16 that the pallas "
            "kernels multiply in. Set kernels to gemm, and quantization.kv_cache to bf16 or f32"
        )
    if cache.name in ("bf16", "f32"):
        return "a weight is not finite, or an activation passed float32's range"
    return (
        f"unless the model file is damaged, a value overflowed the {cache.name} KV cache, "
        f"which holds up to {cache.largest:,.0f}. Set quantization.kv_cache to bf16 or f32"
    )
