"""Token ids from outside: llama.cpp's program, and the results stored beside its vocabularies."""

import subprocess

import pytest

from llmdeploy.text.tokenizer import Tokenizer
from tests.kit.editing import header_of


def llama_cpp_ids(program, model, text, folder):
    """Skips the test if this build of llama.cpp is older than the file's pre-tokenizer."""
    (folder / "text").write_bytes(text.encode())
    command = [program, "-m", model, "-f", folder / "text", "--ids", "--no-bos", "--no-escape"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if "unknown pre-tokenizer type" in result.stderr:
        pytest.skip("this llama.cpp does not know the pre-tokenizer")
    result.check_returncode()
    return [int(word) for word in result.stdout.strip()[1:-1].split(",")]


def assert_gives_expected_ids(path):
    tokenizer = Tokenizer(header_of(path))
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts.split(separator), lines, strict=True):
        assert tokenizer.encode(text) == list(map(int, line.split())), text
