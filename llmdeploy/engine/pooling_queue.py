"""Packs the texts of embedding and reranking requests into steps, one after another, unpadded."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from llmdeploy.plans.capacity import StepShape


class PooledText(NamedTuple):
    tokens: Sequence[int]
    second_text_start: int = 0  # as in `SequenceChunk`


class PoolingRequest:
    """`future` gives float32 [texts, output size]. Cancelling it drops the texts that wait."""

    def __init__(self, texts: Sequence[PooledText], output_size: int) -> None:
        self.texts = texts
        self.num_tokens = sum(len(text.tokens) for text in texts)
        self.future: Future[np.ndarray] = Future()
        self.outputs = np.empty((len(texts), output_size), np.float32)
        self.num_unfinished = len(texts)
        self.waiting = sorted(range(len(texts)), key=self.length_of)

    def length_of(self, index: int) -> int:
        return len(self.texts[index].tokens)

    def take_longest(self, max_tokens: int) -> int | None:
        """Removes the longest waiting text that fits, and returns its index."""
        num_fitting = bisect_right(self.waiting, max_tokens, key=self.length_of)
        return self.waiting.pop(num_fitting - 1) if num_fitting else None


PackedStep = list[tuple[PoolingRequest, int]]  # each text's request, and its index in that


class PoolingQueue:
    """Requests take turns to begin a step, so a short one never waits for all of a long one."""

    def __init__(self, steps: Sequence[StepShape], usual_tokens: int) -> None:
        """A step is larger than `usual_tokens` only if its first text is."""
        self._steps = steps
        self._usual_tokens = usual_tokens
        self.requests: deque[PoolingRequest] = deque()

    def drop_finished(self) -> None:
        self.requests = deque(
            request for request in self.requests if request.waiting and not request.future.done()
        )

    def pack_step(self) -> PackedStep:
        """The longest texts go first, which leaves the short ones to fill the gaps."""
        first = self.requests[0]
        tokens = max(self._usual_tokens, first.length_of(first.waiting[-1]))
        shape = next((step for step in self._steps if step.tokens >= tokens), self._steps[-1])
        room = shape.tokens
        packed: PackedStep = []
        turns = self.requests.copy()
        while turns and len(packed) < shape.sequences:
            request = turns.popleft()
            index = request.take_longest(room)
            if index is not None:
                packed.append((request, index))
                room -= request.length_of(index)
                turns.append(request)
        self.requests.rotate(-1)
        return packed
