"""A guess, and the record of how often guesses of its kind have stood."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from llmdeploy.engine.request import Request

_MEMORY, _TRUST = 0.97, 4.0  # how slowly a record fades; how many trials its prior is worth


class DraftToken(NamedTuple):
    token: int
    kind: int  # the drafter's own grade of confidence


Drafts = Mapping[Request, Sequence[DraftToken]]


class Drafter(Protocol):
    free: bool  # whether guessing costs next to nothing

    def prior(self, kind: int | None) -> float:
        """The chance of a guess before anything has been seen. None: of any guess."""

    def backlog(self, request: Request) -> int:
        """Tokens that it must read before it can guess."""

    def draft(self, lengths: Mapping[Request, int], go_on: Callable[[Drafts], bool]) -> Drafts:
        """Up to so many guesses for each. A costly drafter asks `go_on` after each round."""


class Record:
    def __init__(self, prior: Callable[[int | None], float]) -> None:
        self._prior = prior
        self._stood: dict[int | None, float] = defaultdict(float)
        self._tried: dict[int | None, float] = defaultdict(float)
        self._expected = 0.0  # to stand, by the priors

    def chance(self, kind: int | None) -> float:
        """Bad luck with some kinds lowers the priors of those that are seldom tried."""
        prior = self._prior(kind) * min(1, (self._stood[None] + 0.5) / (self._expected + 0.5))
        return (self._stood[kind] + _TRUST * prior) / (self._tried[kind] + _TRUST)

    def add(self, kind: int, stood: bool) -> None:
        self._expected = self._expected * _MEMORY + self._prior(kind)
        for key in (kind, None):
            self._stood[key] = self._stood[key] * _MEMORY + stood
            self._tried[key] = self._tried[key] * _MEMORY + 1
