"""Parsing reasoning and tool calls in every format, however the output is chunked."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmdeploy.text.tool_call_formats import HERMES, LLAMA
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
