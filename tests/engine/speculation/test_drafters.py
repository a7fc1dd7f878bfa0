"""Each drafter on a running model. Speculation must change nothing but the speed."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest

import llmdeploy
from llmdeploy.engine.speculation.drafter import DraftToken
from llmdeploy.engine.speculation.mtp import MtpDrafter
from llmdeploy.engine.speculation.ngram import NgramDrafter
from llmdeploy.engine.speculation.speculator import Speculator
from llmdeploy.engine.speculation.step_times import StepTimeEstimator
from llmdeploy.llm.options import Options
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.text.prompt_processor import Prompt
from tests.engine.sequences import make_sequence
from tests.kit.logits import generate_greedy, random_tokens, recipe
from tests.kit.reference import Reference


@pytest.fixture
def verify_every_draft(monkeypatch):
    """Every draft token is verified, whether or not that pays."""
    monkeypatch.setattr(
        StepTimeEstimator, "seconds", lambda self, sequences, num_drafts: 1e3 - num_drafts
    )
    monkeypatch.setattr(Speculator, "_another_round_pays", lambda *_: True)
    monkeypatch.setattr(Speculator, "record_step", lambda *_, **__: None)


class OracleDrafter(NgramDrafter):
    """Knows the answer to each length of prompt, and is wrong on purpose now and then."""

    def __init__(self, answers):
        self.answers = answers
        self.rng = random.Random(0)

    def draft(self, max_lengths, should_continue):
        drafts = {}
        for sequence, max_length in max_lengths.items():
            answer = self.answers.get(sequence.num_prompt_tokens, [])
            upcoming = answer[len(sequence.output.tokens) :][:max_length]
            drafts[sequence] = [
                DraftToken(token if self.rng.random() < 0.7 else 5, 0) for token in upcoming
            ]
        return drafts


def generate_tokens(llm, options, prompt):
    return [delta.token for delta in llm.stream(Prompt(prompt), options)]


@pytest.mark.parametrize(
    ("name", "kernels"), [("tiny-qwen35", "xla"), ("tiny-qwen35", "cpu"), ("tiny-gemma4", "cpu")]
)
def test_greedy_sampled_and_constrained_text_is_the_same_with_speculation(
    model_file, name, kernels, verify_every_draft, monkeypatch
):
    serving = {"context": 128, "parallel": 2, "speculative": {"type": "ngram", "max_tokens": 5}}
    prompts = [random_tokens(length, seed=length) for length in (1, 50, 62)]
    greedy = Options(max_tokens=30, seed=1, temperature=0, ignore_eos=True)
    constrained = Options(max_tokens=30, seed=1, frequency_penalty=1, regex="[a-z ]{60}")
    if kernels == "cpu":  # with a spare core, the masks are computed on another thread
        monkeypatch.setattr("llmdeploy.engine.engine.usable_threads", lambda: 1000)
    with (
        llmdeploy.load(recipe(model_file(name), kernels, **serving)) as llm,
        ThreadPoolExecutor(3) as clients,
    ):
        speculator = llm.engine.speculator
        for options, async_scheduling in ((greedy, False), (constrained, True)):
            monkeypatch.setattr(ModelPlan, "async_scheduling", async_scheduling)
            generate = partial(generate_tokens, llm, options)
            speculator.drafter = OracleDrafter({})
            answers = {len(prompt): generate(prompt) for prompt in prompts}
            speculator.drafter = OracleDrafter(answers)
            assert list(clients.map(generate, prompts)) == list(answers.values())

        monkeypatch.setattr(ModelPlan, "async_scheduling", False)
        speculator.drafter = OracleDrafter({50: generate_tokens(llm, greedy, prompts[1])})
        result = generate_greedy(llm, prompts[1], 30)
    assert 8 < result.output.num_accepted_tokens < result.output.num_draft_tokens
    expected = Reference(model_file(name)).logits(result.tokens)[49:-1]
    assert np.abs(np.array(result.logits) - expected).max() < 2e-3


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-qwen35"])
def test_a_model_accepts_every_token_that_it_drafts_itself(model_file, name, verify_every_draft):
    path = model_file(name)
    speculative = {"type": "draft", "source": path, "max_tokens": 3}
    serving = {"context": 256, "parallel": 1, "speculative": speculative}
    with llmdeploy.load(recipe(path, "cpu", **serving)) as llm:
        actual = llm.memory()["host"]
        planned = llm.plan.memory["host"]
        assert (actual["weights"], actual["cache"]) == (planned.weights, planned.cache)
        for prompt in (random_tokens(150), random_tokens(150) + [1]):
            output = generate_greedy(llm, prompt, 21).output
            assert output.num_accepted_tokens == output.num_draft_tokens == 15


def test_the_mtp_layer_drafts_as_the_reference_does(model_file, verify_every_draft, monkeypatch):
    path = model_file("tiny-qwen35-mtp")
    reference = Reference(path)
    serving = {"context": 128, "parallel": 2, "speculative": {"type": "mtp"}}
    drafts_by_position = []
    with llmdeploy.load(recipe(path, "cpu", **serving)) as llm:
        text = generate_greedy(llm, random_tokens(70), 12).tokens
        assert reference.logits(text)[69:-1].argmax(1).tolist() == text[70:]
        drafter = llm.engine.speculator.drafter
        real_draft = drafter.draft

        def record_and_correct(max_lengths, should_continue):
            """Corrects each draft's first token, so that later drafts follow an accepted one."""
            drafts = real_draft(max_lengths, should_continue)
            for sequence, draft in drafts.items():
                position = len(sequence.tokens)
                drafts_by_position.append((position, [drafted.token for drafted in draft]))
                draft[0] = DraftToken(text[position], 0)
            return drafts

        monkeypatch.setattr(drafter, "draft", record_and_correct)
        again = generate_greedy(llm, random_tokens(70), 12)
    assert again.tokens == text
    assert again.output.num_cached_tokens and again.output.num_accepted_tokens >= 5
    for position, draft_tokens in drafts_by_position:
        assert draft_tokens == reference.guesses(text[:position], len(draft_tokens))


