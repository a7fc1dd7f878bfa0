"""The incremental detokenizer: stop strings, and characters that span several tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmdeploy.text.detokenizer import Detokenizer
from llmdeploy.text.output_parser import OutputParser

pytestmark = pytest.mark.quick


@given(st.text("abé🦙", min_size=1), st.lists(st.text("abé🦙", min_size=1, max_size=3), max_size=3))
def test_the_text_ends_before_the_stop_string_that_is_complete_first(tiny_tokenizer, text, stops):
    data = text.encode()  # Each byte is a token, so every long character is split.
    reply = Detokenizer(tiny_tokenizer, OutputParser(), max_tokens=len(data), stops=stops)
    deltas = []
    for byte in data:
        deltas.append(reply.add(byte))
        if deltas[-1].finish_reason:
            break
    found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
    assert "".join(delta.text for delta in deltas) == (text[: min(found)[1]] if found else text)
    assert deltas[-1].finish_reason == ("stop" if found else "length")


def test_invalid_utf8_is_replaced_and_the_end_token_stops(tiny_tokenizer):
    reply = Detokenizer(tiny_tokenizer, OutputParser(), max_tokens=9)
    deltas = [reply.add(token) for token in (0xFF, 97, 0xC3, tiny_tokenizer.eos_id)]
    assert ("".join(delta.text for delta in deltas), deltas[-1].finish_reason) == (
        "\ufffda\ufffd",
        "stop",
    )
