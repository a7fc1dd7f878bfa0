"""Admission control: how many sequences the server holds, and how much host memory they take."""

import threading

from llmdeploy.images import image_memory
from llmdeploy.plans.plan import Plan
from llmdeploy.plans.sites import HOST
from llmdeploy.serve.http_errors import HttpError

_SMALL_PROMPT_BYTES = 512 << 10  # A request of this size is never refused for lack of memory.
_MIN_RESERVE_BYTES = 512 << 20
# Prompts may take this much of the plan's host reserve, and outputs as much again.
_FRACTION_OF_RESERVE = 1 / 6


class AdmissionController:
    """The server's limits, and the totals of what all requests hold.

    The event loop, the threads that prepare requests and the engine's thread all update the totals.
    """

    def __init__(self, plan: Plan) -> None:
        self.max_running = plan.capacity.parallel
        self.max_sequences = self.max_running + plan.serving.queue
        reserve = plan.memory[HOST].reserve
        if plan.projector:
            # Images have a budget of their own. A saved plan may have reserved less for them.
            reserve = max(reserve - image_memory.RESERVED_BYTES, min(reserve, _MIN_RESERVE_BYTES))
        self.max_prompt_bytes = int(reserve * _FRACTION_OF_RESERVE)
        self.max_output_bytes = self.max_prompt_bytes
        self.lock = threading.Lock()
        self.num_sequences = 0
        self.prompt_bytes = 0
        self.output_bytes = 0


class Reservation:
    """One request's share of the totals. Leaving its `with` block releases all of it."""

    def __init__(self, controller: AdmissionController) -> None:
        self._controller = controller
        self._num_sequences = 0
        self._prompt_bytes = 0
        self._output_bytes = 0
        self._closed = False  # Other threads may still call in afterwards, which must not count.

    def __enter__(self) -> Reservation:
        return self

    def __exit__(self, *exception: object) -> None:
        controller = self._controller
        with controller.lock:
            self._closed = True
            controller.num_sequences -= self._num_sequences
            controller.prompt_bytes -= self._prompt_bytes
            controller.output_bytes -= self._output_bytes

    def reserve_sequences(self, count: int) -> None:
        """Takes places in the queue. A request that is alone on the server is never refused."""
        controller = self._controller
        with controller.lock:
            total = controller.num_sequences
            is_alone = total <= self._num_sequences
            if not is_alone and total + count > controller.max_sequences:
                raise HttpError(429, f"the queue is full, with {total} requests; try again shortly")
            if not self._closed:
                self._num_sequences += count
                controller.num_sequences += count

    def release_sequence(self) -> None:
        """Frees a sequence's place as soon as it ends, whether or not its client has read it."""
        with self._controller.lock:
            if not self._closed:
                self._num_sequences -= 1
                self._controller.num_sequences -= 1

    def reserve_prompt_bytes(self, num_bytes: int) -> None:
        controller = self._controller
        limit = controller.max_prompt_bytes
        if num_bytes > limit:
            raise HttpError(
                400,
                f"this request needs {num_bytes >> 20} MiB of memory, and the limit is "
                f"{limit >> 20}; lower n, or send fewer texts or a smaller prompt or grammar",
            )
        with controller.lock:
            if num_bytes > _SMALL_PROMPT_BYTES and controller.prompt_bytes + num_bytes > limit:
                raise HttpError(429, "other requests fill the server's memory; try again shortly")
            if not self._closed:
                self._prompt_bytes += num_bytes
                controller.prompt_bytes += num_bytes

    def reserve_output_bytes(self, num_bytes: int) -> None:
        """Counts new output. Once outputs fill their memory, a request above its share fails."""
        controller = self._controller
        limit = controller.max_output_bytes
        with controller.lock:
            if not self._closed:
                self._output_bytes += num_bytes
                controller.output_bytes += num_bytes
            fair_share = limit / controller.max_running
            if controller.output_bytes > limit and self._output_bytes > fair_share:
                raise HttpError(
                    400,
                    f"the answers have passed the limit of {limit >> 20} MiB of memory; "
                    "lower n, max_tokens or logprobs",
                )
