"""How many requests the server holds, and how much memory they may take."""

from __future__ import annotations

import threading

from llmdeploy.images import image_memory
from llmdeploy.plans.plan import HOST, Plan
from llmdeploy.serve.bodies import Refusal

_SMALL_BYTES = 512 << 10  # such a request is never refused for memory
_LEAST_RESERVE = 512 << 20
_SHARE_OF_RESERVE = 1 / 6  # of the plan's, for prompts; and as much again for answers


class Admission:
    """Used from the event loop, the threads that prepare requests, and the engine's."""

    def __init__(self, plan: Plan) -> None:
        self.parallel = plan.capacity.parallel
        self.room = self.parallel + plan.serving.queue
        reserve = plan.memory[HOST].reserve
        if plan.projector:  # images have a budget of their own; older plans reserved less for them
            reserve = max(reserve - image_memory.RESERVED_BYTES, min(reserve, _LEAST_RESERVE))
        self.answer_limit = self.prompt_limit = int(reserve * _SHARE_OF_RESERVE)
        self.sequences = self.prompt_bytes = self.answer_bytes = 0
        self.lock = threading.Lock()


class Ticket:
    """What one request holds. Leaving its `with` block gives all of it back."""

    def __init__(self, admission: Admission) -> None:
        self._all = admission
        self._sequences = self._prompt_bytes = self._answer_bytes = 0
        self._closed = False

    def __enter__(self) -> Ticket:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._all.lock:
            self._closed = True
            self._all.sequences -= self._sequences
            self._all.prompt_bytes -= self._prompt_bytes
            self._all.answer_bytes -= self._answer_bytes

    def take_places(self, count: int) -> None:
        """Alone, a request is never refused."""
        with self._all.lock:
            held = self._all.sequences
            if held > self._sequences and held + count > self._all.room:
                raise Refusal(429, f"the queue is full, with {held} requests; try again shortly")
            if not self._closed:
                self._sequences += count
                self._all.sequences += count

    def free_place(self) -> None:
        """As soon as a sequence ends, whether or not its client has read it."""
        with self._all.lock:
            if not self._closed:
                self._sequences -= 1
                self._all.sequences -= 1

    def hold_prompt(self, size: int) -> None:
        limit = self._all.prompt_limit
        if size > limit:
            raise Refusal(
                400,
                f"this request needs {size >> 20} MiB of memory, and the limit is {limit >> 20}; "
                "lower n, or send a smaller prompt or grammar",
            )
        with self._all.lock:
            if size > _SMALL_BYTES and self._all.prompt_bytes + size > limit:
                raise Refusal(429, "other requests fill the server's memory; try again shortly")
            if not self._closed:
                self._prompt_bytes += size
                self._all.prompt_bytes += size

    def hold_answer(self, size: int) -> None:
        """When answers fill their memory, one that holds more than its share fails."""
        limit = self._all.answer_limit
        with self._all.lock:
            if not self._closed:
                self._answer_bytes += size
                self._all.answer_bytes += size
            if self._all.answer_bytes > limit and self._answer_bytes > limit / self._all.parallel:
                raise Refusal(
                    400,
                    f"the answers have passed the limit of {limit >> 20} MiB of memory; "
                    "lower n, max_tokens or logprobs",
                )
