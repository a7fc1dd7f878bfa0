"""The server stays up when clients stall, or send requests that are too large."""

import json
import socket
import sys
from contextlib import ExitStack, closing, suppress
from urllib.parse import urlsplit

import psutil
import pytest

from llmdeploy.serve.startup import DRAIN_SIGNAL
from tests.kit.processes import raw, server, settings, until

SHORT = {"prompt": "a", "max_tokens": 1}
# This answer is far larger than the sockets' buffers hold.
LARGE_ANSWER = {"prompt": "a", "n": 4, "max_tokens": 400, "ignore_eos": True, "logprobs": 100}


def command_with_patches(*lines):
    """A command that runs these Python statements, and then the command line."""
    program = "\n".join([*lines, "from llmdeploy.cli.main import main", "main()"])
    return [sys.executable, "-c", program]


@pytest.fixture(scope="module")
def strict_server(tiny_recipe):
    """A server with short timeouts and low limits."""
    command = command_with_patches(
        "from llmdeploy.serve import admission, connections",
        "connections.STALL_SECONDS = 1.5",
        "connections._MAX_WAITING_CONNECTIONS = 32",
        "admission._FRACTION_OF_RESERVE /= 10",
    )
    with server(tiny_recipe, *settings("serving.queue=0"), command=command) as process:
        yield process


def connect(process, data=b""):
    address = urlsplit(process.url)
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect((address.hostname, address.port))
    client.sendall(data)
    return closing(client)


def http_head(length):
    return (
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length
    )


def http_request(body):
    data = json.dumps(body).encode()
    return http_head(len(data)) + data


def test_a_request_that_stops_halfway_is_dropped(strict_server):
    expected = {
        b"": b"",
        b"\r\n": b"",
        b"POST /v1/compl": b"HTTP/1.1 408",
        http_head(99) + b"{": b"HTTP/1.1 408",
        b"GET /health HTTP/1.1\r\nX: " + b"a" * 70_000: b"HTTP/1.1 431",
    }
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(strict_server, data)) for data in expected]
        assert [client.makefile("rb").read()[:12] for client in clients] == list(expected.values())


def test_the_oldest_silent_connection_makes_room(strict_server):
    with ExitStack() as stack:
        oldest, *_ = [stack.enter_context(connect(strict_server, b"GET /")) for _ in range(40)]
        with suppress(ConnectionResetError):
            assert oldest.recv(12) == b""  # without waiting for its 408
        assert raw(strict_server, "GET", "/health")[0] == 200


def test_half_sent_bodies_share_a_limit_and_keep_nobody_out(strict_server):
    process = psutil.Process(strict_server.pid)
    half_sent = http_head(16 << 20) + b" " * (15 << 20)
    before = process.memory_info().rss
    with ExitStack() as stack:
        for _ in range(14):
            stack.enter_context(connect(strict_server, half_sent))
        assert process.memory_info().rss - before < 130 << 20
        padded = b" " * (15 << 20) + b'{"read_to_the_end": 1}'
        assert "read_to_the_end" in str(raw(strict_server, "POST", "/v1/completions", padded))


@pytest.mark.parametrize("stream", [True, False])
def test_an_answer_that_is_never_read_frees_its_places_and_is_dropped(strict_server, stream):
    dropped = strict_server.log().count("stopped reading")
    with connect(strict_server, http_request(LARGE_ANSWER | {"stream": stream})):
        until(lambda: strict_server.log().count("stopped reading") > dropped)
        until(lambda: raw(strict_server, "POST", "/v1/completions", SHORT | {"n": 4})[0] == 200)


def test_stalled_clients_do_not_block_a_drain(tiny_recipe):
    with (
        server(tiny_recipe) as process,
        connect(process, http_head(99) + b"{"),
        connect(process, http_request(LARGE_ANSWER | {"stream": True})) as unread,
    ):
        assert unread.recv(12) == b"HTTP/1.1 200"
        process.send_signal(DRAIN_SIGNAL)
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
def test_a_request_past_a_limit_is_a_400(strict_server, path, body, message):
    status, answer = raw(strict_server, "POST", path, body)
    assert status == 400 and message in answer["error"]["message"]
    assert raw(strict_server, "POST", "/v1/completions", SHORT | {"n": 4})[0] == 200


def test_many_answers_share_one_grammar(strict_server):
    choices = [f"no. {i}" for i in range(2000)]
    body = {"prompt": "a", "n": 64, "guided_choice": choices, "temperature": 5, "min_p": 0}
    texts = [c["text"] for c in raw(strict_server, "POST", "/v1/completions", body)[1]["choices"]]
    assert len(texts) == 64 and set(texts) <= set(choices) and len(set(texts)) > 9
