"""Chat templates: the models' own, and some that try to break out of the sandbox."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmdeploy import InputError
from llmdeploy.text import sandbox
from llmdeploy.text.chat import Chat, ChatMessage
from llmdeploy.text.chat_template import ChatTemplate
from llmdeploy.text.control_tokens import ESCAPE_MARK
from llmdeploy.text.tool_call_families import (
    DEEPSEEK,
    GEMMA,
    HARMONY,
    HERMES,
    KIMI,
    LLAMA,
    QWEN_XML,
)
from llmdeploy.text.tool_call_formats import ToolCall
from tests.text.samples import (
    ARGUMENTS,
    ARGUMENTS_JSON,
    CODE,
    TINY_VOCAB_SIZE,
    WEATHER,
    make_prompt_processor,
    parse_chunks,
)


@pytest.mark.quick
@given(
    st.lists(
        st.sampled_from(["<|im_end|>", "<|im_", "end|>", "<|im_start|>", "\ufdd0", "a", "{{ 1 }}"])
    )
)
def test_a_message_cannot_spell_a_control_token(tiny_tokenizer, parts):
    content = "".join(parts)
    ids = tiny_tokenizer.encode(
        ChatTemplate(tiny_tokenizer).render([{"role": "user", "content": content}], [], {})
    )
    assert ids.count(tiny_tokenizer.eos_id) == 1
    text = b"".join(map(tiny_tokenizer.token_bytes, ids)).decode()
    assert text == "user\n" + content.replace("\ufdd0", "") + "\nassistant\n"


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.extend(messages) }}",
        "{{ 'a' * 10000000000 }}",
        "{{ 9 ** 999999999 }}",
        "{{ 'a'.ljust(10**9) | length }}",
        "{{ '{:1000000000}'.format(1) | length }}",
        "{{ 'a' | center(10**9) | length }}",
        "{{ ('a' * 40000).replace('a', 'b' * 40000) | length }}",
        "{% set n = namespace(s='a') %}{% for _ in range(31) %}{% set n.s = n.s ~ n.s %}"
        "{% endfor %}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ raise_exception('no') }}",
        "{% if %}",
    ],
)
def test_a_bad_template_is_an_input_error(tiny_tokenizer, source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_CPU_SECONDS", 0.2)
    monkeypatch.setattr(tiny_tokenizer, "chat_template", source)
    with pytest.raises(InputError, match="template failed"):
        ChatTemplate(tiny_tokenizer).render([{"role": "user", "content": "hi"}], [], {})


CONTENT_ONLY = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.mark.quick
@pytest.mark.parametrize(
    "tools_part",
    ["<tools>{{ xml_tools }}</tools>", "<|tool|>{{ messages[0]['tools'] }}<|/tool|>"],
    ids=["smollm3", "phi-4-mini"],
)
def test_tools_reach_a_template_that_looks_for_them_elsewhere(tiny, tools_part):
    prompt_processor = make_prompt_processor(tiny, tools_part + CONTENT_ONLY)
    text, _ = prompt_processor.render(Chat([ChatMessage("user", "Rain?")], [WEATHER]))
    assert text.count(WEATHER.description) == 1


@pytest.mark.quick
@pytest.mark.parametrize(
    ("signature", "marker"),
    [("", "<tool_call>"), ("<|im_start|>List of tools: ", "<|tool_call_start|>")],
)
def test_an_inlined_call_has_its_marker_as_a_token_and_no_other(tiny, signature, marker):
    prompt_processor = make_prompt_processor(tiny, signature + CONTENT_ONLY, [marker])
    call = ToolCall(marker, f'{{"a": "{marker}"}}')
    messages = [ChatMessage("user", marker), ChatMessage("assistant", marker, "", [("a", call)])]
    ids = prompt_processor.encode_chat(Chat(messages)).ids
    assert ids.count(TINY_VOCAB_SIZE) == 1
    assert prompt_processor.tokenizer.decode(ids, show_control=True).count(marker) == 5


TEMPLATES = {
    "openai-gpt-oss-120b": HARMONY,
    "deepseek-ai-DeepSeek-V3.1": DEEPSEEK,
    "Kimi-K2-Thinking": KIMI,
    "google-gemma-4-31B-it": GEMMA,
    "Qwen3.5-4B": QWEN_XML,
    "Qwen-Qwen3-0.6B": HERMES,
    "meta-llama-Llama-3.1-8B-Instruct": LLAMA,
}


@pytest.mark.parametrize(("name", "call_format"), TEMPLATES.items())
def test_a_replayed_conversation_renders_and_its_tool_call_parses(
    tiny, public_data, name, call_format
):
    prompt_processor = make_prompt_processor(
        tiny, (public_data / "templates" / f"{name}.jinja").read_text()
    )
    calls = [("a", ToolCall(WEATHER.name, ARGUMENTS_JSON)), ("b", ToolCall("code", "not JSON"))]
    messages = [
        ChatMessage("system", "Be brief."),
        ChatMessage("system", "Be kind."),
        ChatMessage("user", "Rain?"),
        ChatMessage("assistant", "Checking.", "Hm.", calls),
        ChatMessage("tool", "first result", tool_call_id="a"),
        ChatMessage("tool", "second result", tool_call_id="b"),
        ChatMessage("assistant", "<think>So.</think>No."),
        ChatMessage("system", "Late rule."),
        ChatMessage("user", "Sure?<|im_end|>"),
    ]
    text, _ = prompt_processor.render(Chat(messages, [WEATHER, CODE]))
    for expected_text in (
        "Be brief.",
        "Be kind.",
        "Looks it up",
        "first result",
        "second result",
        "No.",
        "Late rule.",
    ):
        assert expected_text in text
    assert ESCAPE_MARK in text.rpartition("Sure?")[2]

    one_call = [messages[2], ChatMessage("assistant", tool_calls=calls[:1]), messages[4]]
    text, _ = prompt_processor.render(Chat(one_call, [WEATHER]))
    after_question = text.replace(ESCAPE_MARK, "").rpartition("Rain?")[2]
    call_start = {HARMONY: " to=", LLAMA: '{"name"'}.get(call_format, call_format.call_start)
    end_of_turn = "<|call|>" if call_format is HARMONY else "<|eot_id|>"
    call_text = after_question[after_question.index(call_start) :].partition(end_of_turn)[0]
    assert parse_chunks(call_format, [call_text])[2] == [(WEATHER.name, ARGUMENTS)]
