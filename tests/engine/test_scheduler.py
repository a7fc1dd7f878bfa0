"""How prompts share a step, and how large a step is."""

import pytest

from llmdeploy.engine.step_budget import TARGET_SECONDS, StepBudget
from tests.engine.sequences import make_sequence
from tests.engine.toy_engine import STEP_TOKENS, ToyEngine

pytestmark = pytest.mark.quick


def test_a_short_prompt_goes_before_a_long_one():
    engine = ToyEngine(context=2000, cache_tokens=4000)
    long, short = make_sequence([1] * 30 * STEP_TOKENS), make_sequence([2] * 4)
    engine.queue.add(long)
    engine.step()
    engine.serve(short)
    assert engine.first_token_step == {short: 2, long: 31}


def test_a_long_prompt_keeps_a_quarter_of_each_step_among_short_ones():
    engine = ToyEngine(context=2000, cache_tokens=4000)
    long = make_sequence([1] * 10 * STEP_TOKENS)
    engine.queue.add(long)
    while long not in engine.first_token_step:
        engine.queue.add(make_sequence([engine.num_steps + 2] * STEP_TOKENS, 1))
        engine.step()
    assert engine.num_steps <= 40


def at_depth(depth):
    sequence = make_sequence([1])
    sequence.num_computed_tokens = depth
    return sequence


def dense_model(tokens, sequences, depth):
    return 0.03 + tokens * (0.003 + depth * 5e-7)


@pytest.mark.parametrize("depth", [0, 3000, 7000])
def test_a_step_takes_about_its_target_at_any_depth(depth):
    tokens = StepBudget(dense_model, 512).prefill_tokens(at_depth(depth), [], is_alone=True)
    assert 0.7 * TARGET_SECONDS < dense_model(tokens, 1, depth) <= TARGET_SECONDS


def test_a_model_whose_steps_are_all_slow_keeps_large_ones():
    budget = StepBudget(lambda tokens, sequences, depth: 2 + tokens * 1e-4, 2048)
    assert budget.prefill_tokens(at_depth(0), [], is_alone=True) >= 1792
    assert 1024 <= budget.prefill_tokens(at_depth(0), [at_depth(9)], is_alone=False) < 1792


def test_the_budget_learns_but_a_request_that_is_alone_is_always_cut_alike():
    budget = StepBudget(dense_model, 512)
    prompt = at_depth(0)
    alone = budget.prefill_tokens(prompt, [], is_alone=True)
    for _ in range(20):
        tokens = budget.prefill_tokens(prompt, [at_depth(9)], is_alone=False)
        seconds = 3 * dense_model(tokens, 1, 0)
        budget.observe([(tokens, 0)], [], seconds)
    assert seconds <= 1.05 * TARGET_SECONDS
    assert budget.prefill_tokens(prompt, [], is_alone=True) == alone
