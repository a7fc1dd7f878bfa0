"""Parsing reasoning and tool calls in every format, however the output is chunked."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmdeploy.text.output_parser import make_output_parser
from llmdeploy.text.tool_call_families import GLM_45, GRANITE_3, HERMES, LFM, LLAMA
from tests.text.samples import (
    ARGUMENTS,
    FORMAT_IDS,
    OUTPUTS,
    WEATHER,
    parse_chunks,
)

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("call_format", OUTPUTS, ids=FORMAT_IDS)
def test_each_format_parses_whole_and_letter_by_letter(call_format):
    reasoning_and_text = ("", "") if call_format is LLAMA else ("Hm.", "Look:")
    expected = (*reasoning_and_text, [(WEATHER.name, ARGUMENTS)])
    assert (
        parse_chunks(call_format, [OUTPUTS[call_format]])
        == parse_chunks(call_format, OUTPUTS[call_format])
        == expected
    )


@given(
    st.sampled_from(list(OUTPUTS)),
    st.sampled_from(["undecided", "reasoning", "answer"]),
    st.randoms(),
)
def test_damaged_output_parses_the_same_however_it_is_chunked(call_format, start, rng):
    whole = OUTPUTS[call_format]
    fragments = [
        *call_format.markers,
        " ",
        "\n",
        "{",
        "a",
        whole,
        whole[: rng.randrange(len(whole))],
    ]
    text = "".join(rng.choices(sorted(fragments), k=rng.randrange(7)))
    cuts = sorted(rng.choices(range(len(text) + 1), k=5))
    chunks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert (
        parse_chunks(call_format, chunks, start)
        == parse_chunks(call_format, text, start)
        == parse_chunks(call_format, [text], start)
    )


def test_what_only_looks_like_a_call_stays_text():
    for call_format, text in ((HERMES, 'See <tool_call>{"name": '), (LLAMA, '{"name": "Ada"} \n')):
        assert parse_chunks(call_format, text) == ("", text, [])


def test_the_line_break_before_glms_answer_is_dropped_unless_it_continues_one():
    assert parse_chunks(GLM_45, "\nYes.", start="answer") == ("", "Yes.", [])
    parser = make_output_parser(GLM_45, {}, "answer", is_continued=True)
    assert parser.feed("\nYes.", final=True).text == "\nYes."


def test_granites_answer_tags_are_text_without_reasoning():
    text = "<response>200</response>"
    assert parse_chunks(GRANITE_3, text) == ("", text, [])


TEXTS = st.text("ab'\"\\\n,:)]}=é") | st.sampled_from(["True)", "None,"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXTS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(TEXTS, values, max_size=3),
    max_leaves=5,
)


@given(
    st.dictionaries(st.sampled_from(["a", "from", "max-age", "None"]), VALUES),
    st.sampled_from([repr, json.dumps]),
)
def test_python_calls_take_any_value_as_python_or_json_writes_it(arguments, write):
    keywords = ", ".join(f"{name}={write(value)}" for name, value in arguments.items())
    calls = LFM.parse(f"[my-tool({keywords}), other()]", {})
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [
        ("my-tool", arguments),
        ("other", {}),
    ]
