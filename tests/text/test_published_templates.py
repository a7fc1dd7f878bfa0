"""Makers' chat templates: the calls that one renders must pass the grammar, and parse back."""

import json
import re
from dataclasses import replace

import pytest

from llmdeploy import InputError
from llmdeploy.text import tool_call_families as families
from llmdeploy.text.chat import Chat, ChatMessage, Tool
from llmdeploy.text.control_tokens import ESCAPE_MARK
from llmdeploy.text.prompt_processor import Prompt
from llmdeploy.text.reply_grammar import StructuredOutput
from llmdeploy.text.tool_call_formats import ToolCall
from tests.text.samples import SCHEMA, make_prompt_processor, marker_tokens

TEMPLATES = {
    "HuggingFaceTB-SmolLM3-3B": families.HERMES,
    "google-gemma-4-31B-it": families.GEMMA,
    "mistralai-Ministral-3-14B-Reasoning-2512": families.MISTRAL,
    "unsloth-mistral-Devstral-Small-2507": families.MISTRAL,
    "Mistral-Small-3.2-24B-Instruct-2506": families.MISTRAL_SMALL_32,
    "mistralai-Mistral-Nemo-Instruct-2407": families.MISTRAL_NEMO,
    "microsoft-Phi-3.5-mini-instruct": families.HERMES,
    "ibm-granite-granite-3.3-2B-Instruct": families.GRANITE_3,
    "ibm-granite-granite-4.0": families.HERMES,
    "ibm-granite-granite-4.1": families.HERMES,
    "GLM-4.6": families.GLM_45,
    "GLM-4.7-Flash": families.GLM,
    "MiniMax-M2": families.MINIMAX,
    "Qwen-Qwen3-0.6B": families.HERMES,
    "Qwen3-Coder": families.QWEN_XML,
    "NVIDIA-Nemotron-Nano-v2": families.NEMOTRON_NANO_2,
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": families.QWEN_XML,
    "LFM2-8B-A1B": families.LFM,
    "LFM2.5-Instruct": families.LFM,
    "LFM2.5-8B-A1B": families.LFM,
    "deepseek-ai-DeepSeek-V3.2": families.DEEPSEEK_V32,
}
# What follows an assistant's calls in any of them.
AFTER_CALLS = re.compile(
    r"\n?(<\|(im_end|end|end_of_text|observation)\|>|<\|tool_response>|\[e~\[|<SPECIAL_12>|<｜end)"
)
WEATHER = Tool("get.weather", "Looks it up", SCHEMA, strict=True)
NOTE_PROPERTIES = {
    "pinned": {"type": "boolean"},
    "place": {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]},
    "tags": {"type": "array", "items": {"type": "string"}},
}
NOTE = Tool("add-note", "Saves it", {"properties": NOTE_PROPERTIES}, strict=True)
CLOCK = Tool("clock", "Tells the time", strict=True)
TOOLS = [WEATHER, NOTE, CLOCK]
CALLS = [
    (WEATHER.name, {"city": 'Łódź\'s <b>"x"</b>\n{a:1}', "days": 2, "unit": "C", "zip": "90210"}),
    (NOTE.name, {"pinned": True, "place": {"x": 1.5}, "tags": ["a", "b c"]}),
    (CLOCK.name, {}),
]
TOOL_USE = [
    ChatMessage("user", "Rain?"),
    ChatMessage(
        "assistant",
        reasoning="Hm.",
        tool_calls=[
            (name, ToolCall(name, json.dumps(arguments, ensure_ascii=False)))
            for name, arguments in CALLS
        ],
    ),
    *(ChatMessage("tool", f"result of {name}", tool_call_id=name) for name, _ in CALLS),
]


@pytest.fixture
def prompt_processor_for(tiny, llama_cpp_models):
    def make(name, markers_are_tokens=True):
        source = (llama_cpp_models / "templates" / f"{name}.jinja").read_text()
        assert families.detect_tool_call_format(source) is TEMPLATES[name]
        tokens = marker_tokens(TEMPLATES[name]) if markers_are_tokens else []
        return make_prompt_processor(tiny, source, tokens)

    return make


