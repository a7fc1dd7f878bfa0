"""Chat mode's checks of a piped prompt, which come before the model is loaded."""

import io
import sys

import pytest

import llmdeploy
from llmdeploy.serve.terminal_chat import run_chat


@pytest.mark.quick
@pytest.mark.parametrize(
    ("piped", "message"),
    [(b" \n", "no prompt"), (" \n".encode("utf-16"), "no prompt"), (b"caf\xe9", "not UTF-8")],
)
def test_an_empty_or_undecodable_prompt_is_refused(tiny_recipe, monkeypatch, piped, message):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(piped))))
    with pytest.raises(llmdeploy.InputError, match=message):
        run_chat(llmdeploy.plan(tiny_recipe))
