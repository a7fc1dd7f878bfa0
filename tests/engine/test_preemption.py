"""Preempted requests on running models give the text that they give alone."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import llmdeploy
from llmdeploy.llm.options import Options
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.text.prompt_processor import Prompt
from tests.engine.speculation.test_drafters import verify_every_draft  # noqa: F401
from tests.kit.images import LANGUAGE_MODELS, noise, user_message
from tests.kit.logits import random_tokens, recipe
from tests.runner.image_requests import encode_chat

SAMPLED = {"seed": 1, "ignore_eos": True, "frequency_penalty": 0.1}


def generate_tokens(llm, options, prompt):
    return [delta.token for delta in llm.stream(prompt, options)]


def assert_same_when_preempted(llm, prompts, **options):
    generate_alone = partial(generate_tokens, llm, Options(cache_prompt=False, **options))
    expected = list(map(generate_alone, prompts))
    preemptions_before = llm.engine.scheduler.stats().num_preemptions
    with ThreadPoolExecutor(len(prompts)) as clients:
        together = clients.map(partial(generate_tokens, llm, Options(**options)), prompts)
        assert list(together) == expected
    assert llm.engine.scheduler.stats().num_preemptions > preemptions_before


@pytest.mark.usefixtures("verify_every_draft")
@pytest.mark.parametrize(
    ("name", "speculation"),
    [
        ("tiny-llama", "draft"),
        ("tiny-gemma4", None),
        ("tiny-qwen35", None),
        ("tiny-qwen35-mtp", "mtp"),
    ],
)
def test_sampled_and_constrained_text_survives_preemption(
    model_file, name, speculation, monkeypatch
):
    path = model_file(name)
    serving = {"context": 256, "cache_tokens": 256, "parallel": 3}
    if speculation:
        serving["speculative"] = {"type": speculation, "max_tokens": 2}
    if speculation == "draft":
        serving["speculative"]["source"] = path
    monkeypatch.setattr("llmdeploy.planner.search._SPARE_CHECKPOINTS", 0)
    prompts = [Prompt(random_tokens(length, seed=length)) for length in (60, 50, 40)]
    with llmdeploy.load(recipe(path, "xla", **serving)) as llm:
        assert_same_when_preempted(llm, prompts, max_tokens=100, **SAMPLED)
        monkeypatch.setattr(ModelPlan, "async_scheduling", True)
        assert_same_when_preempted(llm, prompts, max_tokens=100, regex="[a-z ]{900}", seed=2)


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
def test_requests_with_images_survive_preemption(model_file, projector_file, kind, monkeypatch):
    keys = recipe(model_file(LANGUAGE_MODELS[kind]), "cpu", context=512, cache_tokens=512)
    keys["model"] |= {"projector": projector_file(kind), "image_tokens": 70}
    monkeypatch.setattr("llmdeploy.planner.search._SPARE_CHECKPOINTS", 0)
    with llmdeploy.load(keys) as llm:
        images = [noise(150, 100, seed=seed) for seed in range(2)]
        prompts = [encode_chat(llm, [user_message(image, "What is it?")]) for image in images]
        assert_same_when_preempted(llm, prompts, max_tokens=300, **SAMPLED)
