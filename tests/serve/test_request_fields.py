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

from tests.kit.editing import rewrite
from tests.kit.processes import raw, server, settings

# It shows what reaches a template, and opens a thought when asked to.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.name }} {{ m.reasoning_content }}|"
    "{{ m.content }}<|im_end|>{% endfor %}{{ reasoning_effort }} {{ verbosity }}"
    "{% if add_generation_prompt %}<|im_start|>assistant"
    "{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
HELLO = [{"role": "user", "content": "Hello"}]
CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/completion"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BASES = {
    CHAT: {"messages": HELLO},
    TEXT: {"prompt": "Hello"},
    NATIVE: {"prompt": "Hello"},
    RESPONSES: {"input": "Hello"},
    MESSAGES: {"messages": HELLO},
}
ONE_ID = {"properties": {"id": {"const": 5}}, "required": ["id"], "additionalProperties": False}
NO_SPACES = {str(ord(space)): -100 for space in " \n\t"}


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    rewrite(tiny, folder / "m.gguf", {"tokenizer.chat_template": TEMPLATE})
    (folder / "m.yaml").write_text("model: {source: m.gguf}\nserving: {context: 2k, parallel: 2}\n")
    with server(folder / "m.yaml", *settings("serving.speculative.type=ngram")) as process:
        yield process


def post(served, path, **fields):
    status, answer = raw(served, "POST", path, BASES[path] | {"max_tokens": 12} | fields)
    return SimpleNamespace(status=status, json=answer, text=json.dumps(answer))


def text_of(served, **fields):
    answer = post(served, NATIVE, **{"seed": 1, "cache_prompt": False} | fields)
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
def test_no_parameter_of_the_sdks_is_dropped_unless_it_is_harmless(served, path, parameters):
    harmless = re.compile(
        "model|metadata|user|store|service_tier|prediction|prompt_cache_(key|retention)|speed|"
        "cache_control|diagnostics|inference_geo|billing_policy|user_profile_id|workspace_id|"
        "server_timeout_minutes|access_programs|storage_routing|max_tool_calls|truncation|"
        "stream_options"
    )
    for name in parameters.__annotations__:
        body = BASES[path] | {name: [[{"no": "field takes this"}]]}
        status, answer = raw(served, "POST", path, {"n_predict": 1} | body)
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
def test_what_is_not_built_is_refused_by_name(served, path, fields, named):
    answer = post(served, path, **fields)
    assert answer.status == 400 and named in answer.json["error"]["message"]


@pytest.mark.parametrize("path", BASES)
def test_every_way_to_constrain_an_answer_holds_in_every_protocol(served, path):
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
        assert '"7319"' in post(served, path, logit_bias=NO_SPACES, **fields).text, fields


def test_samplers_that_are_not_listed_do_not_act(served):
    usual = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temp"]
    assert text_of(served, samplers=usual, top_k=3) == text_of(served, top_k=3)
    assert text_of(served, samplers="kt", top_k=1) == text_of(served, temperature=0)
    unfiltered = text_of(served, min_p=0, temperature=5)
    assert text_of(served, samplers=["temperature"], top_k=1, temperature=5) == unfiltered
    assert unfiltered != text_of(served, top_k=1, temperature=5)


def test_vllms_ways_to_stop(served):
    abc = {"regex": "abcdefgh", "logit_bias": {str(ord(c)): 100 for c in "abcdefgh"}}
    assert text_of(served, **abc, stop_token_ids=[ord("d")]) == "abc"
    assert text_of(served, **abc, stop="cd", include_stop_str_in_output=True) == "abcd"
    assert text_of(served, **abc, n_predict=2) == "ab"
    start = {"logit_bias": [["<|im_start|>", 100]], "max_tokens": 1}
    assert text_of(served, **start) == ""
    assert text_of(served, **start, skip_special_tokens=False) == "<|im_start|>"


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
def test_extreme_sampling_values_give_an_answer(served, extreme):
    assert post(served, NATIVE, **extreme).status == 200 and "Warning" not in served.log()


def test_a_vanishing_repeat_penalty_acts_as_a_small_one(served):
    tiny, small = (text_of(served, temperature=0, repeat_penalty=p) for p in (1e-40, 1e-9))
    assert tiny == small != text_of(served, temperature=0)


def test_settings_reach_the_template(served):
    def prompt(**fields):
        return raw(served, "POST", "/apply-template", fields)[1]["prompt"]

    begun = [HELLO[0] | {"name": "-ada"}, {"role": "assistant", "content": "Hi"}]
    assert prompt(messages=begun, verbosity="low").endswith(
        "|Hello<|im_end|> low<|im_start|>assistantHi"
    )
    assert "user-ada" in prompt(messages=begun)
    assert prompt(messages=begun, add_generation_prompt=False).endswith("Hi<|im_end|> ")
    assert prompt(messages=begun, continue_final_message=False).endswith("> <|im_start|>assistant")
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    assert prompt(messages=begun, **continued) == prompt(messages=begun)


@pytest.mark.parametrize("budget", [0, 5, 40])
@pytest.mark.parametrize("constraint", [{}, {"regex": "x+"}])
def test_reasoning_ends_at_its_budget(served, budget, constraint):
    ask = {"logit_bias": {str(ord("x")): 100}, "max_tokens": 70, "reasoning_effort": "high"}
    answer = post(served, CHAT, **ask, **constraint, thinking_token_budget=budget)
    message = answer.json["choices"][0]["message"]
    assert message.get("reasoning_content", "") == "x" * budget and set(message["content"]) == {"x"}


