"""Whatever the grammar of a reply allows must parse, and be valid under its schema."""

import json
import random

import jsonschema
import numpy as np
import pytest

from llmdeploy.runner.sampling_metadata import mask_words
from llmdeploy.text.chat import Chat, ChatMessage
from llmdeploy.text.prompt_processor import Prompt
from llmdeploy.text.reply_grammar import StructuredOutput
from llmdeploy.text.tool_call_families import DEEPSEEK_V32
from tests.text.samples import (
    CODE,
    FORMAT_IDS,
    OUTPUTS,
    TINY_VOCAB_SIZE,
    WEATHER,
    make_prompt_processor,
    marker_tokens,
)


def random_reply(prompt_processor, prompt, structured_output, call_format, num_added_tokens, rng):
    """Samples tokens that the grammar allows until the reply ends. Returns its deltas."""
    vocab_size = TINY_VOCAB_SIZE + num_added_tokens
    # What ends a string or the reasoning is preferred, so that a random walk ends too.
    closing_ids = [*range(TINY_VOCAB_SIZE, vocab_size), *prompt_processor.tokenizer.end_of_turn_ids]
    if (
        call_format is DEEPSEEK_V32 and num_added_tokens
    ):  # Its one token opens a further call as well.
        closing_ids.remove(prompt_processor.tokenizer.token_texts.index("｜DSML｜"))
    string_end = getattr(call_format.argument_syntax, "end", '<|"|>')
    closing_texts = [call_format.reasoning_end, string_end, "'", '"', "}", "]"]
    matcher = prompt_processor.compile_grammar(prompt, structured_output)
    detokenizer = prompt_processor.make_detokenizer(
        prompt, max_tokens=3000, stops=(), ignore_eos=False
    )
    mask = np.zeros((1, mask_words(vocab_size)), np.int32)
    deltas = []
    planned = []
    while not deltas or not deltas[-1].finish_reason:
        matcher.fill_bitmasks(mask, [])
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
        planned = planned or prompt_processor.tokenizer.encode(rng.choice(closing_texts))
        preferred = [token for token in (planned.pop(0), *closing_ids) if token in allowed]
        letters = [token for token in allowed if ord("a") <= token <= ord("z")]
        token = rng.choice(preferred or letters + allowed[:40])
        assert matcher.accept_token(token) is None
        deltas.append(detokenizer.add(token))
    return deltas


@pytest.mark.parametrize("markers_are_tokens", [pytest.param(True, marks=pytest.mark.quick), False])
@pytest.mark.parametrize("call_format", OUTPUTS, ids=FORMAT_IDS)
def test_any_path_through_the_grammar_is_a_valid_call_or_answer(
    tiny, call_format, markers_are_tokens
):
    added_tokens = [*marker_tokens(call_format), "<|return|>"] if markers_are_tokens else []
    template = " ".join(call_format.template_signature)
    prompt_processor = make_prompt_processor(tiny, template, added_tokens)
    rng = random.Random(0)
    cases = [
        (WEATHER, StructuredOutput()),
        (CODE, StructuredOutput()),
        (None, StructuredOutput(json_schema=CODE.schema)),
    ] * 4
    for tool, structured_output in cases:
        chat = Chat(
            [ChatMessage("user", "a")], [tool] if tool else [], "required" if tool else "auto"
        )
        prompt = Prompt([1], chat, output_start="undecided")
        deltas = random_reply(
            prompt_processor, prompt, structured_output, call_format, len(added_tokens), rng
        )
        calls = [call for delta in deltas for call in delta.tool_calls]
        text = "".join(delta.text for delta in deltas)
        assert deltas[-1].finish_reason == ("tool_calls" if tool else "stop"), text
        if tool:
            assert not text.strip()
            assert {call.name for call in calls} == {tool.name}
            for call in calls:
                jsonschema.validate(json.loads(call.arguments), tool.schema)
        else:
            jsonschema.validate(json.loads(text), CODE.schema)
