"""The tokenizer, against published vocabularies and llama.cpp."""

from dataclasses import replace

import pytest
from gguf.vocab import bytes_to_unicode
from hypothesis import given
from hypothesis import strategies as st

from llmdeploy import InputError
from llmdeploy.text.pre_tokenizers import PRE_TOKENIZERS
from llmdeploy.text.tokenizer import Tokenizer
from llmdeploy.text.vocabulary import check_tokenizer
from tests.kit.editing import header_of, rewrite
from tests.text.oracles import assert_gives_expected_ids, llama_cpp_ids
from tests.text.samples import FRAGMENTS, TINY_VOCAB_SIZE, generated_text, with_control_tokens


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "phi-3", "deepseek-llm"])
def test_published_vocabularies_give_their_expected_ids(public_data, name):
    assert_gives_expected_ids(public_data / "vocab" / f"ggml-vocab-{name}.gguf")


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_generated_text_agrees_with_llama_cpp(public_data, llama_cpp, name, tmp_path):
    path = public_data / "vocab" / f"ggml-vocab-{name}.gguf"
    text = generated_text(0)
    expected = llama_cpp_ids(llama_cpp("llama-tokenize"), path, text, tmp_path)
    assert Tokenizer(header_of(path)).encode(text) == expected


def pairing_vocabulary(symbols, text):
    """Joins every two neighbours of a text, so that each cut between words changes the ids."""
    pairs = list(dict.fromkeys(zip(text, text[1:], strict=False)))
    tokens = [*symbols, *dict.fromkeys(a + b for a, b in pairs)]
    merges = [f"{a} {b}" for a, b in pairs]
    return {"tokens": tokens, "merges": merges, "token_type": [1] * len(tokens)}


def assert_agrees_with_llama_cpp(llama_cpp, tiny, folder, text, **tokenizer):
    settings = {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    size = {"llama.vocab_size": len(tokenizer["tokens"])}
    path = rewrite(tiny, folder / "vocabulary.gguf", settings | size)
    expected = llama_cpp_ids(llama_cpp("llama-tokenize"), path, text, folder)
    assert Tokenizer(header_of(path)).encode(text) == expected


def departures_of_llama_cpp(name):
    """The fragments at which llama.cpp does not follow the model's own pattern."""
    fragments = []
    if any(r"\p{Lm}" in pattern for pattern in PRE_TOKENIZERS[name].patterns):
        fragments.append("e\u0301")
    if name in ("kimi-k2", "youtu", "tiny_aya", "cohere2moe"):
        fragments += [fragment for fragment in FRAGMENTS if fragment != fragment.lower()]
    if name in ("afmoe", "tiny_aya", "cohere2moe"):
        fragments += [fragment for fragment in FRAGMENTS if fragment[:1].isnumeric()]
    if name == "superbpe":
        fragments.append("١٢٣")
    return fragments


# Older builds of llama.cpp take `pixtral` for Llama 3's pattern, although it is Tekken.
@pytest.mark.parametrize("name", [name for name in PRE_TOKENIZERS if name != "pixtral"])
def test_every_pre_tokenizer_agrees_with_llama_cpp(tiny, llama_cpp, name, tmp_path):
    symbols = bytes_to_unicode()
    text = generated_text(2, without=departures_of_llama_cpp(name))
    vocabulary = pairing_vocabulary(symbols.values(), [symbols[byte] for byte in text.encode()])
    assert_agrees_with_llama_cpp(llama_cpp, tiny, tmp_path, text, pre=name, **vocabulary)


def test_gemma_4s_tokenizer_agrees_with_llama_cpp(tiny, llama_cpp, tmp_path):
    text = generated_text(3)
    known = text.replace(" ", "▁").replace("🦙", "")
    symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set(known)), "\n\n\n"]
    vocabulary = pairing_vocabulary(symbols, known)
    vocabulary["token_type"][:256] = [6] * 256
    assert_agrees_with_llama_cpp(llama_cpp, tiny, tmp_path, text, model="gemma4", **vocabulary)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("added_tokens", "num_ends"),
    [
        ("<|eot_id|> <|eom_id|> <|start_header_id|>", 2),
        ("<|return|> <|call|> <|end|> <|channel|>", 2),
        ("<turn|> <|tool_response> <eos> </s> <|turn>", 3),
        ("<｜end▁of▁sentence｜> [EOS] <｜User｜>", 2),
        ("<end_of_turn> <eos> </s> <start_of_turn>", 2),
        ("<|user|> <|observation|> <|assistant|>", 2),
        ("<|end|> <|user|> <|assistant|>", 1),
        ("[e~[ </s> ]~b]", 2),
    ],
)
def test_every_end_of_turn_token_stops(tiny, added_tokens, num_ends):
    tokenizer = Tokenizer(with_control_tokens(header_of(tiny), added_tokens.split()))
    ends = {i - TINY_VOCAB_SIZE for i in tokenizer.end_of_turn_ids if i >= TINY_VOCAB_SIZE}
    assert ends == set(range(num_ends))


def test_smollm2_agrees_with_its_own_tokenizer_json(smollm2):
    import tokenizers

    original = tokenizers.Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").compile()
    text = generated_text(1) + "<|im_end|> x"
    assert smollm2.tokenize(text) == original.encode(text).ids


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufdd0")))
def test_any_text_survives_a_round_trip(tiny_tokenizer, text):
    assert b"".join(map(tiny_tokenizer.token_bytes, tiny_tokenizer.encode(text))).decode() == text


@pytest.mark.quick
def test_exactly_one_bos(tiny_tokenizer):
    assert tiny_tokenizer.encode("a") == [97]
    assert (
        tiny_tokenizer.encode_prompt("a")
        == tiny_tokenizer.encode_prompt("<|begin_of_text|>a")
        == [tiny_tokenizer.bos_id, 97]
    )


@pytest.mark.quick
@pytest.mark.parametrize("refuse", [Tokenizer, check_tokenizer])
@pytest.mark.parametrize(("key", "message"), [("pre", "pre-tokenizer"), ("model", "tokenizer")])
def test_an_unknown_tokenizer_is_refused(tiny, refuse, key, message):
    header = header_of(tiny)
    with pytest.raises(InputError, match=f"the {message} 'novel'"):
        refuse(replace(header, metadata=header.metadata | {f"tokenizer.ggml.{key}": "novel"}))
