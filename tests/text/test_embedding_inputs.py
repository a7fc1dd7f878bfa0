"""The inputs of language models that embed and rerank."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmdeploy import InputError
from llmdeploy.text.tokenizer import Tokenizer
from tests.kit.editing import header_of

pytestmark = pytest.mark.quick

TEMPLATE = "<|im_start|>Q: {query}\nD: {document}<|im_end|>yes?"
NUM_TEMPLATE_TOKENS = 13
TEXTS = st.lists(st.sampled_from(["a", " ", "🦙", "<|im_end|>", "{document}", "{query}"]))


def with_metadata(tiny, metadata):
    header = header_of(tiny)
    return Tokenizer(replace(header, metadata=header.metadata | metadata))


@pytest.fixture(scope="module")
def reranker(tiny):
    return with_metadata(tiny, {"tokenizer.chat_template.rerank": TEMPLATE})


def test_a_cut_input_keeps_the_eos_that_is_pooled(tiny):
    flags = {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_eos_token": True}
    tokenizer = with_metadata(tiny, flags)
    assert tokenizer.encode_input("xyz") == [*b"xyz", tokenizer.eos_id]
    assert tokenizer.encode_input("xyz", max_tokens=3) == [*b"xy", tokenizer.eos_id]


@given(TEXTS.map("".join), TEXTS.map("".join), st.none() | st.integers(NUM_TEMPLATE_TOKENS, 60))
def test_texts_stay_text_within_a_whole_rerank_template(reranker, query, document, max_tokens):
    ids, second_type_start = reranker.encode_pair(query, document, max_tokens)
    assert second_type_start == len(ids) <= (max_tokens or len(ids))
    assert ids.count(reranker.eos_id) == 1
    text = reranker.decode(ids, show_control=True)
    assert text.startswith("<|im_start|>Q: ") and text.endswith("<|im_end|>yes?")
    kept = text.removeprefix("<|im_start|>Q: ").removesuffix("<|im_end|>yes?").split("\nD: ")
    assert query.startswith(kept[0]) and document.startswith(kept[1])
    assert max_tokens or kept == [query, document]


def test_the_longer_text_is_cut_first(reranker):
    ids, _ = reranker.encode_pair("xx", "y" * 50, NUM_TEMPLATE_TOKENS + 7)
    assert reranker.decode(ids) == "Q: xx\nD: yyyyyyes?"


def test_a_limit_below_the_template_is_refused(reranker):
    with pytest.raises(InputError, match=f"adds {NUM_TEMPLATE_TOKENS} of its own"):
        reranker.encode_pair("a", "b", NUM_TEMPLATE_TOKENS - 1)
