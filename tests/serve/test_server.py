"""A real server process, through the official client."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

import llmdeploy
from llmdeploy.llm.messages import parse_chat
from tests.conftest import SERVING as SETTINGS
from tests.kit.processes import environment, raw, server, settings

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_it_starts_on_loopback_and_names_its_backend(running, client):
    assert re.search(
        r"Serving smollm2-135m on cpu \(.+\), .+ at http://127\.0\.0\.1:", running.log()
    )
    assert [model.id for model in client.models.list()] == ["smollm2-135m"]
    assert raw(running, "GET", "/health") == (200, {"status": "ok"})


def test_a_streamed_answer_equals_the_whole_one(client):
    arguments = {"model": "any", "messages": QUESTION, "temperature": 0, "max_tokens": 30}
    arguments["extra_body"] = {"cache_prompt": False}
    whole = client.chat.completions.create(**arguments)
    *chunks, last = client.chat.completions.create(
        **arguments, stream=True, stream_options={"include_usage": True}
    )
    assert "Paris" in whole.choices[0].message.content and len(chunks) > 3
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (chunks[-1].choices[0].finish_reason, last.usage) == (
        whole.choices[0].finish_reason,
        whole.usage,
    )


def test_completions_take_ids_stops_and_ignore_eos(client, smollm2):
    ids = smollm2.tokenize("One, two, three,")
    stopped = client.completions.create(model="m", prompt=ids, temperature=0, stop="ve, s").choices[
        0
    ]
    assert (stopped.text, stopped.finish_reason) == (" four, fi", "stop")
    arguments = {
        "model": "m",
        "prompt": smollm2.prompt_processor.encode_chat(parse_chat(QUESTION)).ids,
        "temperature": 0,
        "max_tokens": 150,
    }
    assert client.completions.create(**arguments).choices[0].finish_reason == "stop"
    assert (
        client.completions.create(
            **arguments, extra_body={"ignore_eos": True}
        ).usage.completion_tokens
        == 150
    )


def test_a_seed_repeats_alone_or_beside_others(client):
    def story(seed):
        return (
            client.completions.create(
                model="m", prompt="Once", max_tokens=20, seed=seed, top_p=0.95
            )
            .choices[0]
            .text
        )

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(story, range(6)))
    assert together == [story(seed) for seed in range(6)] and len(set(together)) > 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompt": [5] * 2048}, "2048 tokens.*context of 2048"),
        ({"prompt": "a" * 1_000_000}, "characters"),
        ({"prompt": [49152]}, "from 0 to 49151"),
        ({"prompt": ""}, "empty"),
        ({"prompt": "a", "temperature": -1}, "temperature"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "a", "n": 200}, "n: .*128"),
        ({"prompt": "a", "logprobs": 0, "echo": True}, "echo with logprobs"),
        ({"prompt": "a", "logit_bias": {"49152": 1}}, "from 0 to 49151"),
        ({"prompt": "a", "extra_body": {"mirostat": 2}}, "mirostat is not supported"),
        ({"prompt": "a", "extra_body": {"grammar": "root ::= missing"}}, "not valid GBNF"),
        ({"prompt": "a", "extra_body": {"regex": "(a"}}, "cannot be enforced"),
        ({"prompt": "a", "extra_body": {"json_schema": {"not": {}}}}, "cannot be enforced"),
        (
            {"prompt": "a", "extra_body": {"json_schema": {"type": "array", "uniqueItems": True}}},
            "cannot be enforced.*uniqueItems",
        ),
    ],
)
def test_a_bad_request_is_a_400_that_says_why(client, body, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.completions.create(model="m", **body)


def test_malformed_and_foreign_requests_are_refused(running):
    for body in (b"{", b"[]", b"\xff", b"[" * 100_000, b'{"messages": [{"role": "user"}]}'):
        assert raw(running, "POST", "/v1/chat/completions", body)[0] == 400
    assert raw(running, "POST", "/v1/completions", b" " * ((16 << 20) + 1))[0] == 413
    assert raw(running, "GET", "/v1/models", Origin="https://example.com")[0] == 403
    assert raw(running, "GET", "/v1/models", Host="example.com")[0] == 403
    assert raw(running, "GET", "/v1/models", Origin="http://localhost:3000")[0] == 200


def test_peak_memory_is_within_the_plan(running, client):
    client.completions.create(model="m", prompt=[5] * 2040, max_tokens=8)
    status = Path(f"/proc/{running.pid}/status")
    if not status.exists():
        pytest.skip("needs /proc")
    peak = int(re.search(r"VmHWM:\s+(\d+) kB", status.read_text())[1]) << 10
    assert peak <= 1.1 * llmdeploy.plan("smollm2-135m", SETTINGS).memory["host"].total


def test_an_api_key_guards_everything_but_health(tiny_recipe):
    with server(
        tiny_recipe, "--set", "serving.api_key_env=KEY", env=environment(KEY="sesame")
    ) as process:
        assert raw(process, "GET", "/health")[0] == 200
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=process.url, api_key="wrong").completions.create(
                model="m", prompt="a"
            )
        assert (
            openai.OpenAI(base_url=process.url, api_key="sesame").models.retrieve("tiny").id
            == "tiny"
        )
        assert raw(process, "GET", "/metrics")[0] == 401
        assert raw(process, "GET", "/props", **{"x-api-key": "sesame"})[0] == 200
        assert "sesame" not in process.log()


def test_stopping_tells_a_streaming_client(smollm2):
    with server("smollm2-135m", *settings(*SETTINGS)) as process:
        client = openai.OpenAI(base_url=process.url, api_key="none")
        stream = client.completions.create(
            model="m", prompt="a", stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        process.terminate()
        with pytest.raises(openai.APIError, match="closed"):
            list(stream)
        assert process.wait(30) == 143


def test_an_endless_conversation_is_refused_before_it_is_rendered(running):
    body = {"messages": [{"role": "system", "content": "a"}] * 10_001}
    status, answer = raw(running, "POST", "/v1/chat/completions", body)
    assert status == 400 and "10,000 messages" in answer["error"]["message"]
