"""Fixtures for the tests of text processing."""

import os
from pathlib import Path

import pytest

from llmdeploy.text.tokenizer import Tokenizer
from tests.kit.editing import header_of


@pytest.fixture(scope="module")
def tiny_tokenizer(tiny):
    """Its ids below 256 are the bytes."""
    return Tokenizer(header_of(tiny))


@pytest.fixture(scope="session")
def llama_cpp_models():
    """The folder of llama.cpp's source that holds vocabularies and makers' chat templates."""
    source = os.environ.get("LLAMA_CPP_SOURCE")
    return Path(source) / "models" if source else pytest.skip("LLAMA_CPP_SOURCE is not set")
