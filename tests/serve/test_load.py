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


def gauge(process, name):
    return float(
        re.search(rf"^llmdeploy_{name} (\S+)", raw(process, "GET", "/metrics")[1], re.M)[1]
    )


def begin(process, path, body):
    connection = http.client.HTTPConnection(urlsplit(process.url).netloc, timeout=120)
    connection.request("POST", path, json.dumps(body))
    return connection


def some_request(rng):
    text = "abc " * rng.choice([0, 5, 20]) + str(rng.randrange(3))
    messages, greedy = [{"role": "user", "content": text}], {"temperature": 0, "max_tokens": 4}
    return rng.choice(
        [
            ("/completion", greedy | {"prompt": text}),
            ("/v1/completions", greedy | {"prompt": text, "n": 2, "repeat_penalty": 1.5}),
            ("/v1/chat/completions", greedy | {"messages": messages, "json_schema": SCHEMA}),
            ("/v1/messages", greedy | {"messages": messages}),
            ("/v1/responses", greedy | {"input": text}),
        ]
    )


def texts_of(answer):
    return re.findall(r'"(?:text|content)": "((?:[^"\\]|\\.)*)"', json.dumps(answer))


def test_a_soak_leaks_nothing_and_disturbs_nobody(tiny_recipe):
    exact = settings(
        "kernels=xla", "quantization.kv_cache=f32", "serving.parallel=4", "serving.context=256"
    )
    with server(tiny_recipe, *exact) as process:
        alone, rng = {}, random.Random(0)
        for path, body in (some_request(rng) for _ in range(400)):
            if (key := json.dumps([path, body])) not in alone:
                alone[key] = texts_of(raw(process, "POST", path, body | {"cache_prompt": False})[1])

        def client(seed):
            rng = random.Random(seed)
            (path, body), kind = some_request(rng), rng.random()
            if kind < 0.2:
                with closing(
                    begin(process, path, body | {"stream": kind < 0.15, "max_tokens": 99})
                ) as leaving:
                    assert kind >= 0.15 or leaving.getresponse().read(1)
            elif kind < 0.27:
                assert raw(process, "POST", path, rng.choice(MALFORMED))[0] == 400
            else:
                status, answer = raw(process, "POST", path, body)
                assert (status, texts_of(answer)) == (200, alone[json.dumps([path, body])])

        resident = []
        with ThreadPoolExecutor(64) as clients:
            for first in (0, 1000):
                list(clients.map(client, range(first, first + 1000)))
                resident.append(psutil.Process(process.pid).memory_info().rss)
        until(lambda: gauge(process, "requests_running") == gauge(process, "requests_waiting") == 0)
        assert gauge(process, "pages_in_use") == 0 and resident[1] - resident[0] < 30 << 20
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
            closing(begin(process, "/completion", long)),
            closing(begin(process, "/completion", long)),
        ):
            until(
                lambda: (
                    gauge(process, "requests_running") == gauge(process, "requests_waiting") == 1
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
