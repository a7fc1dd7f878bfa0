"""Decides which tokens go into each step. Holds no tensors, and imports no JAX."""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from llmdeploy.engine.batch import LAST_SAMPLED, Run
from llmdeploy.planner.plan import Capacity
from llmdeploy.spec.recipe import Sampling
from pallas_kernels.heads import PAGE


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    rng: random.Random
    # Called on the engine's thread with each token, or with a failure. Returns whether to go on.
    deliver: Callable[[int | Exception], bool]
    logits: list[np.ndarray] | None = None  # if a list, it receives the prompt's logits instead
    ended: bool = False  # any thread may set this
    pause_at: int = sys.maxsize  # no position from here on is run; for timing phases apart
    scheduled: int = 0  # positions that have been given to a step
    slot: int = -1
    pages: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))

    @property
    def positions(self) -> int:
        """The last token drawn is never run."""
        return len(self.prompt) + self.max_tokens - 1

    @property
    def runnable(self) -> int:
        return min(self.positions, self.pause_at) - self.scheduled


@dataclass(frozen=True)
class Entry:
    request: Request
    run: Run
    samples: bool  # false while the prompt goes on


class Scheduler:
    """First come, first served. A request starts once all the pages that it may need are free."""

    def __init__(self, capacity: Capacity) -> None:
        self._budget = capacity.steps[-1].tokens
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.free_slots = list(range(capacity.parallel))
        self.free_pages = list(range(capacity.pool_pages))

    def admit(self) -> None:
        for request in [request for request in self.running if request.ended]:
            self.running.remove(request)
            self.free_slots.append(request.slot)
            self.free_pages[:0] = request.pages.tolist()
        while self.waiting:
            request = self.waiting[0]
            needed = -(-request.positions // PAGE)
            if not request.ended:
                if not self.free_slots or needed > len(self.free_pages):
                    return
                request.slot = self.free_slots.pop()
                request.pages = np.array(self.free_pages[:needed])
                del self.free_pages[:needed]
                self.running.append(request)
            self.waiting.popleft()

    def next_step(self) -> list[Entry]:
        """One token of every request that is decoding, then as much of the prompts as fits."""
        entries, budget = [], self._budget
        unfinished = (r for r in self.running if r.runnable and r.logits is None)
        for request in sorted(unfinished, key=lambda r: r.scheduled < len(r.prompt)):
            if budget:
                entries.append(self.advance(request, budget))
                budget -= len(entries[-1].run.tokens)
        return entries

    def advance(self, request: Request, most: int) -> Entry:
        start = request.scheduled
        tokens = request.prompt[start : start + min(most, request.runnable)] or [LAST_SAMPLED]
        request.scheduled += len(tokens)
        samples = request.scheduled >= len(request.prompt)
        # One draw for each token, however the prompt was cut, so that a seed repeats.
        uniform = request.rng.random() if samples else 0.0
        run = Run(tokens, start, request.slot, request.pages, request.sampling, uniform)
        return Entry(request, run, samples)