@pytest.mark.quick
def test_the_mtp_drafter_continues_from_its_last_draft_token():
    sequence = make_sequence([1, 2, 3], max_tokens=9)
    sequence.tokens.append(4)
    sequence.num_computed_tokens = 3
    sequence.last_num_rejected = 2
    runner = Mock()
    sampler = Mock(side_effect=[[[5, 4]], [[6, 1]]])
    drafts = MtpDrafter(runner, sampler, target_vocab_size=10).draft({sequence: 2}, lambda _: True)
    assert drafts[sequence] == [DraftToken(5, 4), DraftToken(6, 1)]
    chunks = [call.args[1][0] for call in runner.forward.call_args_list]
    inputs = [(chunk.tokens, chunk.start_position, chunk.num_rejected) for chunk in chunks]
    assert inputs == [([4], 3, 2), ([5], 4, -1)]


@pytest.mark.quick
def test_ngram_continues_the_longest_match():
    sequence = make_sequence([1, 2, 3, 4, 5, 9, 3, 7, 1, 2, 3])
    drafts = NgramDrafter().draft({sequence: 3}, lambda _: True)
    assert [drafted.token for drafted in drafts[sequence]] == [4, 5, 9]


@pytest.mark.quick
def test_a_mismatched_drafter_is_refused(tiny, model_file):
    with pytest.raises(llmdeploy.InputError, match="speculative.type: .*no drafting layer"):
        llmdeploy.plan(recipe(tiny, speculative={"type": "mtp"}))
    other_vocabulary = {"type": "draft", "source": model_file("llama-3-8b", 2)}
    with pytest.raises(llmdeploy.InputError, match="speculative.source: its vocabulary"):
        llmdeploy.plan(recipe(tiny, speculative=other_vocabulary))
