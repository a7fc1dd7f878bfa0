"""Runs the command line as users do."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "llmdeploy"]


def environment(**extra):
    paths = [*filter(None, [extra.pop("PYTHONPATH", None)]), str(ROOT)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | extra


def run(*args, stdin=b"", cwd=None, **env):
    command = [*COMMAND, *map(str, args)]
    done = subprocess.run(
        command, input=stdin, capture_output=True, cwd=cwd, env=environment(**env)
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextmanager
def server(*args, command=COMMAND, cwd=None, env=None):
    """Yields a running `apply`, with its `url` and a function `log` that gives all it has said."""
    line = [*command, "apply", *map(str, args), "--set", "serving.port=0"]
    with (
        tempfile.NamedTemporaryFile("a") as log,
        subprocess.Popen(line, stderr=log, cwd=cwd, env=env or environment()) as process,
    ):
        process.log = Path(log.name).read_text
        try:
            while not (found := re.search(r"Serving .* (http://\S+/v1)", process.log())):
                assert process.poll() is None, process.log()
                time.sleep(0.05)
            process.url = found[1]
            yield process
        finally:
            process.terminate()
            process.wait(20)
        assert "Traceback" not in process.log(), process.log()


def settings(*pairs):
    return [word for pair in pairs for word in ("--set", pair)]


def raw(process, method, path, body=None, **headers):
    """The status and the body, as JSON if it is that."""
    connection = http.client.HTTPConnection(urlsplit(process.url).netloc, timeout=120)
    with closing(connection):
        connection.request(
            method, path, json.dumps(body) if isinstance(body, dict) else body, headers
        )
        response = connection.getresponse()
        is_json = "json" in response.getheader("content-type", "")
        return response.status, json.load(response) if is_json else response.read().decode()


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result
