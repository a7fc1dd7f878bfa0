"""The engine of a model that generates text.

In each step the scheduler picks a batch, the runner computes its logits, the sampler picks tokens,
and the output processor hands them to the requests. With async scheduling, a step is launched
before the tokens of the previous one are read, so that the device never waits for the host.
"""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from llmdeploy.engine.image_queue import ImageQueue
from llmdeploy.engine.kv_cache_manager import KVCacheManager
from llmdeploy.engine.loop import EngineLoop
from llmdeploy.engine.output_processor import OutputProcessor
from llmdeploy.engine.request import Request
from llmdeploy.engine.sampling_metadata import build_grammar_masks, build_sampling_metadata
from llmdeploy.engine.scheduler import Batch, Scheduler
from llmdeploy.engine.sequence import SequenceState
from llmdeploy.engine.speculation.speculator import make_speculator
from llmdeploy.engine.step_budget import StepBudget
from llmdeploy.errors import LlmdeployError
from llmdeploy.planner.speed import StepCosts
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.spec.machine import usable_threads
lazy from llmdeploy.runner.startup import LoadedModel


@dataclass(frozen=True)
class _StepInFlight:
    """A step whose tokens the host has not read yet. Its arrays are on the device."""

    batch: Batch
    sampled_tokens: Any
    logits: Any  # None unless a request has `on_logits`


def make_scheduler(plan: ModelPlan) -> Scheduler:
    kv_cache = KVCacheManager(
        plan.capacity,
        rollback_limit=plan.model.rollback_limit,
        checkpoint_pages=plan.checkpoint_pages,
    )
    costs = StepCosts(plan)

    def predict(num_tokens: int, num_sequences: int, depth: int) -> float:
        return sum(costs.seconds(num_tokens, num_sequences, depth).values())

    capacity = plan.capacity
    budget = StepBudget(predict, capacity.steps[-1].tokens, has_one_slot=capacity.parallel == 1)
    return Scheduler(capacity, kv_cache, budget)


