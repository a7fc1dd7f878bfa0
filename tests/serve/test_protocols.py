"""Each API through its official client, against a real server process."""

import json
import re

import anthropic
import numpy as np
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.kit.processes import raw, until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
GREEDY = {"model": "m", "temperature": 0}


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)
    large: bool


def test_a_forced_tool_call_is_the_same_streamed_or_whole_and_can_be_replayed(client):
    tools = [
        {"type": "function", "function": {"name": n, "parameters": CITY}}
        for n in ("map", "weather")
    ]
    choice = {"type": "function", "function": {"name": "weather"}}
    arguments = GREEDY | {"messages": QUESTION, "tools": tools, "tool_choice": choice}
    (whole,) = client.chat.completions.create(**arguments).choices
    with client.chat.completions.stream(**arguments) as stream:
        (streamed,) = stream.get_final_completion().choices
    for answer in (whole, streamed):
        (call,) = answer.message.tool_calls
        assert (answer.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    again = client.chat.completions.create(
        **GREEDY, messages=[*QUESTION, streamed.message, result], tools=tools, max_tokens=4
    )
    assert again.usage.prompt_tokens_details.cached_tokens > 100


def test_schemas_grammars_and_regexes_are_enforced(client):
    parsed = client.chat.completions.parse(**GREEDY, messages=QUESTION, response_format=Capital)
    assert parsed.choices[0].message.parsed.city == "Paris"
    for extra, pattern in (
        ({"grammar": 'root ::= ("é" | "🦙"){3} [0-9]'}, r"[é🦙]{3}\d"),
        ({"regex": r"\d{4}-[A-F]"}, r"\d{4}-[A-F]"),
    ):
        for choice in client.completions.create(
            model="m", prompt="a", n=3, temperature=2, extra_body=extra
        ).choices:
            assert re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop"


def test_logprobs_are_the_models_own(client, smollm2):
    ids = smollm2.tokenize("One, two, three,")
    logits = smollm2.logits(ids)[-1].astype(np.float64)
    expected = np.sort(logits - np.logaddexp.reduce(logits))[::-1][:3]
    (choice,) = client.completions.create(**GREEDY, prompt=ids, max_tokens=2, logprobs=3).choices
    assert choice.logprobs.tokens == [" four", ","] and choice.logprobs.text_offset == [0, 5]
    assert np.allclose(sorted(choice.logprobs.top_logprobs[0].values())[::-1], expected, atol=1e-3)
    arguments = GREEDY | {
        "messages": QUESTION,
        "max_tokens": 5,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = client.chat.completions.create(**arguments).choices[0]
    chunks = client.chat.completions.create(**arguments, stream=True)
    assert [e for c in chunks for e in c.choices[0].logprobs.content] == whole.logprobs.content
    assert "".join(entry.token for entry in whole.logprobs.content) == whole.message.content


def test_n_logit_bias_and_penalties(client, smollm2):
    def texts(prompt, **options):
        return [
            c.text for c in client.completions.create(model="m", prompt=prompt, **options).choices
        ]

    several = texts("Once", n=3, seed=5, max_tokens=12)
    assert len(set(several)) == 3 and several == texts("Once", n=3, seed=5, max_tokens=12)
    (four,), (cat,) = map(smollm2.tokenize, (" four", " cat"))
    assert texts("One, two, three,", temperature=0, max_tokens=1, logit_bias={four: -100}) != [
        " four"
    ]
    biased = {"temperature": 0, "max_tokens": 40, "logit_bias": {cat: 25}}
    assert texts("A", **biased) == [" cat" * 40] != texts("A", **biased, frequency_penalty=2)
    assert texts("A", **biased, extra_body={"repeat_penalty": 10}) != texts(
        "A", **biased | {"logit_bias": {}}
    )


def test_a_response_is_the_same_streamed_or_whole(client):
    arguments = GREEDY | {"input": QUESTION, "instructions": "Be brief.", "max_output_tokens": 12}
    whole = client.responses.create(**arguments)
    with client.responses.stream(**arguments) as stream:
        events = list(stream)
    deltas = "".join(e.delta for e in events if e.type == "response.output_text.delta")
    assert "Paris" in whole.output_text == deltas == events[-1].response.output_text
    assert [e.sequence_number for e in events] == list(range(len(events)))
    tools = [{"type": "function", "name": "weather", "parameters": CITY}, {"type": "web_search"}]
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    with client.responses.stream(**GREEDY, input=QUESTION, **forced) as stream:
        (call,) = stream.get_final_response().output
    assert (call.type, json.loads(call.arguments)) == ("function_call", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    assert client.responses.create(
        **arguments | {"input": [*QUESTION, call, result]}
    ).usage.output_tokens
    assert (
        client.responses.parse(**GREEDY, input=QUESTION, text_format=Capital).output_parsed.city
        == "Paris"
    )


def test_anthropic_messages(running):
    client = anthropic.Anthropic(
        base_url=running.url.removesuffix("/v1"), api_key="none", max_retries=0
    )
    arguments = {
        "model": "m",
        "messages": QUESTION,
        "system": [{"type": "text", "text": "Be brief."}],
    }
    greedy = {"max_tokens": 40, "extra_body": {"temperature": 0}}
    whole = client.messages.create(**arguments, **greedy, stop_sequences=["aris"])
    assert (whole.stop_reason, whole.stop_sequence, whole.content[0].text[-2:]) == (
        "stop_sequence",
        "aris",
        " P",
    )
    with client.messages.stream(**arguments, **greedy, stop_sequences=["aris"]) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
        usage = stream.get_final_message().usage
    counted = client.messages.count_tokens(**arguments).input_tokens
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, counted - 1)

    arguments["tools"] = [{"name": "weather", "input_schema": CITY}]
    with client.messages.stream(
        **arguments, **greedy, tool_choice={"type": "tool", "name": "weather"}
    ) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.content[0].input) == ("tool_use", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": message.content[0].id, "content": "Sunny"}
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    prefill = {"role": "assistant", "content": "One, two, three,"}
    continued = client.messages.create(
        **arguments | {"messages": [*QUESTION, *turns, prefill]}, **greedy
    )
    assert continued.content[0].text.startswith(" four")
    with pytest.raises(anthropic.BadRequestError, match="not among the tools"):
        client.messages.create(**arguments, **greedy, tool_choice={"type": "tool", "name": "other"})


def test_llama_servers_own_endpoints(running):
    def post(path, **body):
        status, answer = raw(running, "POST", path, body)
        assert status == 200, answer
        return answer

    prompt = post("/apply-template", messages=QUESTION)["prompt"]
    ids = post("/tokenize", content=prompt)["tokens"]
    assert post("/detokenize", tokens=ids)["content"] == prompt and prompt.endswith("assistant\n")
    assert post("/tokenize", content="a🦙", with_pieces=True)["tokens"][-1]["piece"] == [0x99]
    arguments = {"prompt": prompt, "n_predict": 6, "temperature": 0, "n_probs": 2, "seed": -1}
    whole = post("/completion", **arguments, cache_prompt=False)
    assert (whole["stop_type"], whole["timings"]["prompt_n"], whole["timings"]["predicted_n"]) == (
        "limit",
        len(ids),
        6,
    )
    assert len(whole["completion_probabilities"][5]["top_logprobs"]) == 2
    events = [
        json.loads(x[6:]) for x in post("/completion", **arguments, stream=True).split("\n\n") if x
    ]
    assert "".join(e["content"] for e in events) == whole["content"] and events[-1]["stop"]
    assert json.loads(post("/completion", prompt=prompt, json_schema=CITY)["content"])["city"]
    assert raw(running, "GET", "/props")[1]["default_generation_settings"]["n_ctx"] == 2048


def test_the_log_and_metrics_count_tokens_and_hold_no_text(running, client):
    def generated():
        families = text_string_to_metric_families(raw(running, "GET", "/metrics")[1])
        return next(f.samples[0].value for f in families if f.name == "llmdeploy_generated_tokens")

    before = generated()
    client.completions.create(
        model="m", prompt="Zanzibar secret", max_tokens=37, extra_body={"ignore_eos": True}
    )
    until(
        lambda: re.search(
            r"completions 200: \d+ cached \+ \d+ new tokens at \S+/s, 37 generated at",
            running.log(),
        )
    )
    assert generated() == before + 37 and "Zanzibar" not in running.log()
