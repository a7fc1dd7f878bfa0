"""A schema's numbers are kept exactly or refused, in an answer and in each format's calls."""

import json
import random
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from llmdeploy import InputError
from llmdeploy.runner.sampling_metadata import mask_words
from llmdeploy.serve.json_body import parse_json
from llmdeploy.text.chat import Chat, ChatMessage, Tool
from llmdeploy.text.grammar import is_token_allowed
from llmdeploy.text.output_parser import make_output_parser
from llmdeploy.text.prompt_processor import Prompt
from llmdeploy.text.reply_grammar import StructuredOutput
from tests.text.samples import (
    FORMAT_IDS,
    OUTPUTS,
    SCHEMA,
    TINY_VOCAB_SIZE,
    make_prompt_processor,
)

INEXACT = [
    '{"enum": [1234567890123456789]}',
    '{"type": "integer", "const": -9007199254740993}',
    '{"type": "integer", "const": 1e22}',
    '{"const": {"ids": [1152921504606846977]}}',
    '{"const": 0.1234567890123456789}',
    '{"const": 1e-999}',
    '{"type": "integer", "minimum": 9007199254740993}',
    '{"type": "integer", "exclusiveMinimum": 9007199254740992}',
    '{"type": "integer", "maximum": 18446744073709551615}',
    '{"type": "number", "maximum": 0.99999999999999999999}',
    '{"type": "array", "items": {"type": "integer", "multipleOf": 4000000000}}',
    '{"allOf": [{"type": "integer", "multipleOf": 65537}, {"multipleOf": 65539}]}',
]


@pytest.fixture(scope="module")
def prompt_processor(tiny):
    return make_prompt_processor(tiny, "")


def accepts(prompt_processor, matcher, text):
    """Whether the grammar allows all of `text`. The tiny model's ids below 256 are bytes."""
    matcher = matcher.fork()
    mask = np.zeros((1, mask_words(TINY_VOCAB_SIZE)), np.int32)
    for token in [*text.encode(), prompt_processor.tokenizer.eos_id]:
        matcher.fill_bitmasks(mask, [])
        if not is_token_allowed(mask[0], token):
            return False
        assert matcher.accept_token(token) is None
    return True


@pytest.mark.parametrize("call_format", OUTPUTS, ids=FORMAT_IDS)
def test_what_a_float_would_change_is_refused_by_name(tiny, call_format):
    prompt_processor = make_prompt_processor(tiny, " ".join(call_format.template_signature))
    for text in INEXACT:
        schema = parse_json(text)
        tool = Tool("f", parameters={"properties": {"default": schema}}, strict=True)
        for tools, structured_output in (
            ([tool], StructuredOutput()),
            ([], StructuredOutput(json_schema=schema)),
            ([], StructuredOutput(grammar=f"start: %json {text}")),
        ):
            with pytest.raises(InputError, match=r"enforced: (enum|const|\w+mum|multipleOf) -?\d"):
                prompt_processor.compile_grammar(
                    Prompt([1], Chat([ChatMessage("user", "a")], tools)), structured_output
                )


@pytest.mark.quick
@pytest.mark.parametrize(
    "number", ["9007199254740992", "1000000000000000000", "0.30000000000000004", "-0.0000001"]
)
def test_a_literal_that_a_float_holds_is_kept(prompt_processor, number):
    schema = parse_json(f'{{"const": {number}, "default": 1234567890123456789}}')
    matcher = prompt_processor.compile_grammar(Prompt([1]), StructuredOutput(json_schema=schema))
    assert accepts(prompt_processor, matcher, number)
    assert not accepts(prompt_processor, matcher, number[:-1] + "3")


@pytest.mark.quick
def test_the_limit_of_int64_is_kept(prompt_processor):
    schema = {"type": "integer", "minimum": 0, "maximum": 2**63 - 1}
    matcher = prompt_processor.compile_grammar(Prompt([1]), StructuredOutput(json_schema=schema))
    assert [accepts(prompt_processor, matcher, str(2**63 - n)) for n in (1, 0)] == [True, False]


