"""Fixtures for the tests of text processing."""

import pytest

from llmdeploy.text.tokenizer import Tokenizer
from tests.kit.editing import header_of


@pytest.fixture(scope="module")
def tiny_tokenizer(tiny):
    """Its ids below 256 are the bytes."""
    return Tokenizer(header_of(tiny))
