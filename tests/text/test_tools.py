"""Reasoning, tool calls and their grammars in every dialect, against the makers' own templates."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmdeploy.engine.sampling_metadata import mask_words
from llmdeploy.text.chat import Chat, Tool, Turn
from llmdeploy.text.dialects import DIALECTS, HARMONY, LLAMA, PLAIN, Call
from llmdeploy.text.marks import TEXT_MARK
from llmdeploy.text.prompting import Prompt, Prompter
from llmdeploy.text.reader import reader_for
from llmdeploy.text.reply_grammar import Format
from tests.kit.editing import header_of

_, DEEPSEEK, KIMI, GEMMA, XML, *_ = DIALECTS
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
J = json.dumps(ARGUMENTS)
OUTPUTS = {
    HARMONY: "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    "<|channel|>commentary<|message|>Look:<|end|><|start|>assistant<|channel|>commentary "
    f"to=functions.get.weather <|constrain|>json<|message|>{J}",
    DEEPSEEK: "<think>Hm.</think>Look:<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get.weather"
    f"<｜tool▁sep｜>{J}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    KIMI: "<think>Hm.</think>Look:<|tool_calls_section_begin|><|tool_call_begin|>"
    f"functions.get.weather:0<|tool_call_argument_begin|>{J}"
    "<|tool_call_end|><|tool_calls_section_end|>",
    GEMMA: '<|channel>thought\nHm.\n<channel|>Look:<|tool_call>call:get.weather{city:<|"|>'
    + ARGUMENTS["city"]
    + '<|"|>,days:2,hours:[true],zip:<|"|>90210<|"|>}<tool_call|>',
    XML: "<think>\nHm.\n</think>\n\nLook:\n\n<tool_call>\n<function=get.weather>\n"
    f"<parameter=city>\n{ARGUMENTS['city']}\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "<parameter=hours>\n[true]\n</parameter>\n<parameter=zip>\n90210\n</parameter>\n"
    "</function>\n</tool_call>",
    PLAIN: "<think>\nHm.\n</think>\n\nLook:\n<tool_call>\n"
    f'{{"name": "get.weather", "arguments": {J}}}\n</tool_call>',
    LLAMA: f'{{"name": "get.weather", "parameters": {J}}}',
}
NAMES = ["harmony", "deepseek", "kimi", "gemma", "xml", "json", "llama"]


def read(dialect, chunks, start="open"):
    reader = reader_for(dialect, {WEATHER.name: SCHEMA}, start)
    parts = [*map(reader.feed, chunks), reader.feed("", final=True)]
    calls = [(call.name, json.loads(call.arguments)) for each in parts for call in each.calls]
    return "".join(p.reasoning for p in parts), "".join(p.text for p in parts), calls


def prompter_for(tiny, template, tokens=()):
    header = header_of(tiny)
    more = {
        "tokenizer.ggml.tokens": header.metadata["tokenizer.ggml.tokens"]
        + [t.encode() for t in tokens],
        "tokenizer.ggml.token_type": [
            *header.metadata["tokenizer.ggml.token_type"],
            *[3] * len(tokens),
        ],
        "tokenizer.chat_template": template,
    }
    return Prompter(replace(header, metadata=header.metadata | more), 384 + len(tokens), 1 << 16)


@pytest.mark.parametrize("dialect", OUTPUTS, ids=NAMES)
def test_each_dialect_is_read_whole_and_letter_by_letter(dialect):
    around = ("", "") if dialect is LLAMA else ("Hm.", "Look:")
    expected = (*around, [(WEATHER.name, ARGUMENTS)])
    assert read(dialect, [OUTPUTS[dialect]]) == read(dialect, OUTPUTS[dialect]) == expected


@given(st.sampled_from(list(OUTPUTS)), st.sampled_from(["open", "thought", "answer"]), st.randoms())
def test_damaged_output_parses_the_same_however_it_is_chunked(dialect, start, rng):
    whole = OUTPUTS[dialect]
    scraps = [*dialect.markers, " ", "\n", "{", "a", whole, whole[: rng.randrange(len(whole))]]
    text = "".join(rng.choices(sorted(scraps), k=rng.randrange(7)))
    cuts = sorted(rng.choices(range(len(text) + 1), k=5))
    chunks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert (
        read(dialect, chunks, start) == read(dialect, text, start) == read(dialect, [text], start)
    )


def test_what_only_looks_like_a_call_stays_text():
    for dialect, text in ((PLAIN, 'See <tool_call>{"name": '), (LLAMA, '{"name": "Ada"} \n')):
        assert read(dialect, text) == ("", text, [])


@pytest.mark.parametrize("as_tokens", [True, False])
@pytest.mark.parametrize("dialect", OUTPUTS, ids=NAMES)
def test_any_way_through_the_grammar_is_a_valid_call_or_answer(tiny, dialect, as_tokens):
    markers = sorted(m for m in dialect.markers if m.count("<") == 1 and m[-1] == ">")
    tokens = [*markers, "<|return|>"] * as_tokens
    prompter, rng = prompter_for(tiny, dialect.sign, tokens), random.Random(0)
    # What ends a string or a thought, so that a random walk ends too.
    favourites = [*range(384, 384 + len(tokens)), *prompter.tokenizer.turn_ends]
    closers = [dialect.thought[1], '<|"|>', "\n</parameter>\n", '"', "}", "]"]
    cases = [(WEATHER, Format()), (CODE, Format()), (None, Format(json_schema=CODE.schema))] * 4
    for tool, wanted in cases:
        chat = Chat([Turn("user", "a")], [tool] if tool else [], "required" if tool else "auto")
        prompt = Prompt([1], chat, "open")
        matcher, reply = prompter.matcher(prompt, wanted), prompter.reply(prompt, 3000, (), False)
        mask, pieces, planned = np.zeros((1, mask_words(384 + len(tokens))), np.int32), [], []
        while not pieces or not pieces[-1].finish:
            matcher.fill(mask, [])
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
            planned = planned or prompter.tokenizer.encode(rng.choice(closers))
            options = [t for t in (planned.pop(0), *favourites) if t in allowed]
            token = rng.choice(options or [t for t in allowed if 96 < t < 123] + allowed[:40])
            assert matcher.accept(token) is None
            pieces.append(reply.add(token))
        calls, text = [c for p in pieces for c in p.calls], "".join(p.text for p in pieces)
        assert pieces[-1].finish == ("tool_calls" if tool else "stop"), text
        for written in [call.arguments for call in calls] if tool else [text]:
            jsonschema.validate(json.loads(written), (tool or CODE).schema)
        assert not tool or not text.strip() and {call.name for call in calls} == {tool.name}


TEMPLATES = {
    "openai-gpt-oss-120b": HARMONY,
    "deepseek-ai-DeepSeek-V3.1": DEEPSEEK,
    "Kimi-K2-Thinking": KIMI,
    "google-gemma-4-31B-it": GEMMA,
    "Qwen3.5-4B": XML,
    "Qwen-Qwen3-0.6B": PLAIN,
    "meta-llama-Llama-3.1-8B-Instruct": LLAMA,
}


@pytest.mark.parametrize(("name", "dialect"), TEMPLATES.items())
def test_a_replayed_conversation_renders_and_its_call_reads_back(tiny, public_data, name, dialect):
    prompter = prompter_for(tiny, (public_data / "templates" / f"{name}.jinja").read_text())
    calls = [("a", Call(WEATHER.name, J)), ("b", Call("code", "not JSON"))]
    turns = [
        Turn("system", "Be brief."),
        Turn("system", "Be kind."),
        Turn("user", "Rain?"),
        Turn("assistant", "Checking.", "Hm.", calls),
        Turn("tool", "first result", call_id="a"),
        Turn("tool", "second result", call_id="b"),
        Turn("assistant", "<think>So.</think>No."),
        Turn("system", "Late rule."),
        Turn("user", "Sure?<|im_end|>"),
    ]
    text, _ = prompter.render(Chat(turns, [WEATHER, CODE]))
    for said in (
        "Be brief.",
        "Be kind.",
        "Looks it up",
        "first result",
        "second result",
        "No.",
        "Late rule.",
    ):
        assert said in text
    assert TEXT_MARK in text.rpartition("Sure?")[2]

    called = [turns[2], Turn("assistant", calls=calls[:1]), turns[4]]
    written = (
        prompter.render(Chat(called, [WEATHER]))[0].replace(TEXT_MARK, "").rpartition("Rain?")[2]
    )
    opening = {HARMONY: " to=", LLAMA: '{"name"'}.get(dialect, dialect.call[0])
    written = written[written.index(opening) :].partition(
        "<|call|>" if dialect is HARMONY else "<|eot_id|>"
    )[0]
    assert read(dialect, [written])[2] == [(WEATHER.name, ARGUMENTS)]
