"""Runs the command line in a subprocess, as users do, and talks to the server that it starts."""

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


def environment(**variables):
    """Returns this process's environment with these variables, and this checkout on the path."""
    python_path = str(ROOT)
    if extra_path := variables.pop("PYTHONPATH", None):
        python_path = extra_path + os.pathsep + python_path
    return os.environ | {"PYTHONPATH": python_path} | variables


def run(*args, stdin=b"", cwd=None, **variables):
    """Runs `llmdeploy` to its end, and returns the result with its output as text.

    The command may fail, but never with a traceback.
    """
    command = [*COMMAND, *map(str, args)]
    result = subprocess.run(
        command, input=stdin, capture_output=True, cwd=cwd, env=environment(**variables)
    )
    result.stdout = result.stdout.decode()
    result.stderr = result.stderr.decode()
    assert "Traceback" not in result.stderr, result.stderr
    return result


@contextmanager
def server(*args, command=COMMAND, cwd=None, env=None):
    """Yields the process of an `apply` once it serves, on a free port.

    The process also has its `url`, and a function `log` that returns its standard error so far.
    """
    command_line = [*command, "apply", *map(str, args), "--set", "serving.port=0"]
    with (
        tempfile.NamedTemporaryFile("a") as log,
        subprocess.Popen(command_line, stderr=log, cwd=cwd, env=env or environment()) as process,
    ):
        process.log = Path(log.name).read_text
        try:
            while not (match := re.search(r"Serving .* (http://\S+/v1)", process.log())):
                assert process.poll() is None, process.log()
                time.sleep(0.05)
            process.url = match[1]
            yield process
        finally:
            process.terminate()
            process.wait(20)
        assert "Traceback" not in process.log(), process.log()


def settings(*pairs):
    """Returns the arguments that put `--set` before each KEY=VALUE."""
    return [word for pair in pairs for word in ("--set", pair)]


def raw(process, method, path, body=None, **headers):
    """Sends an HTTP request to `process.url`. Returns the status and the body, parsed if JSON."""
    if isinstance(body, dict):
        body = json.dumps(body)
    connection = http.client.HTTPConnection(urlsplit(process.url).netloc, timeout=120)
    with closing(connection):
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        if "json" in response.getheader("content-type", ""):
            return response.status, json.load(response)
        return response.status, response.read().decode()


def until(condition, seconds=60):
    """Waits until `condition()` gives a true value, and returns that value."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result
