"""Every field of a request is honoured, known to change nothing, or refused by name."""

import json
import re
from types import SimpleNamespace

import anthropic
import openai
import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from tests.kit.processes import raw

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
NATIVE = "/completion"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
MINIMAL_BODIES = {
    CHAT: {"messages": HELLO},
    TEXT: {"prompt": "Hello"},
    NATIVE: {"prompt": "Hello"},
    RESPONSES: {"input": "Hello"},
    MESSAGES: {"messages": HELLO},
}
ID_SCHEMA = {"properties": {"id": {"const": 5}}, "required": ["id"], "additionalProperties": False}
NO_SPACES = {str(ord(space)): -100 for space in " \n\t"}


def post(tiny_server, path, **fields):
    status, answer = raw(
        tiny_server, "POST", path, MINIMAL_BODIES[path] | {"max_tokens": 12} | fields
    )
    return SimpleNamespace(status=status, json=answer, text=json.dumps(answer))


def generate_text(tiny_server, **fields):
    answer = post(tiny_server, NATIVE, **{"seed": 1, "cache_prompt": False} | fields)
    assert answer.status == 200, answer.json
    return answer.json["content"]


@pytest.mark.parametrize(
    ("path", "parameters"),
    [
        (CHAT, chat_create_params.CompletionCreateParamsBase),
        (TEXT, completion_create_params.CompletionCreateParamsBase),
        (RESPONSES, ResponseCreateParamsBase),
        (MESSAGES, MessageCreateParamsBase),
    ],
)
def test_no_parameter_of_the_sdks_is_dropped_unless_it_is_harmless(tiny_server, path, parameters):
    harmless = re.compile(
        "model|metadata|user|store|service_tier|prediction|prompt_cache_(key|retention)|speed|"
        "cache_control|diagnostics|inference_geo|billing_policy|user_profile_id|workspace_id|"
        "server_timeout_minutes|access_programs|storage_routing|max_tool_calls|truncation|"
        "stream_options"
    )
    for name in parameters.__annotations__:
        body = MINIMAL_BODIES[path] | {name: [[{"no": "field takes this"}]]}
        status, answer = raw(tiny_server, "POST", path, {"n_predict": 1} | body)
        if status != 200 or not harmless.fullmatch(name):
            assert status == 400 and name in answer["error"]["message"], (name, answer)


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (TEXT, {"prompt_logprobs": 1}, "prompt_logprobs"),
        (TEXT, {"temprature": 0}, "temprature"),
        (TEXT, {"min_tokens": 5}, "min_tokens"),
        (TEXT, {"add_special_tokens": False}, "add_special_tokens"),
        (TEXT, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repetition_penalty"),
        (TEXT, {"guided_regex": "a", "json_schema": {}}, "json_schema and regex"),
        (TEXT, {"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        (NATIVE, {"samplers": ["temperature", "min_p"]}, "samplers"),
        (NATIVE, {"samplers": ["infill"]}, "infill"),
        (CHAT, {"reasoning_format": "none"}, "reasoning_format"),
        (CHAT, {"messages": [HELLO[0] | {"function_call": {}}]}, "messages.0: function_call"),
        (CHAT, {"tool_choice": {"type": "allowed_tools", "allowed_tools": {}}}, "allowed_tools"),
        (CHAT, {"response_format": {"type": "json_object", "regex": "a"}}, "regex"),
        (RESPONSES, {"tools": [{"type": "code_interpreter"}]}, "code_interpreter"),
        (RESPONSES, {"tools": [{"type": "function", "name": "f", "async": True}]}, "async"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "content"),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "reasoning: mode"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        (MESSAGES, {"system": [{"type": "text", "text": "a", "new": 1}]}, "system: new"),
        (MESSAGES, {"output_config": {"task_budget": {"total": 9}}}, "task_budget"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, "context_management"),
    ],
)
def test_an_unimplemented_field_is_refused_by_name(tiny_server, path, fields, named):
    answer = post(tiny_server, path, **fields)
    assert answer.status == 400 and named in answer.json["error"]["message"]


@pytest.mark.parametrize("path", MINIMAL_BODIES)
def test_every_structured_output_field_works_in_every_protocol(tiny_server, path):
    for fields in (
        {"guided_json": {"const": 7319}},
        {"guided_json": '{"const": 7319}', "response_format": {"type": "json_object"}},
        {"guided_regex": "7319"},
        {"guided_choice": ["7319"]},
        {"guided_grammar": 'root ::= "7319"'},
        {"grammar": 'start: "7319"'},
        {"structured_outputs": {"json": {"const": 7319}}},
        {"structured_outputs": {"choice": ["7319"]}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 7319}}}},
    ):
        assert '"7319"' in post(tiny_server, path, logit_bias=NO_SPACES, **fields).text, fields


def test_samplers_that_are_not_listed_do_not_act(tiny_server):
    usual = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temp"]
    assert generate_text(tiny_server, samplers=usual, top_k=3) == generate_text(
        tiny_server, top_k=3
    )
    assert generate_text(tiny_server, samplers="kt", top_k=1) == generate_text(
        tiny_server, temperature=0
    )
    unfiltered = generate_text(tiny_server, min_p=0, temperature=5)
    assert (
        generate_text(tiny_server, samplers=["temperature"], top_k=1, temperature=5) == unfiltered
    )
    assert unfiltered != generate_text(tiny_server, top_k=1, temperature=5)


