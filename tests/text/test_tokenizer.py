"""The tokenizer, against published vocabularies and llama.cpp."""

import subprocess
from dataclasses import replace

import pytest
from gguf.vocab import bytes_to_unicode
from hypothesis import given
from hypothesis import strategies as st

from llmdeploy import InputError
from llmdeploy.text.pre_tokenizers import PRE_TOKENIZERS
from llmdeploy.text.tokenizer import Tokenizer
from tests.kit.editing import header_of, rewrite
from tests.text.samples import FRAGMENTS, TINY_VOCAB_SIZE, generated_text, with_control_tokens


def llama_cpp_ids(program, model, text, folder):
    (folder / "text").write_bytes(text.encode())
    command = [
        program,
        "-m",
        model,
        "-f",
        folder / "text",
        "--ids",
        "--no-bos",
        "--no-escape",
        "--log-disable",
    ]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [int(word) for word in printed.strip()[1:-1].split(",")]


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "phi-3", "deepseek-llm"])
def test_published_vocabularies_give_their_expected_ids(public_data, name):
    path = public_data / "vocab" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(header_of(path))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    for text, ids in zip(
        texts[:-1], path.with_suffix(".gguf.out").read_text().splitlines(), strict=True
    ):
        assert tokenizer.encode(text) == list(map(int, ids.split())), text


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


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_every_pre_tokenizer_agrees_with_llama_cpp(tiny, llama_cpp, name, tmp_path):
    # llama.cpp departs from these models' own patterns at combining marks and Kimi's capitals.
    capitals = [f for f in FRAGMENTS if f != f.lower() and name == "kimi-k2"]
    marks = ["e\u0301"] if name in ("gpt-4o", "tekken", "kimi-k2") else []
    symbols = bytes_to_unicode()
    text = generated_text(2, without=capitals + marks)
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
def test_an_unknown_pre_tokenizer_is_refused(tiny):
    header = header_of(tiny)
    with pytest.raises(InputError, match="pre-tokenizer 'novel'"):
        Tokenizer(replace(header, metadata=header.metadata | {"tokenizer.ggml.pre": "novel"}))
