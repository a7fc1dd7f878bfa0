"""Varied text, two tools, one call as each tool-call format writes it, and helpers for them."""

import json
import random
from dataclasses import replace

from gguf import TokenType

from llmdeploy.text.chat import Tool
from llmdeploy.text.output_parser import make_output_parser
from llmdeploy.text.prompt_processor import PromptProcessor
from llmdeploy.text.tool_call_formats import DEEPSEEK, GEMMA, HARMONY, HERMES, KIMI, LLAMA, QWEN_XML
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
OUTPUTS = {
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
FORMAT_IDS = ["harmony", "deepseek", "kimi", "gemma", "xml", "json", "llama"]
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


def make_prompt_processor(tiny, template, control_tokens=()):
    """Gives the tiny model another chat template, and optionally more control tokens."""
    header = with_control_tokens(header_of(tiny), control_tokens)
    header = replace(header, metadata=header.metadata | {"tokenizer.chat_template": template})
    return PromptProcessor(
        header, vocab_size=TINY_VOCAB_SIZE + len(control_tokens), context_length=1 << 16
    )
