"""Clients that share one server's KV cache, through HTTP."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.kit.logits import random_tokens
from tests.kit.processes import raw, server, until


def write_recipe(folder, model, **serving):
    path = folder / "shared.yaml"
    path.write_text(json.dumps({"model": {"source": str(model)}, "serving": serving}))
    return path


def metric(process, name):
    text = raw(process, "GET", "/metrics")[1]
    return float(re.search(rf"^llmdeploy_{name} (\S+)", text, re.MULTILINE)[1])


def test_a_request_for_many_long_answers_does_not_block_another(tiny, tmp_path):
    recipe = write_recipe(tmp_path, tiny, context="64k", cache_tokens="64k")
    with server(recipe) as process:
        client = openai.OpenAI(base_url=process.url, api_key="none", max_retries=0, timeout=30)
        endless = {"max_tokens": 60_000, "stream": True, "extra_body": {"ignore_eos": True}}
        with client.completions.create(model="m", prompt="Once", n=16, **endless):
            until(lambda: metric(process, "requests_running") == 4)
            answer = client.completions.create(model="m", prompt="Hi", max_tokens=2)
            assert answer.usage.completion_tokens
            assert metric(process, "preemptions") == 1


def test_requests_without_max_tokens_all_fill_a_context_in_a_pool_of_one(tiny, tmp_path):
    def complete(seed):
        body = {"prompt": random_tokens(9, seed), "ignore_eos": True}
        return raw(process, "POST", "/completion", body)[1]["tokens_predicted"]

    recipe = write_recipe(tmp_path, tiny, context=512, cache_tokens=512)
    with server(recipe) as process, ThreadPoolExecutor(4) as clients:
        assert list(clients.map(complete, range(4))) == [512 - 9] * 4
        assert metric(process, "preemptions")


@pytest.mark.parametrize("name", ["tiny-qwen35", "tiny-gpt-oss", "tiny-gemma4"])
def test_a_conversation_stays_cached_among_side_requests(model_file, tmp_path, name):
    def complete(prompt):
        body = {"prompt": prompt, "n_predict": 30, "ignore_eos": True, "return_tokens": True}
        answer = raw(process, "POST", "/completion", body)[1]
        return prompt + answer["tokens"], answer["tokens_cached"]

    with server(write_recipe(tmp_path, model_file(name), context="2k")) as process:
        history, _ = complete(random_tokens(1500))
        for turn in range(1, 4):
            complete(random_tokens(60, seed=10 + turn))
            complete(random_tokens(60, seed=20 + turn))
            num_old = len(history)
            history, num_cached = complete(history + random_tokens(50, seed=turn))
            assert num_cached == num_old - 1