def test_a_range_allows_just_the_numbers_within_it(prompt_processor):
    rng = random.Random(0)
    values = ["-2.5", "-1.5", "-1", "-0.5", "-0.05", "0", "0.001", "0.25", "1", "1.05", "3", "100"]
    tests = {
        "minimum": Fraction.__ge__,
        "exclusiveMinimum": Fraction.__gt__,
        "maximum": Fraction.__le__,
        "exclusiveMaximum": Fraction.__lt__,
        "multipleOf": lambda value, step: value % step == 0,
    }
    for _ in range(150):
        low = rng.randrange(len(values) - 1)
        high = min(low + rng.choice([1, 2, 7]), len(values) - 1)
        limits = {
            rng.choice(["minimum", "exclusiveMinimum"]): values[low],
            rng.choice(["maximum", "exclusiveMaximum"]): values[high],
            "multipleOf": rng.choice(["0.25", "0.05", "3"]),
        }
        limits = {key: value for key, value in limits.items() if rng.random() < 0.7}
        kind = rng.choice(["number", "number", "integer"])
        schema = {"type": kind} | {key: json.loads(value) for key, value in limits.items()}
        valid = {
            text: all(tests[key](Fraction(text), Fraction(v)) for key, v in limits.items())
            and (kind == "number" or "." not in text)
            for text in values
        }
        try:
            matcher = prompt_processor.compile_grammar(
                Prompt([1]), StructuredOutput(json_schema=schema)
            )
        except InputError:
            assert not any(valid.values()) or "." in limits.get("multipleOf", ""), schema
            continue
        for text, expected in valid.items():
            spellings = [text, f"{Decimal(text):.3f}", f"{Decimal(text):.2f}"]
            equal = [s for s in spellings if Decimal(s) == Decimal(text)]
            allowed = any(accepts(prompt_processor, matcher, s) for s in equal)
            # With a fractional multipleOf, llguidance misses some values that end in a zero.
            missed = "." in limits.get("multipleOf", "") and f"{Decimal(text):.2f}"[-1] == "0"
            assert allowed == expected or (missed and not allowed), (schema, text)
        assert valid["0"] or not accepts(prompt_processor, matcher, "-0"), schema


@pytest.mark.quick
@pytest.mark.parametrize("call_format", OUTPUTS, ids=FORMAT_IDS)
@pytest.mark.parametrize("number", ["1234567890123456789", "0.99999999999999999999", "1e999"])
def test_a_call_keeps_the_digits_that_the_model_wrote(call_format, number):
    output = OUTPUTS[call_format].replace("2", number, 1)
    (call,) = (
        make_output_parser(call_format, {"get.weather": SCHEMA}, "undecided")
        .feed(output, final=True)
        .tool_calls
    )
    assert f'"days": {number},' in call.arguments


@pytest.mark.quick
def test_a_tool_that_is_not_strict_is_not_refused_for_its_numbers(tiny):
    loose = Tool("a", parameters={"properties": {"id": parse_json(INEXACT[0])}})
    chat = Chat([ChatMessage("user", "a")], [loose, Tool("b", strict=True)])
    for sign in ("<parameter=", ""):
        assert make_prompt_processor(tiny, sign).compile_grammar(
            Prompt([1], chat), StructuredOutput()
        )


def test_a_grammar_that_would_fill_the_memory_is_refused(prompt_processor):
    schema = {"type": "integer", "multipleOf": 400_000_003}
    with pytest.raises(InputError, match="cannot be enforced: it (needs more|ran for more)"):
        prompt_processor.compile_grammar(Prompt([1]), StructuredOutput(json_schema=schema))
    assert prompt_processor.compile_grammar(Prompt([1]), StructuredOutput(regex="a"))
