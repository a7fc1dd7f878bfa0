"""The vocabularies in llama.cpp's source, with the ids that their makers' tokenizers gave."""

import pytest

from llmdeploy.text.tokenizer import Tokenizer
from tests.kit.editing import header_of
from tests.text.oracles import assert_gives_expected_ids, llama_cpp_ids
from tests.text.samples import generated_text

WITH_EXPECTED_IDS = (  # noqa: SIM905
    "bert-bge command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe llama-spm mpt "
    "phi-3 qwen2 qwen35 refact starcoder"
).split()


@pytest.fixture
def vocabulary_file(llama_cpp_models):
    return lambda name: llama_cpp_models / f"ggml-vocab-{name}.gguf"


@pytest.mark.parametrize("name", WITH_EXPECTED_IDS)
def test_a_vocabulary_gives_its_expected_ids(vocabulary_file, name):
    assert_gives_expected_ids(vocabulary_file(name))


@pytest.mark.parametrize("name", ["aquila", "baichuan", "gpt-neox", "nomic-bert-moe"])
def test_a_vocabulary_without_expected_ids_agrees_with_llama_cpp(
    vocabulary_file, llama_cpp, name, tmp_path
):
    path = vocabulary_file(name)
    # llama.cpp keeps a space at the end, which SentencePiece drops.
    text = generated_text(0) + "."
    expected = llama_cpp_ids(llama_cpp("llama-tokenize"), path, text, tmp_path)
    tokenizer = Tokenizer(header_of(path))
    assert tokenizer.encode(text) == expected


def test_phi_3s_markers_swallow_the_line_break_after_them(vocabulary_file, llama_cpp, tmp_path):
    path = vocabulary_file("phi-3")
    text = "<s> a<|user|>\nHello<|end|>\n<|assistant|>\n"
    expected = llama_cpp_ids(llama_cpp("llama-tokenize"), path, text, tmp_path)
    assert Tokenizer(header_of(path)).encode(text) == expected


@pytest.mark.parametrize("name", ["qwen2", "gemma-4"])
def test_an_html_tag_does_not_end_the_turn(vocabulary_file, name):
    tokenizer = Tokenizer(header_of(vocabulary_file(name)))
    assert tokenizer.token_texts.index("</s>") not in tokenizer.end_of_turn_ids
