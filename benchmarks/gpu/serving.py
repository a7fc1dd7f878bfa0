"""Times a model as users run it: under `apply`, with every step shape, and over HTTP."""

import json
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.kit import processes

_REQUESTS_PER_STREAM = 2
_PROMPT_TOKEN_IDS = range(100, 250)  # any vocabulary has these


def time_starts(recipe):
    """Times a start with an empty cache, and then a second one."""
    seconds = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LLMDEPLOY_CACHE"] = cache
        for name in ("first start s", "second start s"):
            start = time.monotonic()
            with _running_server(recipe):
                seconds[name] = time.monotonic() - start
    return seconds


def measure_throughput(recipe, case):
    """Keeps the server busy with one client for each of the case's streams."""

    def complete(seed):
        prompt = random.Random(seed).choices(_PROMPT_TOKEN_IDS, k=case.prompt)
        body = {"prompt": prompt, "max_tokens": case.gen, "ignore_eos": True}
        status, response = processes.raw(server, "POST", "/v1/completions", body)
        assert status == 200, response
        return response["usage"]["total_tokens"]

    serving = {
        "context": case.context,
        "parallel": case.streams,
        "cache_tokens": case.context * case.streams,
    }
    with (
        _running_server(recipe | {"serving": serving}) as server,
        ThreadPoolExecutor(case.streams) as clients,
    ):
        start = time.monotonic()
        num_tokens = sum(clients.map(complete, range(_REQUESTS_PER_STREAM * case.streams)))
        return {"tokens a second, in and out": num_tokens / (time.monotonic() - start)}


@contextmanager
def _running_server(recipe):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "served.yaml")
        path.write_text(json.dumps(recipe))
        with processes.server(path) as server:
            yield server
