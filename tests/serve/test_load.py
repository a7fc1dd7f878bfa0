"""The server under load: a soak with clients that misbehave, and a full queue."""

import http.client
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import psutil

from tests.kit.processes import raw, server, settings, until

MALFORMED = [b"{", b"[]", b'{"messages": 3}', b'{"prompt": [999]}', b'{"a":' * 99, b"\xff"]
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}


def read_gauge(process, name):
    return float(
        re.search(rf"^llmdeploy_{name} (\S+)", raw(process, "GET", "/metrics")[1], re.M)[1]
    )


def start_request(process, path, body):
    connection = http.client.HTTPConnection(urlsplit(process.url).netloc, timeout=120)
    connection.request("POST", path, json.dumps(body))
    return connection


def random_request(rng):
    text = "abc " * rng.choice([0, 5, 20]) + str(rng.randrange(3))
    messages = [{"role": "user", "content": text}]
    greedy = {"temperature": 0, "max_tokens": 4}
    return rng.choice(
        [
            ("/completion", greedy | {"prompt": text}),
            ("/v1/completions", greedy | {"prompt": text, "n": 2, "repeat_penalty": 1.5}),
            ("/v1/chat/completions", greedy | {"messages": messages, "json_schema": SCHEMA}),
            ("/v1/messages", greedy | {"messages": messages}),
            ("/v1/responses", greedy | {"input": text}),
        ]
    )


def answer_texts(answer):
    return re.findall(r'"(?:text|content)": "((?:[^"\\]|\\.)*)"', json.dumps(answer))


def test_a_soak_leaks_nothing_and_disturbs_nobody(tiny_recipe):
    exact = settings(
        "kernels=xla", "quantization.kv_cache=f32", "serving.parallel=4", "serving.context=256"
    )
    with server(tiny_recipe, *exact) as process:
        expected_texts = {}  # the texts that each request gets from an idle server
        rng = random.Random(0)
        for path, body in (random_request(rng) for _ in range(400)):
            key = json.dumps([path, body])
            if key not in expected_texts:
                expected_texts[key] = answer_texts(
                    raw(process, "POST", path, body | {"cache_prompt": False})[1]
                )

        def client(seed):
            rng = random.Random(seed)
            path, body = random_request(rng)
            roll = rng.random()
            if roll < 0.2:
                with closing(
                    start_request(process, path, body | {"stream": roll < 0.15, "max_tokens": 99})
                ) as leaving:
                    assert roll >= 0.15 or leaving.getresponse().read(1)
            elif roll < 0.27:
                assert raw(process, "POST", path, rng.choice(MALFORMED))[0] == 400
            else:
                status, answer = raw(process, "POST", path, body)
                assert (status, answer_texts(answer)) == (
                    200,
                    expected_texts[json.dumps([path, body])],
                )

        resident = []
        with ThreadPoolExecutor(64) as clients:
            for first in (0, 1000):
                list(clients.map(client, range(first, first + 1000)))
                resident.append(psutil.Process(process.pid).memory_info().rss)
        until(
            lambda: (
                read_gauge(process, "requests_running")
                == read_gauge(process, "requests_waiting")
                == 0
            )
        )
        assert read_gauge(process, "pages_in_use") == 0 and resident[1] - resident[0] < 30 << 20
        assert not re.search(r"^/\S+ 5\d\d", process.log(), re.M)


def test_a_full_queue_is_a_429_and_recipes_can_allow_other_sites(smollm2):
    sizes = "serving.parallel=1", "serving.queue=1", "serving.context=2k"
    allowed = (
        "serving.allowed_hosts=[llm.example]",
        "serving.allowed_origins=['https://chat.example']",
    )
    with server("smollm2-135m", *settings(*sizes, *allowed)) as process:
        long = {"prompt": "a", "ignore_eos": True}
        with (
            closing(start_request(process, "/completion", long)),
            closing(start_request(process, "/completion", long)),
        ):
            until(
                lambda: (
                    read_gauge(process, "requests_running")
                    == read_gauge(process, "requests_waiting")
                    == 1
                )
            )
            assert raw(process, "POST", "/completion", long)[0] == 429
        until(lambda: raw(process, "POST", "/completion", long | {"n_predict": 1})[0] == 200)
        for headers, status in (
            ({"Host": "llm.example:80", "Origin": "https://chat.example"}, 200),
            ({"Host": "llm.example", "Origin": "http://llm.example"}, 200),
            ({"Origin": "http://chat.example"}, 403),
            ({"Origin": "null"}, 403),
            ({"Host": "llm.example.evil.example"}, 403),
        ):
            assert raw(process, "GET", "/props", **headers)[0] == status
