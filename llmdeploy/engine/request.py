"""One sequence to continue, and how far the engine has got with it. Imports no JAX."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from llmdeploy.engine.kv_cache_manager import Page
from llmdeploy.images.loading import PromptImage
from llmdeploy.spec.recipe import Sampling
from llmdeploy.text.grammar import Constraint


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    rng: random.Random
    # Called on the engine's thread with each token, or with a failure. Returns whether to go on.
    deliver: Callable[[int | Exception], bool]
    logits: list[np.ndarray] | None = None  # if a list, it receives the prompt's logits instead
    observe: Callable[[np.ndarray], None] | None = None  # gets the logits before each token
    grammar: Constraint | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    images: Sequence[PromptImage] = ()
    reuse: bool = True  # whether it may use the prefix cache, and add to it
    cache_scope: bytes = b""  # it shares cached tokens only with requests of the same scope
    speculates: bool = True
    ended: bool = False  # any thread may set this
    pause_at: int = sys.maxsize  # no position from here on is run; for timing phases apart

    tokens: list[int] = field(init=False)  # the prompt, then each token that has been drawn
    scheduled: int = 0  # positions that have been given to a step, and are no mere draft
    cached: int = 0  # of the prompt's tokens
    started: float = 0.0  # when it got its slot
    first_drawn: float = 0.0
    last_drawn: float = 0.0
    drafted: int = 0
    accepted: int = 0  # of those
    last_accepted: int = 0  # of its last step's draft
    last_rejected: int = 0
    slot: int = -1
    pages: list[Page] = field(default_factory=list)
    row: int = 0  # of the last step's draws that holds its next token
    snapshots: list[int] = field(default_factory=list)  # positions at which to take one
    embeddings: np.ndarray | None = None  # of `picture`, once it has been encoded
    _uniforms: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)

    @property
    def positions(self) -> int:
        """The last token drawn is never run."""
        return len(self.prompt) + self.max_tokens - 1

    @property
    def runnable(self) -> int:
        return min(self.positions, self.pause_at) - self.scheduled

    @property
    def decoding(self) -> bool:
        return self.scheduled >= len(self.prompt)

    @property
    def picture(self) -> PromptImage | None:
        """The one that its next token belongs to."""
        return next((p for p in self.images if p.start <= self.scheduled < p.end), None)

    @property
    def awaits_picture(self) -> bool:
        return self.embeddings is None and self.picture is not None

    def shift(self, position: int) -> int:
        """See `SequenceChunk`."""
        passed = (picture for picture in self.images if picture.end <= position)
        return sum(max(p.columns, p.rows) - p.columns * p.rows for p in passed)

    def uniform(self, position: int) -> float:
        """One for each token drawn, however the steps were cut, so that a seed repeats."""
        index = position - len(self.prompt)
        self._uniforms += [self.rng.random() for _ in range(len(self._uniforms), index + 1)]
        return self._uniforms[index]
