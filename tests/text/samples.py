"""Varied text, two tools, one call as each tool-call format writes it, and helpers for them."""

import json
import random
import re
from dataclasses import replace

from gguf import TokenType

from llmdeploy.text import tool_call_families as families
from llmdeploy.text.chat import Tool
from llmdeploy.text.output_parser import make_output_parser
from llmdeploy.text.prompt_processor import PromptProcessor
from llmdeploy.text.tool_call_families import (
    DEEPSEEK,
    DEEPSEEK_V32,
    GEMMA,
    GLM,
    GLM_45,
    GRANITE_3,
    HARMONY,
    HERMES,
    KIMI,
    LFM,
    LLAMA,
    MINIMAX,
    MISTRAL,
    MISTRAL_NEMO,
    MISTRAL_SMALL_32,
    NEMOTRON_NANO_2,
    PHI_4_MINI,
    QWEN_XML,
)
from llmdeploy.text.tool_call_formats import ToolCallFormat
from tests.kit.editing import header_of

TINY_VOCAB_SIZE = 384
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "hours": {"type": "array", "items": {"type": "boolean"}},
        "unit": {"enum": ["C", "F"]},
        "zip": {"type": "string"},
    },
    "required": ["city", "days"],
}
WEATHER = Tool("get.weather", "Looks it up", SCHEMA)
CODE = Tool(
    "code",
    parameters={
        "properties": {"id": {"type": "string", "pattern": "^[a-c]{2}$"}},
        "required": ["id"],
        "additionalProperties": False,
    },
)
ARGUMENTS = {"city": 'Łódź, "PL" {a:1}\n</tool_call>', "days": 2, "hours": [True], "zip": "90210"}
ARGUMENTS_JSON = json.dumps(ARGUMENTS)
_JSON_CALL = f'{{"name": "get.weather", "arguments": {ARGUMENTS_JSON}}}'
_UNQUOTED = {"city": ARGUMENTS["city"], "days": "2", "hours": "[true]", "zip": "90210"}


def _each_argument(layout):
    return "".join(
        layout.format(name=name, value=value, is_string=json.dumps(name in ("city", "zip")))
        for name, value in _UNQUOTED.items()
    )