def test_omitted_thinking_is_hidden_and_still_replayed(served):
    client = anthropic.Anthropic(base_url=served.url.removesuffix("/v1"), api_key="none")
    thinking = {"type": "enabled", "budget_tokens": 9, "display": "omitted"}
    ask = {"model": "m", "messages": HELLO, "thinking": thinking, "max_tokens": 30}
    ask["extra_body"] = {"logit_bias": {str(ord("x")): 100}}
    with client.messages.stream(**ask) as stream:
        thought, text = stream.get_final_message().content
    assert (thought.thinking, thought) == ("", client.messages.create(**ask).content[0])

    def count(*content):
        turns = [*HELLO, {"role": "assistant", "content": content}, *HELLO]
        return client.messages.count_tokens(model="m", messages=turns).input_tokens

    assert count(thought, text) == count(text) + 9


def test_namespaced_and_custom_tools_are_called_and_replayed(served):
    client = openai.OpenAI(base_url=served.url, api_key="none")
    inner = {"type": "function", "name": "get", "parameters": ONE_ID}
    namespace = {"type": "namespace", "name": "crm", "description": "Clients", "tools": [inner]}
    ask = {"model": "m", "tool_choice": "required", "parallel_tool_calls": False}
    ask["extra_body"] = {"logit_bias": NO_SPACES | {str(ord('"')): 100}}
    (call,) = client.responses.create(**ask, input=HELLO, tools=[namespace]).output
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("crm", "get", {"id": 5})
    custom = {"type": "custom", "name": "patch", "format": {"type": "text"}}
    turns = [*HELLO, call, {"type": "function_call_output", "call_id": call.call_id, "output": "a"}]
    with client.responses.stream(**ask, input=turns, tools=[custom]) as stream:
        (call,) = stream.get_final_response().output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "")
    turns += [call, {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "a"}]
    assert client.responses.create(model="m", input=turns, max_output_tokens=1).usage.output_tokens


CACHED = {"cache_control": {"type": "ephemeral"}}
CLIENTS = {
    "claude-code": (
        MESSAGES + "?beta=true",
        {
            "system": [{"type": "text", "text": "You are an agent."} | CACHED],
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "List them."}]},
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Hm.", "signature": ""},
                        {"type": "tool_use", "id": "t", "name": "Bash", "input": {"id": 5}},
                    ],
                },
                {
                    "role": "user",
                    "content": [
                        {"type": "tool_result", "tool_use_id": "t", "is_error": False} | CACHED
                    ],
                },
                {"role": "system", "content": [{"type": "text", "text": "A note."} | CACHED]},
            ],
            "tools": [{"name": "Bash", "description": "Runs", "input_schema": ONE_ID}],
            "metadata": {"user_id": '{"device_id": "d", "session_id": "s"}'},
            "thinking": {"type": "adaptive", "display": "updates"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
            "diagnostics": {"previous_message_id": None},
            "safeguards": [{"type": "dangerous_tool_use"}],
        },
    ),
    "codex": (
        RESPONSES,
        {
            "instructions": "You are an agent.",
            "input": [
                {
                    "type": "message",
                    "role": "developer",
                    "content": [{"type": "input_text", "text": "a"}],
                },
                {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
                {"type": "function_call", "name": "shell", "arguments": "{}", "call_id": "c"},
                {"type": "function_call_output", "call_id": "c", "output": "done"},
            ],
            "tools": [
                {"type": "function", "name": "shell", "strict": False, "parameters": ONE_ID},
                {
                    "type": "custom",
                    "name": "apply_patch",
                    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'},
                },
                {"type": "web_search", "external_web_access": False},
            ],
            "tool_choice": "auto",
            "parallel_tool_calls": False,
            "reasoning": {"effort": "medium", "summary": "auto"},
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "s",
            "text": {"verbosity": "low"},
            "client_metadata": {"x-codex-installation-id": "i"},
        },
    ),
    "llama.cpp-web-ui": (
        CHAT,
        {
            "messages": HELLO,
            "return_progress": True,
            "sse_ping_interval": 1,
            "reasoning_format": "auto",
            "reasoning_control": True,
            "chat_template_kwargs": {"enable_thinking": True},
            "thinking_budget_tokens": 512,
            "temperature": 0.8,
            "n_predict": -1,
            "dynatemp_range": 0,
            "dynatemp_exponent": 1,
            "top_k": 40,
            "top_p": 0.95,
            "min_p": 0.05,
            "xtc_probability": 0,
            "xtc_threshold": 0.1,
            "typ_p": 1,
            "repeat_last_n": 64,
            "repeat_penalty": 1,
            "dry_multiplier": 0,
            "dry_base": 1.75,
            "dry_allowed_length": 2,
            "dry_penalty_last_n": -1,
            "samplers": ["top_k", "typ_p", "top_p", "min_p", "temperature"],
            "backend_sampling": False,
            "timings_per_token": True,
        },
    ),
    "open-webui": (CHAT, {"messages": HELLO, "stream_options": {"include_usage": True}}),
}


@pytest.mark.parametrize("name", CLIENTS)
def test_what_clients_send_by_default_is_answered(served, name):
    path, body = CLIENTS[name]
    status, events = raw(
        served, "POST", path, body | {"model": "m", "stream": True, "max_tokens": 3}
    )
    assert status == 200, events
    assert re.search(r"message_stop|response\.(in)?complete|\[DONE\]", events)
    assert '"type":"error"' not in events
