"""Guesses change nothing but the speed."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import llmdeploy
from llmdeploy.engine.request import Request
from llmdeploy.engine.speculation import speculator
from llmdeploy.engine.speculation.guesses import DraftToken
from llmdeploy.engine.speculation.ngram import Ngram
from llmdeploy.llm.options import Options
from llmdeploy.plans.plan import ModelPlan
from llmdeploy.spec.recipe import Sampling
from llmdeploy.text.prompting import Prompt
from tests.kit.logits import greedy_request, ids, recipe
from tests.kit.reference import Reference


@pytest.fixture
def eager(monkeypatch):
    """Every guess is checked, whether or not that pays."""
    monkeypatch.setattr(speculator.StepTimes, "seconds", lambda self, requests, n: 1e3 - n)
    monkeypatch.setattr(speculator.Speculator, "_round_pays", lambda *_: True)
    monkeypatch.setattr(speculator.Speculator, "settle", lambda *_: None)


class Oracle(Ngram):
    """Knows the answers, and is wrong on purpose now and then."""

    def __init__(self, answers):
        self.answers, self.rng = answers, random.Random(0)

    def draft(self, lengths, go_on):
        coming = {
            r: self.answers[len(r.prompt)][len(r.tokens) - len(r.prompt) :][:n]
            for r, n in lengths.items()
        }
        return {
            r: [DraftToken(t if self.rng.random() < 0.7 else 5, 0) for t in own]
            for r, own in coming.items()
        }


def tokens_of(llm, options, prompt):
    return [piece.token for piece in llm.pieces(Prompt(prompt), options)]


@pytest.mark.parametrize(
    ("name", "kernels"), [("tiny-qwen35", "xla"), ("tiny-qwen35", "cpu"), ("tiny-gemma4", "cpu")]
)
def test_greedy_sampled_and_constrained_text_is_the_same_with_guesses(
    model_file, name, kernels, eager, monkeypatch
):
    keys = {"context": 128, "parallel": 2, "speculative": {"type": "ngram", "max_tokens": 5}}
    prompts = [ids(n, seed=n) for n in (1, 50, 62)]
    if kernels == "cpu":  # masks are then made on another thread
        monkeypatch.setattr("llmdeploy.engine.engine.usable_threads", lambda: 1000)
    with (
        llmdeploy.load(recipe(model_file(name), kernels, **keys)) as llm,
        ThreadPoolExecutor(3) as pool,
    ):
        for ahead, more in enumerate(
            [{"temperature": 0}, {"frequency_penalty": 1, "regex": "[a-z ]{60}"}]
        ):
            monkeypatch.setattr(ModelPlan, "async_scheduling", ahead)
            ask = partial(tokens_of, llm, Options(30, seed=1, ignore_eos=not ahead, **more))
            llm.engine.speculator.drafter = Oracle(dict.fromkeys(map(len, prompts), []))
            plain = {len(prompt): ask(prompt) for prompt in prompts}
            llm.engine.speculator.drafter = Oracle(plain)
            assert list(pool.map(ask, prompts)) == list(plain.values())
        monkeypatch.setattr(ModelPlan, "async_scheduling", False)
        llm.engine.speculator.drafter = Oracle(
            {50: tokens_of(llm, Options(30, temperature=0, ignore_eos=True), prompts[1])}
        )
        request = greedy_request(llm, prompts[1], 30)
    assert 8 < request.accepted < request.drafted
    expected = Reference(model_file(name)).logits(request.tokens)[49:-1]
    assert np.abs(np.array(request.seen) - expected).max() < 2e-3


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-qwen35"])
def test_a_model_accepts_every_guess_of_itself(model_file, name, eager):
    path = model_file(name)
    speculative = {"type": "draft", "source": path, "max_tokens": 3}
    with llmdeploy.load(
        recipe(path, "cpu", context=256, parallel=1, speculative=speculative)
    ) as llm:
        held, planned = llm.memory()["host"], llm.plan.memory["host"]
        assert (held["weights"], held["cache"]) == (planned.weights, planned.cache)
        for prompt in (ids(150), ids(150) + [1]):
            request = greedy_request(llm, prompt, 21)
            assert request.accepted == request.drafted == 15


def test_the_models_own_layer_guesses_as_the_reference_does(model_file, eager, monkeypatch):
    path, made = model_file("tiny-qwen35-mtp"), []
    with llmdeploy.load(
        recipe(path, "cpu", context=128, parallel=2, speculative={"type": "mtp"})
    ) as llm:
        drafter, reference = llm.engine.speculator.drafter, Reference(path)
        answer = greedy_request(llm, ids(70), 12).tokens
        assert reference.logits(answer)[69:-1].argmax(1).tolist() == answer[70:]

        def draft(lengths, go_on, real=drafter.draft):
            """Records the guesses, and then corrects the first, so that later ones follow it."""
            ((request, guesses),) = real(lengths, go_on).items() if lengths else [(None, None)]
            if request is None:
                return {}
            made.append((len(request.tokens), [guess.token for guess in guesses]))
            return {request: [DraftToken(answer[len(request.tokens)], 0), *guesses[1:]]}

        monkeypatch.setattr(drafter, "draft", draft)
        again = greedy_request(llm, ids(70), 12)
    assert again.tokens == answer and again.cached and again.accepted >= 5
    for length, guesses in made:
        assert guesses == reference.guesses(answer[:length], len(guesses))


def test_ngram_continues_the_longest_match():
    request = Request([1, 2, 3, 4, 5, 9, 3, 7, 1, 2, 3], 9, Sampling(), random.Random(), bool)
    assert [guess.token for guess in Ngram().draft({request: 3}, bool)[request]] == [4, 5, 9]


@pytest.mark.parametrize(("chance", "least", "most"), [(0.0, 0.97, 1.0), (0.9, 1.6, 4)])
def test_drafting_pays_or_stops(model_file, monkeypatch, chance, least, most):
    """On a simulated clock, with a drafter whose round costs a sixth of a step."""
    plan = llmdeploy.plan(
        {"model": {"source": model_file("llama-3-8b")}, "profile": "h100"},
        ["serving.speculative.type=ngram"],
    )
    clock, rng, times = [0.0], random.Random(0), speculator.StepTimes(plan)
    monkeypatch.setattr(speculator.time, "perf_counter", lambda: clock[0])
    request = Request([0] * 300, 5000, Sampling(), rng, bool, scheduled=300)
    step = partial(times.seconds, [request])

    class Costly(Ngram):
        free = False

        def draft(self, lengths, go_on):
            drafts = {r: [] for r in lengths}
            while drafts and len(drafts[request]) < lengths[request]:
                clock[0] += step(0) / 6
                drafts[request].append(DraftToken(int(rng.random() < chance), 2))
                if not go_on(drafts):
                    break
            return drafts

    chooser = speculator.Speculator(plan, Costly())
    while len(request.tokens) < 1300:
        draft = chooser.propose([request], lambda *_: None).get(request, [])
        stood = [*draft, 0].index(0)
        request.tokens += [1] * (stood + 1)
        clock[0] += step(len(draft))
        chooser.settle([request], len(draft), stood, step(len(draft)))
        chooser.earn(step(len(draft)))
    assert least <= (len(request.tokens) - 300) * step(0) / clock[0] <= most


def test_guessing_adapts_when_the_text_and_the_machine_change_at_once(model_file):
    """An edit while guesses are nearly free; then new text while they are dear."""
    plan = llmdeploy.plan(
        {"model": {"source": model_file("llama-3-8b")}, "profile": "h100"},
        ["serving.speculative.type=ngram"],
    )
    rng = random.Random(0)

    class Lucky(Ngram):
        def draft(self, lengths, go_on):
            return {
                r: [DraftToken(int(rng.random() < self.chance), min(i, 6)) for i in range(most)]
                for r, most in lengths.items()
                if rng.random() < 0.5
            }

    def speedup(chooser, chance, cost):
        chooser.drafter.chance, spent = chance, 0
        request = Request([0] * 50, 5000, Sampling(), rng, bool, scheduled=50)
        while len(request.tokens) < 250:
            draft = chooser.propose([request], lambda *_: None).get(request, [])
            stood, steps = [*draft, 0].index(0), 1 + cost * len(draft) ** 0.6
            request.tokens += [1] * (stood + 1)
            spent += steps
            chooser.settle([request], len(draft), stood, steps * 0.003)
        return (len(request.tokens) - 50) / spent

    choosers = [speculator.Speculator(plan, Lucky()) for _ in range(8)]
    assert np.mean([speedup(chooser, 0.9, 0.05) for chooser in choosers]) > 2.5
    assert np.mean([speedup(chooser, 0.2, 0.22) for chooser in choosers]) > 0.97


def test_a_mismatched_drafter_is_refused(tiny, model_file):
    for speculative, message in (
        ({"type": "mtp"}, "speculative.type: .*no drafting layer"),
        (
            {"type": "draft", "source": model_file("llama-3-8b", 2)},
            "speculative.source: its vocabulary",
        ),
    ):
        with pytest.raises(llmdeploy.InputError, match=message):
            llmdeploy.plan(recipe(tiny, speculative=speculative))
