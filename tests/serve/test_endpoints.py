"""What a client and the log are told when the server itself has a bug."""

import asyncio
import json
from itertools import product

import pytest

import llmdeploy
from llmdeploy.serve.app import create_app
from llmdeploy.serve.protocols.openai_completions import CompletionRequest
from llmdeploy.text.detokenizer import Detokenizer

SHORT = {"prompt": "a", "max_tokens": 1}


def divide_by_zero(*_, **__):
    return 1 / 0


def post_in_process(llm, body):
    """Calls the ASGI application directly. Returns the status and the body."""
    received = [{"type": "http.request", "body": json.dumps(body).encode()}]
    sent = []

    async def receive():
        return received.pop() if received else await asyncio.Future()

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/v1/completions"}
    asyncio.run(create_app(llm, [])(scope | {"headers": [(b"host", b"localhost")]}, receive, send))
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


def test_a_bug_in_output_handling_reaches_the_client_and_the_log(tiny_recipe, monkeypatch, caplog):
    with llmdeploy.load(tiny_recipe) as llm:
        # The first runs on the engine's thread, and the second on the event loop.
        methods = [(Detokenizer, "add"), (CompletionRequest, "_content")]
        for method, stream in product(methods, [False, True]):
            with monkeypatch.context() as patch:
                patch.setattr(*method, divide_by_zero)
                status, body = post_in_process(llm, SHORT | {"stream": stream})
            assert status == (200 if stream else 500) and b"ZeroDivisionError" in body
            assert "ZeroDivisionError" in caplog.text
            caplog.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Detokenizer, "add", divide_by_zero)
            with pytest.raises(llmdeploy.LlmdeployError, match="ZeroDivisionError"):
                list(llm.generate("a"))
        assert "ZeroDivisionError" in caplog.text
        assert list(llm.generate("a", regex="b")) == ["b"]
