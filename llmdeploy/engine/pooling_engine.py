"""The engine of an embedding model or a reranker. Each text passes through it in one step."""

from concurrent.futures import InvalidStateError
from contextlib import suppress
from typing import Any

import numpy as np

from llmdeploy.engine.loop import EngineLoop
from llmdeploy.engine.pooling_queue import PackedStep, PoolingQueue, PoolingRequest
from llmdeploy.errors import LlmdeployError
from llmdeploy.planner.kernel_choice import largest_prefill_step
from llmdeploy.runner.batch import SequenceChunk
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.heads import PAGE_SIZE
lazy from llmdeploy.runner.startup import LoadedModel


class PoolingEngine(EngineLoop):
    def __init__(self, loaded: LoadedModel) -> None:
        plan = loaded.plan
        self._queue = PoolingQueue(plan.capacity.steps, largest_prefill_step(plan.kernels))
        self._unanswered: set[PoolingRequest] = set()
        self._in_flight: tuple[PackedStep, Any] | None = None  # with its result, on the device
        super().__init__(loaded)

    def submit(self, request: PoolingRequest) -> None:
        with self._state_changed:
            if self.failure:
                raise self.failure
            self._unanswered.add(request)
            request.future.add_done_callback(lambda _: self._unanswered.discard(request))
            self._queue.requests.append(request)
            self._state_changed.notify_all()

    def _has_work(self) -> bool:
        self._queue.drop_finished()
        return bool(self._queue.requests or self._in_flight)

    def _step(self) -> None:
        with self._state_changed:
            packed = self._queue.pack_step() if self._queue.requests else []
        launched = (packed, self._launch(packed)) if packed else None
        self._finish_step_in_flight()
        self._in_flight = launched
        if not self.runner.plan.async_scheduling:
            self._finish_step_in_flight()

    def _launch(self, packed: PackedStep) -> Any:
        """Nothing outlives a step, so each one hands out the pages and slots from the first on."""
        chunks = []
        first_page = 0
        for slot, (request, index) in enumerate(packed):
            text = request.texts[index]
            end_page = first_page + ceil_div(len(text.tokens), PAGE_SIZE)
            chunk = SequenceChunk(
                tokens=text.tokens,
                start_position=0,
                slot=slot,
                pages=range(first_page, end_page),
                second_text_start=text.second_text_start,
            )
            chunks.append(chunk)
            first_page = end_page
        return self.runner.forward(self.runner.shape_for(chunks), chunks)

    def _finish_step_in_flight(self) -> None:
        if self._in_flight is None:
            return
        packed, on_device = self._in_flight
        self._in_flight = None
        outputs = np.asarray(on_device)
        is_finite = np.isfinite(outputs).all(1)
        for row, (request, index) in enumerate(packed):
            request.outputs[index] = outputs[row]
            request.num_unfinished -= 1
            with suppress(InvalidStateError):  # it was cancelled, or has failed
                if not is_finite[row]:
                    request.future.set_exception(_not_finite_error(index))
                elif not request.num_unfinished:
                    request.future.set_result(request.outputs)

    def _fail_all(self, failure: LlmdeployError) -> None:
        for request in self._unanswered.copy():
            with suppress(InvalidStateError):
                request.future.set_exception(failure)


def _not_finite_error(index: int) -> LlmdeployError:
    return LlmdeployError(
        f"the result for text {index} is NaN: a weight is not finite, or a value passed the range "
        "of quantization.kv_cache"
    )
