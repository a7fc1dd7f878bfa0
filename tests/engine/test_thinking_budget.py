import numpy as np
import pytest

from llmdeploy.engine.thinking_budget import ThinkingBudget, ThinkingTracker
from llmdeploy.runner.sampling_metadata import ALL_ALLOWED
from llmdeploy.text.grammar import is_token_allowed

pytestmark = pytest.mark.quick


def test_a_spent_budget_forces_the_closing_tokens_and_then_lets_go():
    closing_tokens = [40, 31]
    tokens = []
    budget = ThinkingBudget(
        max_tokens=4,
        closing_tokens=closing_tokens,
        is_thinking=lambda: closing_tokens[-1] not in tokens,
        max_draft_tokens=1,
    )
    tracker = ThinkingTracker(budget)
    grammar = None
    allows_drafts = []
    for _ in range(8):
        grammar = tracker.constrain_next_token(grammar)
        allows_drafts.append(tracker.allows_drafts)
        masks = np.full((1, 2), ALL_ALLOWED, np.int32)
        if grammar:
            grammar.fill_bitmasks(masks, [])
        tokens.append(next(token for token in range(64) if is_token_allowed(masks[0], token)))
        if grammar:
            grammar.accept_token(tokens[-1])
    assert tokens == [0, 0, 0, 0, 40, 31, 0, 0]
    assert allows_drafts == [True, True, False, False, False, False, True, True]
