"""The thread that runs steps for as long as there are requests."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any

import numpy as np

from llmdeploy.engine.program import Program
from llmdeploy.engine.sampling import NOT_A_NUMBER
from llmdeploy.engine.scheduler import Entry, Request, Scheduler
from llmdeploy.errors import LlmdeployError


class Engine:
    def __init__(self, program: Program) -> None:
        self.program, self.scheduler = program, Scheduler(program.plan.capacity)
        self.failure: LlmdeployError | None = None  # why it takes no more requests
        self._launched: deque[tuple[list[Entry], Any]] = deque()
        self._changed = threading.Condition()
        self._idle = False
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

    def close(self) -> None:
        self._fail(LlmdeployError("the model has been closed"))
        self._thread.join()

    def _fail(self, failure: LlmdeployError) -> None:
        with self._changed:
            self.failure = self.failure or failure
            self._changed.notify_all()

    def _serve(self) -> None:
        try:
            while self._wait_for_work():
                self._step()
        except Exception as error:  # the cache was donated to the step that failed, so it is gone
            self._fail(LlmdeployError(f"the model failed: {error}"))
        for request in (*self.scheduler.running, *self.scheduler.waiting):
            _deliver(request, self.failure or LlmdeployError())

    def _wait_for_work(self) -> bool:
        with self._changed:
            self.scheduler.admit()
            while not (
                self.failure or self._launched or any(r.runnable for r in self.scheduler.running)
            ):
                self._idle = True
                self._changed.notify_all()
                self._changed.wait()
                self.scheduler.admit()
            return not self.failure

    def _step(self) -> None:
        for request in self.scheduler.running:
            if request.logits is not None:
                entry = self.scheduler.advance(request, self.program.logit_rows)
                request.logits.append(self.program.logits(entry.run))
                if entry.samples:
                    _deliver(request, 0)
        if entries := self.scheduler.next_step():
            self._launched.append((entries, self.program.launch([entry.run for entry in entries])))
        # The device feeds itself each token that it draws, so one step can stay ahead of the host.
        ahead = 1 if entries and self.program.runs_ahead else 0
        while len(self._launched) > ahead:
            entries, drawn = self._launched.popleft()
            for entry, token in zip(entries, np.asarray(drawn).tolist(), strict=False):
                if entry.samples:
                    broken = token == NOT_A_NUMBER
                    _deliver(
                        entry.request,
                        LlmdeployError("the model's logits are NaN") if broken else token,
                    )


def _deliver(request: Request, event: int | Exception) -> None:
    if not request.ended:
        try:
            going_on = request.deliver(event) and not isinstance(event, Exception)
        except Exception:  # a listener that has gone must not stop the others
            going_on = False
        if not going_on:
            request.ended = True