OUTPUTS = {
    DEEPSEEK_V32: "<think>Hm.</think>Look:\n\n<｜DSML｜function_calls>\n"
    '<｜DSML｜invoke name="get.weather">\n'
    + _each_argument(
        '<｜DSML｜parameter name="{name}" string="{is_string}">{value}</｜DSML｜parameter>\n'
    )
    + "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    MINIMAX: '<think>\nHm.\n</think>\n\nLook:\n<minimax:tool_call>\n<invoke name="get.weather">\n'
    + _each_argument('<parameter name="{name}">{value}</parameter>\n')
    + "</invoke>\n</minimax:tool_call>",
    GLM: "<think>Hm.</think>Look:<tool_call>get.weather"
    + _each_argument("<arg_key>{name}</arg_key><arg_value>{value}</arg_value>")
    + "</tool_call>",
    GLM_45: "\n<think>Hm.</think>\nLook:\n<tool_call>get.weather\n"
    + _each_argument("<arg_key>{name}</arg_key>\n<arg_value>{value}</arg_value>\n")
    + "</tool_call>",
    MISTRAL: f"[THINK]Hm.[/THINK]Look:[TOOL_CALLS]get.weather[ARGS]{ARGUMENTS_JSON}",
    MISTRAL_SMALL_32: "[THINK]Hm.[/THINK]Look:[TOOL_CALLS]get.weather[CALL_ID]aB3dE5gH7"
    f"[ARGS]{ARGUMENTS_JSON}",
    MISTRAL_NEMO: f"<think>Hm.</think>Look:[TOOL_CALLS][{_JSON_CALL}]",
    NEMOTRON_NANO_2: f"<think>\nHm.\n</think>\n\nLook:\n<TOOLCALL>[{_JSON_CALL}]</TOOLCALL>\n",
    PHI_4_MINI: f"<think>Hm.</think>Look:<|tool_call|>[{_JSON_CALL}]<|/tool_call|>",
    GRANITE_3: f"<think>Hm.</think><response>Look:</response><|tool_call|>[{_JSON_CALL}]",
    LFM: f"<think>Hm.</think>Look:<|tool_call_start|>[get.weather(city='{ARGUMENTS['city']}', "
    'days=2, hours=[True], zip="90210")]<|tool_call_end|>',
    HARMONY: "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    "<|channel|>commentary<|message|>Look:<|end|><|start|>assistant<|channel|>commentary "
    f"to=functions.get.weather <|constrain|>json<|message|>{ARGUMENTS_JSON}",
    DEEPSEEK: "<think>Hm.</think>Look:<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get.weather"
    f"<｜tool▁sep｜>{ARGUMENTS_JSON}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    KIMI: "<think>Hm.</think>Look:<|tool_calls_section_begin|><|tool_call_begin|>"
    f"functions.get.weather:0<|tool_call_argument_begin|>{ARGUMENTS_JSON}"
    "<|tool_call_end|><|tool_calls_section_end|>",
    GEMMA: '<|channel>thought\nHm.\n<channel|>Look:<|tool_call>call:get.weather{city:<|"|>'
    + ARGUMENTS["city"]
    + '<|"|>,days:2,hours:[true],zip:<|"|>90210<|"|>}<tool_call|>',
    QWEN_XML: "<think>\nHm.\n</think>\n\nLook:\n\n<tool_call>\n<function=get.weather>\n"
    f"<parameter=city>\n{ARGUMENTS['city']}\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "<parameter=hours>\n[true]\n</parameter>\n<parameter=zip>\n90210\n</parameter>\n"
    "</function>\n</tool_call>",
    HERMES: "<think>\nHm.\n</think>\n\nLook:\n<tool_call>\n"
    f'{{"name": "get.weather", "arguments": {ARGUMENTS_JSON}}}\n</tool_call>',
    LLAMA: f'{{"name": "get.weather", "parameters": {ARGUMENTS_JSON}}}',
}
_FORMAT_NAMES = {
    value: name.lower() for name, value in vars(families).items() if type(value) is ToolCallFormat
}
FORMAT_IDS = [_FORMAT_NAMES[call_format] for call_format in OUTPUTS]
FRAGMENTS = (  # noqa: SIM905
    "the| | |  |   |\n|\n\n|\r\n|\t|Hello|world|HTTPServer|it's|WE'LL|1|23|4567|3.14|...|?!|(x)|/|"
    "é|Straße|日本語|привет|🦙|e\u0301|\u00a0|½|_|<b>|$+^|한글|ひらがな|，。|١٢٣|.get|camelCase"
).split("|")


def generated_text(seed, without=()):
    fragments = [fragment for fragment in FRAGMENTS if fragment not in without]
    return "".join(random.Random(seed).choices(fragments, k=1500))


def parse_chunks(call_format, chunks, start="undecided"):
    """Returns the reasoning, the text, and the name and arguments of each tool call."""
    parser = make_output_parser(call_format, {WEATHER.name: SCHEMA}, start)
    outputs = [*map(parser.feed, chunks), parser.feed("", final=True)]
    reasoning = "".join(output.reasoning for output in outputs)
    text = "".join(output.text for output in outputs)
    calls = [call for output in outputs for call in output.tool_calls]
    return reasoning, text, [(call.name, json.loads(call.arguments)) for call in calls]


def with_control_tokens(header, tokens):
    """Returns a header whose vocabulary ends with these control tokens."""
    metadata = dict(header.metadata)
    texts = [token.encode() for token in tokens]
    types = [TokenType.CONTROL] * len(tokens)
    metadata["tokenizer.ggml.tokens"] = [*metadata["tokenizer.ggml.tokens"], *texts]
    metadata["tokenizer.ggml.token_type"] = [*metadata["tokenizer.ggml.token_type"], *types]
    return replace(header, metadata=metadata)


def marker_tokens(call_format):
    """The tokens that the markers are made of in the family's vocabulary."""
    markers = "\n".join(call_format.markers)
    if "｜DSML｜" in markers:
        return ["｜DSML｜", "<think>", "</think>"]
    return sorted(set(re.findall(r"<[^<>\s]+>|\[[A-Z_/]+\]", markers)) - {"</invoke>"})


def make_prompt_processor(tiny, template, control_tokens=()):
    """Gives the tiny model another chat template, and optionally more control tokens."""
    header = with_control_tokens(header_of(tiny), control_tokens)
    header = replace(header, metadata=header.metadata | {"tokenizer.chat_template": template})
    return PromptProcessor(
        header, vocab_size=TINY_VOCAB_SIZE + len(control_tokens), context_length=1 << 16
    )
