"""Guesses that the text goes on as it did the last time that it ended like this."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import takewhile
from weakref import WeakKeyDictionary

import numpy as np

from llmdeploy.engine.request import Request
from llmdeploy.engine.speculation.guesses import Drafts, DraftToken

_LONGEST_MATCH = 24


class Ngram:
    """A guess's kind grows with the length of the match behind it."""

    free = True

    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[Request, np.ndarray] = WeakKeyDictionary()

    def prior(self, kind: int | None) -> float:
        return (0.25, 0.45, 0.6, 0.7, 0.8, 0.9, 0.95)[2 if kind is None else kind]

    def backlog(self, request: Request) -> int:
        return 0

    def draft(self, lengths: Mapping[Request, int], go_on: Callable[[Drafts], bool]) -> Drafts:
        return {request: self._continuation(request, most) for request, most in lengths.items()}

    def _continuation(self, request: Request, most: int) -> list[DraftToken]:
        known = self._texts.get(request, np.zeros(0, np.int64))
        text = self._texts[request] = np.append(
            known, np.array(request.tokens[len(known) :], np.int64)
        )
        ends, length = np.arange(len(text) - 1), 0
        while length < min(_LONGEST_MATCH, len(text)):
            longer = ends[(ends >= length) & (text[ends - length] == text[-1 - length])]
            if not len(longer):
                break
            ends, length = longer, length + 1
        if not length:
            return []
        following = np.resize(text[ends[-1] + 1 :][:most], most).tolist()  # a short loop repeats
        guesses = [DraftToken(token, _kind(length + i)) for i, token in enumerate(following)]
        return list(takewhile(lambda guess: guess.token >= 0, guesses))  # never part of an image


def _kind(length: int) -> int:
    return sum(length > bound for bound in (1, 2, 3, 5, 9, 19))