def test_vllm_stop_fields(tiny_server):
    abc = {"regex": "abcdefgh", "logit_bias": {str(ord(c)): 100 for c in "abcdefgh"}}
    assert generate_text(tiny_server, **abc, stop_token_ids=[ord("d")]) == "abc"
    assert generate_text(tiny_server, **abc, stop="cd", include_stop_str_in_output=True) == "abcd"
    assert generate_text(tiny_server, **abc, n_predict=2) == "ab"
    start = {"logit_bias": [["<|im_start|>", 100]], "max_tokens": 1}
    assert generate_text(tiny_server, **start) == ""
    assert generate_text(tiny_server, **start, skip_special_tokens=False) == "<|im_start|>"


@pytest.mark.parametrize(
    "extreme",
    [
        {"repeat_penalty": 1e-40},
        {"repeat_penalty": 5e-324, "temperature": 1e-40},
        {"repeat_penalty": 1e-37, "temperature": 100, "top_p": 1e-40, "min_p": 1e-45},
        {"temperature": 1e-30, "top_k": 2**31 - 1, "min_p": 1, "seed": -(10**30)},
        {"logit_bias": {str(token): -1e300 for token in range(384)}, "regex": "a+", "n_probs": 3},
    ],
)
def test_extreme_sampling_values_give_an_answer(tiny_server, extreme):
    assert post(tiny_server, NATIVE, **extreme).status == 200 and "Warning" not in tiny_server.log()


def test_a_vanishing_repeat_penalty_acts_as_a_small_one(tiny_server):
    tiny, small = (
        generate_text(tiny_server, temperature=0, repeat_penalty=p) for p in (1e-40, 1e-9)
    )
    assert tiny == small != generate_text(tiny_server, temperature=0)


def test_settings_reach_the_template(tiny_server):
    def prompt(**fields):
        return raw(tiny_server, "POST", "/apply-template", fields)[1]["prompt"]

    with_prefill = [HELLO[0] | {"name": "-ada"}, {"role": "assistant", "content": "Hi"}]
    assert prompt(messages=with_prefill, verbosity="low").endswith(
        "|Hello<|im_end|> low<|im_start|>assistantHi"
    )
    assert "user-ada" in prompt(messages=with_prefill)
    assert prompt(messages=with_prefill, add_generation_prompt=False).endswith("Hi<|im_end|> ")
    assert prompt(messages=with_prefill, continue_final_message=False).endswith(
        "> <|im_start|>assistant"
    )
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    assert prompt(messages=with_prefill, **continued) == prompt(messages=with_prefill)


@pytest.mark.parametrize("budget", [0, 5, 40])
@pytest.mark.parametrize("constraint", [{}, {"regex": "x+"}])
def test_reasoning_ends_at_its_budget(tiny_server, budget, constraint):
    arguments = {"logit_bias": {str(ord("x")): 100}, "max_tokens": 70, "reasoning_effort": "high"}
    answer = post(tiny_server, CHAT, **arguments, **constraint, thinking_token_budget=budget)
    message = answer.json["choices"][0]["message"]
    assert message.get("reasoning_content", "") == "x" * budget and set(message["content"]) == {"x"}


def test_omitted_thinking_is_hidden_and_still_replayed(tiny_server):
    client = anthropic.Anthropic(base_url=tiny_server.url.removesuffix("/v1"), api_key="none")
    thinking = {"type": "enabled", "budget_tokens": 9, "display": "omitted"}
    arguments = {"model": "m", "messages": HELLO, "thinking": thinking, "max_tokens": 30}
    arguments["extra_body"] = {"logit_bias": {str(ord("x")): 100}}
    with client.messages.stream(**arguments) as stream:
        thinking_block, text = stream.get_final_message().content
    assert (thinking_block.thinking, thinking_block) == (
        "",
        client.messages.create(**arguments).content[0],
    )

    def count(*content):
        turns = [*HELLO, {"role": "assistant", "content": content}, *HELLO]
        return client.messages.count_tokens(model="m", messages=turns).input_tokens

    assert count(thinking_block, text) == count(text) + 9


def test_namespaced_and_custom_tools_are_called_and_replayed(tiny_server):
    client = openai.OpenAI(base_url=tiny_server.url, api_key="none")
    inner = {"type": "function", "name": "get", "parameters": ID_SCHEMA}
    namespace = {"type": "namespace", "name": "crm", "description": "Clients", "tools": [inner]}
    arguments = {"model": "m", "tool_choice": "required", "parallel_tool_calls": False}
    arguments["extra_body"] = {"logit_bias": NO_SPACES | {str(ord('"')): 100}}
    (call,) = client.responses.create(**arguments, input=HELLO, tools=[namespace]).output
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("crm", "get", {"id": 5})
    custom = {"type": "custom", "name": "patch", "format": {"type": "text"}}
    turns = [*HELLO, call, {"type": "function_call_output", "call_id": call.call_id, "output": "a"}]
    with client.responses.stream(**arguments, input=turns, tools=[custom]) as stream:
        (call,) = stream.get_final_response().output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "")
    turns += [call, {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "a"}]
    assert client.responses.create(model="m", input=turns, max_output_tokens=1).usage.output_tokens
