"""A model as users run it: `apply`, with every step size, and requests over HTTP."""

import json
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.kit import processes

_REQUESTS_FOR_EACH_STREAM = 2
_PLAIN_TOKENS = range(100, 250)  # ids that any vocabulary has


def time_starts(recipe):
    """From an empty cache, and then again."""
    seconds = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LLMDEPLOY_CACHE"] = cache
        for name in ("first start s", "second start s"):
            start = time.monotonic()
            with _served(recipe):
                seconds[name] = time.monotonic() - start
    return seconds


def saturate(recipe, case):
    def ask(seed):
        prompt = random.Random(seed).choices(_PLAIN_TOKENS, k=case.prompt)
        body = {"prompt": prompt, "max_tokens": case.gen, "ignore_eos": True}
        status, answer = processes.raw(server, "POST", "/v1/completions", body)
        assert status == 200, answer
        return answer["usage"]["total_tokens"]

    serving = {"context": case.context, "parallel": case.streams}
    serving["cache_tokens"] = case.context * case.streams
    with (
        _served(recipe | {"serving": serving}) as server,
        ThreadPoolExecutor(case.streams) as clients,
    ):
        start = time.monotonic()
        tokens = sum(clients.map(ask, range(_REQUESTS_FOR_EACH_STREAM * case.streams)))
        return {"tokens a second, in and out": tokens / (time.monotonic() - start)}


@contextmanager
def _served(recipe):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "served.yaml")).write_text(json.dumps(recipe))
        with processes.server(path) as server:
            yield server
