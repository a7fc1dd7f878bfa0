"""Ends a model's reasoning once it has used its budget of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from llmdeploy.errors import InputError
from llmdeploy.runner.sampling_metadata import MASK_WORD_BITS
from llmdeploy.text.grammar import TokenConstraint, is_token_allowed


@dataclass(frozen=True, kw_only=True)
class ThinkingBudget:
    max_tokens: int
    closing_tokens: Sequence[int]  # the text that ends the reasoning, such as "</think>"
    is_thinking: Callable[[], bool]  # whether the reply so far stops inside its reasoning
    max_draft_tokens: int  # how many further tokens one step may accept


class ThinkingTracker:
    """Counts one sequence's reasoning tokens. No mask is computed until the budget is spent."""

    def __init__(self, budget: ThinkingBudget) -> None:
        self._budget = budget
        self._tokens_left = budget.max_tokens
        self._has_started_thinking = False
        self.allows_drafts = True

    def constrain_next_token(self, grammar: TokenConstraint | None) -> TokenConstraint | None:
        """Takes the constraint on the last token, and returns the constraint on the next one."""
        if isinstance(grammar, ForcedTokens):
            if grammar.remaining:
                return grammar
            grammar = grammar.grammar

        is_thinking = self._budget.is_thinking()
        # Near the end, accepted draft tokens could carry the reasoning past its budget.
        has_room_for_drafts = self._tokens_left > self._budget.max_draft_tokens + 1
        has_finished_thinking = self._has_started_thinking and not is_thinking
        self.allows_drafts = has_room_for_drafts or has_finished_thinking
        if not is_thinking:
            return grammar

        self._has_started_thinking = True
        if self._tokens_left <= 0:
            return ForcedTokens(self._budget.closing_tokens, grammar)
        self._tokens_left -= 1
        return grammar


class ForcedTokens:
    """A constraint that allows only the given tokens, in order, on top of a grammar if any.

    It forces only the first row of a step, so it must not be combined with draft tokens.
    """

    def __init__(self, tokens: Sequence[int], grammar: TokenConstraint | None) -> None:
        self.remaining = list(tokens)
        self.grammar = grammar

    def fill_bitmasks(self, masks: np.ndarray, draft: Sequence[int]) -> None:
        if self.grammar:
            self.grammar.fill_bitmasks(masks, draft)
        # The grammar may first need the rest of a character, and then the token has to wait.
        if self.remaining and is_token_allowed(masks[0], self.remaining[0]):
            word, bit = divmod(self.remaining[0], MASK_WORD_BITS)
            masks[0] = 0
            masks.view(np.uint32)[0, word] = 1 << bit

    def accept_token(self, token: int) -> InputError | None:
        if self.remaining and self.remaining[0] == token:
            del self.remaining[0]
        return self.grammar.accept_token(token) if self.grammar else None
