"""The speculator's choices, on a simulated model that always samples the token 1."""

import random
from functools import partial

import numpy as np
import pytest

import llmdeploy
from llmdeploy.engine.speculation.drafter import DraftToken
from llmdeploy.engine.speculation.ngram import NgramDrafter
from llmdeploy.engine.speculation.speculator import Speculator
from llmdeploy.engine.speculation.step_times import StepTimeEstimator
from tests.engine.sequences import make_sequence

pytestmark = pytest.mark.quick

RIGHT = 1
WRONG = 0


@pytest.fixture(scope="module")
def plan(model_file):
    recipe = {"model": {"source": model_file("llama-3-8b")}, "profile": "h100"}
    return llmdeploy.plan(recipe, ["serving.speculative.type=ngram"])


def decoding_sequence(num_prompt_tokens):
    sequence = make_sequence([0] * num_prompt_tokens, max_tokens=5000)
    sequence.num_computed_tokens = num_prompt_tokens
    return sequence


def simulate_step(speculator, sequence, step_seconds):
    """Returns the step's time, which `step_seconds` gives for a number of draft tokens."""
    draft = speculator.propose([sequence], lambda _, num_tokens: num_tokens).get(sequence, [])
    num_accepted = [*draft, WRONG].index(WRONG)
    sequence.tokens += [RIGHT] * (num_accepted + 1)
    seconds = step_seconds(len(draft))
    speculator.record_step(
        [sequence], num_draft_tokens=len(draft), num_accepted=num_accepted, seconds=seconds
    )
    return seconds


@pytest.mark.parametrize(
    ("acceptance", "min_speedup", "max_speedup"), [(0.0, 0.97, 1.0), (0.9, 1.6, 4)]
)
def test_drafting_pays_or_stops(plan, monkeypatch, acceptance, min_speedup, max_speedup):
    """The clock is simulated, and each of the drafter's rounds takes a sixth of a step."""
    clock = 0.0
    monkeypatch.setattr("time.perf_counter", lambda: clock)
    rng = random.Random(0)
    sequence = decoding_sequence(300)
    step_seconds = partial(StepTimeEstimator(plan).seconds, [sequence])

    class SlowDrafter(NgramDrafter):
        is_free = False

        def draft(self, max_lengths, should_continue):
            nonlocal clock
            drafts = {drafted_for: [] for drafted_for in max_lengths}
            while drafts and len(drafts[sequence]) < max_lengths[sequence]:
                clock += step_seconds(0) / 6
                token = RIGHT if rng.random() < acceptance else WRONG
                drafts[sequence].append(DraftToken(token, 2))
                if not should_continue(drafts):
                    break
            return drafts

    speculator = Speculator(plan, SlowDrafter())
    while len(sequence.tokens) < 1300:
        seconds = simulate_step(speculator, sequence, step_seconds)
        clock += seconds
        speculator.add_exploration_credit(seconds)
    speedup = (len(sequence.tokens) - 300) * step_seconds(0) / clock
    assert min_speedup <= speedup <= max_speedup


def test_speculation_adapts_when_the_text_and_the_machine_change_at_once(plan):
    """First comes an edit while draft tokens are nearly free, then new text while they are slow."""
    rng = random.Random(0)
    plain_step_seconds = 0.003

    class RandomDrafter(NgramDrafter):
        acceptance = 0.0

        def draft(self, max_lengths, should_continue):
            return {
                sequence: [self.draft_token(index) for index in range(max_length)]
                for sequence, max_length in max_lengths.items()
                if rng.random() < 0.5
            }

        def draft_token(self, index):
            return DraftToken(RIGHT if rng.random() < self.acceptance else WRONG, min(index, 6))

    def speedup(speculator, acceptance, draft_cost):
        def step_seconds(num_draft_tokens):
            return (1 + draft_cost * num_draft_tokens**0.6) * plain_step_seconds

        speculator.drafter.acceptance = acceptance
        sequence = decoding_sequence(50)
        seconds = 0
        while len(sequence.tokens) < 250:
            seconds += simulate_step(speculator, sequence, step_seconds)
        return (len(sequence.tokens) - 50) * plain_step_seconds / seconds

    speculators = [Speculator(plan, RandomDrafter()) for _ in range(8)]
    assert np.mean([speedup(speculator, 0.9, 0.05) for speculator in speculators]) > 2.5
    assert np.mean([speedup(speculator, 0.2, 0.22) for speculator in speculators]) > 0.97