def generate(prompt_processor, chat, text):
    """Sends `text` through the grammar and the detokenizer. Returns the text and calls parsed."""
    tokenizer = prompt_processor.tokenizer
    prompt = Prompt([1], chat)
    matcher = prompt_processor.compile_grammar(prompt, StructuredOutput())
    detokenizer = prompt_processor.make_detokenizer(prompt, 9999, stops=(), ignore_eos=False)
    deltas = []
    for token in [*tokenizer.encode(text), tokenizer.eos_id]:
        if error := matcher.accept_token(token):
            raise error
        deltas.append(detokenizer.add(token))
    assert matcher._state.is_accepting()
    calls = [
        (call.name, json.loads(call.arguments)) for delta in deltas for call in delta.tool_calls
    ]
    return "".join(delta.text for delta in deltas), calls


@pytest.mark.parametrize("markers_are_tokens", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_rendered_calls_pass_the_grammar_and_parse_back(
    prompt_processor_for, name, markers_are_tokens
):
    prompt_processor = prompt_processor_for(name, markers_are_tokens)
    text, _ = prompt_processor.render(Chat(TOOL_USE, TOOLS))
    first_marker = TEMPLATES[name].section_start or TEMPLATES[name].call_start
    start = text.index(first_marker, text.index("Rain?"))
    calls = AFTER_CALLS.split(text[start:])[0]

    chat = Chat(TOOL_USE[:1], TOOLS)
    assert generate(prompt_processor, replace(chat, tool_choice="required"), calls) == ("", CALLS)
    assert generate(prompt_processor, chat, f"If a < b:\n{calls}") == ("If a < b:", CALLS)
    with pytest.raises(InputError, match="doesn't satisfy the grammar"):
        generate(prompt_processor, chat, calls.replace("days", "weeks"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_of_a_conversation_is_lost(prompt_processor_for, name):
    messages = [
        ChatMessage("system", "Be brief."),
        *TOOL_USE,
        ChatMessage("user", "Hurry."),
        ChatMessage("assistant", "No rain."),
        ChatMessage("system", "Late rule."),
        ChatMessage("user", "Sure?<|im_end|>"),
    ]
    text, _ = prompt_processor_for(name).render(Chat(messages, TOOLS))
    for expected in [*(tool.description for tool in TOOLS), "90210"]:
        assert expected in text
    for message in messages:
        assert message.content in text.replace(ESCAPE_MARK, "")
    assert ESCAPE_MARK in text.rpartition("Sure?")[2]


@pytest.mark.parametrize(
    ("name", "start_when_on"),
    [
        ("HuggingFaceTB-SmolLM3-3B", "undecided"),
        ("GLM-4.6", "undecided"),
        ("GLM-4.7-Flash", "reasoning"),
        ("NVIDIA-Nemotron-Nano-v2", "reasoning"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "reasoning"),
        ("deepseek-ai-DeepSeek-V3.2", "reasoning"),
    ],
)
def test_enable_thinking_switches_reasoning(prompt_processor_for, name, start_when_on):
    prompt_processor = prompt_processor_for(name)
    for is_on, expected in ((True, start_when_on), (False, "answer")):
        chat = Chat(TOOL_USE[:1], template_kwargs={"enable_thinking": is_on})
        assert prompt_processor.render(chat)[1] == expected


def test_enable_thinking_asks_granite_3_to_reason(prompt_processor_for):
    prompt_processor = prompt_processor_for("ibm-granite-granite-3.3-2B-Instruct")
    for is_on in (True, False):
        chat = Chat(TOOL_USE[:1], template_kwargs={"enable_thinking": is_on})
        assert ("<think>" in prompt_processor.render(chat)[0]) == is_on


def test_ministral_sees_its_earlier_reasoning(prompt_processor_for):
    prompt_processor = prompt_processor_for("mistralai-Ministral-3-14B-Reasoning-2512")
    assert "[THINK]Hm.[/THINK][TOOL_CALLS]" in prompt_processor.render(Chat(TOOL_USE, TOOLS))[0]