class Engine(EngineLoop):
    """Generates text."""

    def __init__(self, loaded: LoadedModel) -> None:
        plan = loaded.plan
        assert loaded.sampler
        self._sampler = loaded.sampler
        self.scheduler = make_scheduler(plan)
        self.speculator = make_speculator(loaded)
        self.image_queue = ImageQueue(loaded.image_encoder) if loaded.image_encoder else None
        self._output_processor = OutputProcessor(plan, self.scheduler)
        self._in_flight: _StepInFlight | None = None
        self._mask_thread = ThreadPoolExecutor(1, "llmdeploy-grammars")
        kernel_threads = plan.cpu_kernels.decode_threads or plan.cpu_kernels.threads
        self._has_spare_core = usable_threads() > kernel_threads
        super().__init__(loaded)

    def submit(self, request: Request) -> None:
        sequence = SequenceState(request)
        with self._state_changed:
            if self.failure:
                raise self.failure
            self.scheduler.queue.add(sequence)
            self._state_changed.notify_all()

    def run_until(self, requests: Sequence[Request], position: int) -> None:
        """Lets paused requests go on to `position`, and waits until the engine is idle."""
        with self._state_changed:
            self.scheduler.queue.pause_at(set(requests), position)
            self._is_idle = False
            self._state_changed.notify_all()
            self._state_changed.wait_for(lambda: self._is_idle or self.failure)
            if self.failure:
                raise self.failure

    def _has_work(self) -> bool:
        scheduler = self.scheduler
        scheduler.queue.update()
        if self._in_flight or scheduler.kv_cache.pending_copies:
            return True
        return any(sequence.num_runnable_tokens for sequence in scheduler.running)

    def _fail_all(self, failure: LlmdeployError) -> None:
        self._mask_thread.shutdown()
        self._output_processor.fail_all(failure)

    def _step(self) -> None:
        scheduler = self.scheduler
        self._make_pending_copies()
        for sequence in scheduler.running:
            if sequence.request.return_prompt_logits:
                self._run_prompt_logits_step(sequence)
        if self.image_queue:
            self.image_queue.advance(scheduler.running)

        start_time = time.perf_counter()
        if not self._try_speculative_step():
            run_ahead = self.runner.plan.async_scheduling
            self._launch(scheduler.schedule({}), run_ahead=run_ahead)
            if not run_ahead:  # otherwise, this has waited for the step before
                scheduler.record_step_time(time.perf_counter() - start_time)
        if self.speculator:
            self.speculator.add_exploration_credit(time.perf_counter() - start_time)

    def _make_pending_copies(self) -> None:
        copies = self.scheduler.kv_cache.pending_copies
        for copy in copies:
            self.runner.copy(copy)
        copies.clear()

    def _allocate_draft_pages(self, sequence: SequenceState, num_draft_tokens: int) -> int:
        num_draft_tokens = self.scheduler.allocate_draft_pages(sequence, num_draft_tokens)
        self._make_pending_copies()  # what the pages held may be on its way to the host cache
        return num_draft_tokens

    def _try_speculative_step(self) -> bool:
        """Returns False if an ordinary step is due: for prefill, or because no draft would pay."""
        speculator = self.speculator
        if not speculator:
            return False
        sequences = [
            sequence for sequence in self.scheduler.running if sequence.num_runnable_tokens
        ]
        if not sequences or not all(sequence.is_decoding for sequence in sequences):
            return False
        if self._in_flight:
            # A draft continues from the latest tokens, so drafting means waiting for them.
            if not speculator.wants_to_draft(sequences):
                return False
            self._finish_step_in_flight()
            return True  # some sequences may have ended, so the loop starts over

        drafts = speculator.propose(sequences, self._allocate_draft_pages)
        num_draft_tokens = sum(map(len, drafts.values()))
        start_time = time.perf_counter()
        run_ahead = (
            self.runner.plan.async_scheduling
            and not num_draft_tokens
            and not speculator.wants_to_draft(sequences)
        )
        self._launch(self.scheduler.schedule(drafts), run_ahead=run_ahead)
        if not run_ahead:
            speculator.record_step(
                sequences,
                num_draft_tokens=num_draft_tokens,
                num_accepted=sum(sequence.last_num_accepted for sequence in sequences),
                seconds=time.perf_counter() - start_time,
            )
        return True

    def _launch(self, batch: Batch, *, run_ahead: bool) -> None:
        """Runs a batch. With `run_ahead`, its tokens are read only after the next launch."""
        runner = self.runner
        if not batch:
            runner.peers.heartbeat()  # encoding an image can take longer than the other hosts wait
            self._finish_step_in_flight()
            return
        chunks = [chunk for _, chunk in batch]
        shape = runner.shape_for(chunks)
        num_rows = shape.logit_rows
        vocab_size = runner.plan.model.vocab_size

        # Without async scheduling the forward pass blocks this thread, so another thread computes
        # the masks meanwhile. With no core to spare, that costs more than computing them after it.
        pending_masks = None
        can_overlap = self._has_spare_core and not run_ahead
        if can_overlap and any(sequence.grammar for sequence, _ in batch):
            pending_masks = self._mask_thread.submit(
                build_grammar_masks, batch, num_rows, vocab_size
            )

        previous_tokens = self._in_flight.sampled_tokens if self._in_flight else None
        logits = runner.forward(shape, chunks, previous_tokens)
        self._finish_step_in_flight()  # masks and penalties depend on the previous step's tokens
        self.scheduler.cache_launched()

        if pending_masks:
            masks = pending_masks.result()
        else:
            masks = build_grammar_masks(batch, num_rows, vocab_size)
        tokens = self._sampler(logits, build_sampling_metadata(batch, num_rows, masks))
        needs_logits = any(sequence.request.on_logits for sequence, _ in batch)
        self._in_flight = _StepInFlight(batch, tokens, logits if needs_logits else None)
        if not run_ahead:
            self._finish_step_in_flight()

    def _finish_step_in_flight(self) -> None:
        """Waits for the tokens of the step that was launched last, and hands them out."""
        step = self._in_flight
        if step is None:
            return
        self._in_flight = None
        tokens = np.asarray(step.sampled_tokens).tolist()
        logits = None if step.logits is None else np.asarray(step.logits)
        self._output_processor.process_step(step.batch, tokens, logits)

    def _run_prompt_logits_step(self, sequence: SequenceState) -> None:
        """Runs the next chunk of a prompt alone, in a step that gives the logits of every token."""
        shape = self.runner.plan.all_logits_shape
        chunk = self.scheduler.schedule_prefill(sequence, shape.logit_rows)
        logits = self.runner.forward(shape, [replace(chunk, logit_rows=chunk.num_tokens)])
        self._output_processor.process_prompt_logits(
            sequence, np.asarray(logits)[: chunk.num_tokens]
        )
