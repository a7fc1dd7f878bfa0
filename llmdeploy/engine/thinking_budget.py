"""Ends a model's reasoning once it has used its budget of tokens. Imports no JAX."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from llmdeploy.engine.request import Request
from llmdeploy.errors import InputError
from llmdeploy.text.grammar import Constraint, allows


class ForcedTokens:
    """Allows only the given tokens, in order, and then leaves the answer to its grammar, if any.

    It checks no drafts.
    """

    def __init__(self, tokens: Sequence[int], grammar: Constraint | None) -> None:
        self.remaining, self.grammar = list(tokens), grammar

    def fill(self, masks: np.ndarray, draft: Sequence[int]) -> None:
        if self.grammar:
            self.grammar.fill(masks, draft)
        # A grammar may first need the rest of a character.
        if self.remaining and allows(masks[0], token := self.remaining[0]):
            masks[0] = 0
            masks.view(np.uint32)[0, token // 32] = 1 << token % 32

    def accept(self, token: int) -> InputError | None:
        if self.remaining[:1] == [token]:
            del self.remaining[0]
        return self.grammar.accept(token) if self.grammar else None


class ThinkingBudget:
    """Masks are only made once the budget is spent, so until then it costs nothing."""

    def __init__(self, tokens: int, ending: Sequence[int], drafts: int) -> None:
        """`ending` closes a thought. A step may accept as many as `drafts` further tokens."""
        self._left, self._ending, self._drafts = tokens, ending, drafts
        self._thought = False  # whether it has begun to

    def before_token(self, request: Request, thinking: bool) -> None:
        if isinstance(forced := request.grammar, ForcedTokens):
            if forced.remaining:
                return
            request.grammar = forced.grammar
        # Near the end, a draft could carry the thought past its budget.
        request.speculates = self._left > self._drafts + 1 or self._thought and not thinking
        self._thought |= thinking
        if thinking and self._left <= 0:
            request.grammar = ForcedTokens(self._ending, request.grammar)
        elif thinking:
            self._left -= 1
