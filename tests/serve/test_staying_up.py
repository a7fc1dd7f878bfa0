"""Clients that stall, requests that are too large, and replies that cannot be read."""

import asyncio
import json
import socket
import sys
from contextlib import ExitStack, closing, suppress
from itertools import product
from urllib.parse import urlsplit

import psutil
import pytest

import llmdeploy
from llmdeploy.serve.app import create_app
from llmdeploy.serve.listening import DRAIN
from llmdeploy.serve.protocols.openai import Completion
from llmdeploy.serve.writing import LazyList, RawJson, encode
from llmdeploy.text.reply import Reply
from tests.kit.processes import raw, server, settings, until

SHORT = {"prompt": "a", "max_tokens": 1}
# Far more than the sockets' buffers hold.
LARGE_ANSWER = {"prompt": "a", "n": 4, "max_tokens": 400, "ignore_eos": True, "logprobs": 100}


def patched(*lines):
    """The command line, after some statements."""
    program = "\n".join([*lines, "from llmdeploy.cli.main import main", "main()"])
    return [sys.executable, "-c", program]


@pytest.fixture(scope="module")
def impatient(tiny_recipe):
    command = patched(
        "from llmdeploy.serve import admission, connections",
        "connections.STALL_SECONDS = 1.5",
        "connections._MAX_UNANSWERED = 32",
        "admission._SHARE_OF_RESERVE /= 10",
    )
    with server(tiny_recipe, *settings("serving.queue=0"), command=command) as process:
        yield process


def connect(process, data=b""):
    address, client = urlsplit(process.url), socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect((address.hostname, address.port))
    client.sendall(data)
    return closing(client)


def head(length):
    return (
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length
    )


def request(body):
    return head(len(data := json.dumps(body).encode())) + data


def test_a_request_that_stops_halfway_is_dropped(impatient):
    expected = {
        b"": b"",
        b"\r\n": b"",
        b"POST /v1/compl": b"HTTP/1.1 408",
        head(99) + b"{": b"HTTP/1.1 408",
        b"GET /health HTTP/1.1\r\nX: " + b"a" * 70_000: b"HTTP/1.1 431",
    }
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(impatient, data)) for data in expected]
        assert [client.makefile("rb").read()[:12] for client in clients] == list(expected.values())


def test_the_oldest_silent_connection_makes_room(impatient):
    with ExitStack() as stack:
        oldest, *_ = [stack.enter_context(connect(impatient, b"GET /")) for _ in range(40)]
        with suppress(ConnectionResetError):
            assert oldest.recv(12) == b""  # without waiting for its 408
        assert raw(impatient, "GET", "/health")[0] == 200


def test_half_sent_bodies_share_a_limit_and_keep_nobody_out(impatient):
    process, half = psutil.Process(impatient.pid), head(16 << 20) + b" " * (15 << 20)
    before = process.memory_info().rss
    with ExitStack() as stack:
        for _ in range(14):
            stack.enter_context(connect(impatient, half))
        assert process.memory_info().rss - before < 130 << 20
        padded = b" " * (15 << 20) + b'{"read_to_the_end": 1}'
        assert "read_to_the_end" in str(raw(impatient, "POST", "/v1/completions", padded))


@pytest.mark.parametrize("stream", [True, False])
def test_an_answer_that_is_never_read_frees_its_places_and_is_dropped(impatient, stream):
    dropped = impatient.log().count("stopped reading")
    with connect(impatient, request(LARGE_ANSWER | {"stream": stream})):
        until(lambda: impatient.log().count("stopped reading") > dropped)
        until(lambda: raw(impatient, "POST", "/v1/completions", SHORT | {"n": 4})[0] == 200)


def test_stalled_clients_do_not_block_a_drain(tiny_recipe):
    with (
        server(tiny_recipe) as process,
        connect(process, head(99) + b"{"),
        connect(process, request(LARGE_ANSWER | {"stream": True})) as unread,
    ):
        assert unread.recv(12) == b"HTTP/1.1 200"
        process.send_signal(DRAIN)
        assert process.wait(60) == 0


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}] * 70_000}, "10,000 mess"),
        ("/v1/completions", {"prompt": [[]] * 400_000}, "300,000 strings, arrays"),
        ("/v1/completions", {"prompt": [1] * 2_100_000}, "2,000,000 values"),
        ("/v1/completions", SHORT | {"stop": [1] * 100_000}, "stop.0"),
        ("/v1/completions", {"prompt": '[{\\",' * 500_000}, "characters"),
        ("/tokenize", {"content": "a" * 2_100_000}, "2,097,152 bytes"),
        ("/v1/completions", SHORT | {"guided_choice": [f"no. {i}" for i in range(50_000)]}, "MiB"),
        ("/v1/completions", LARGE_ANSWER | {"n": 64}, "lower n, max_tokens or logprobs"),
    ],
    ids=[
        "messages",
        "arrays",
        "numbers",
        "errors",
        "brackets in text",
        "text",
        "grammar",
        "answers",
    ],
)
def test_a_request_past_a_limit_is_a_400(impatient, path, body, message):
    status, answer = raw(impatient, "POST", path, body)
    assert status == 400 and message in answer["error"]["message"]
    assert raw(impatient, "POST", "/v1/completions", SHORT | {"n": 4})[0] == 200


def test_many_answers_share_one_grammar(impatient):
    choices = [f"no. {i}" for i in range(2000)]
    body = {"prompt": "a", "n": 64, "guided_choice": choices, "temperature": 5, "min_p": 0}
    texts = [c["text"] for c in raw(impatient, "POST", "/v1/completions", body)[1]["choices"]]
    assert len(texts) == 64 and set(texts) <= set(choices) and len(set(texts)) > 9


def test_lazy_parts_are_written_as_plain_json():
    lazy = LazyList(lambda: ({"n": RawJson(str(i)), "none": LazyList(list)} for i in range(2)))
    plain = [{"n": 0, "none": []}, {"n": 1, "none": []}]
    assert json.loads("".join(encode({"é": [1, lazy], "b": lazy}))) == {"é": [1, plain], "b": plain}


def answered_in_process(llm, body):
    """The status, and all that was sent."""
    received, sent = [{"type": "http.request", "body": json.dumps(body).encode()}], []

    async def receive():
        return received.pop() if received else await asyncio.Future()

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/v1/completions"}
    asyncio.run(create_app(llm, [])(scope | {"headers": [(b"host", b"localhost")]}, receive, send))
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


def test_a_failure_to_read_a_reply_reaches_its_caller_and_the_log(tiny_recipe, monkeypatch, caplog):
    with llmdeploy.load(tiny_recipe) as llm:
        # The first runs on the engine's thread, and the second on the event loop.
        for failing, stream in product([(Reply, "add"), (Completion, "content")], [False, True]):
            with monkeypatch.context() as patch:
                patch.setattr(*failing, lambda *_: 1 / 0)
                status, body = answered_in_process(llm, SHORT | {"stream": stream})
            assert status == (200 if stream else 500) and b"ZeroDivisionError" in body
            assert "ZeroDivisionError" in caplog.text
            caplog.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Reply, "add", lambda *_: 1 / 0)
            with pytest.raises(llmdeploy.LlmdeployError, match="ZeroDivisionError"):
                list(llm.generate("a"))
        assert "ZeroDivisionError" in caplog.text
        assert list(llm.generate("a", regex="b")) == ["b"]
