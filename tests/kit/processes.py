"""Runs the command line as users do."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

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
    """Yields a running `apply`, with its `url` and the `log` up to its start-up line."""
    line = [*command, "apply", *map(str, args), "--set", "serving.port=0"]
    with subprocess.Popen(
        line, stderr=subprocess.PIPE, text=True, cwd=cwd, env=env or environment()
    ) as process:
        try:
            process.log = ""
            while not (found := re.search(r"http://\S+/v1", process.log)):
                assert (text := process.stderr.readline()), process.log
                process.log += text
            process.url = found[0]
            yield process
        finally:
            process.terminate()
            rest = process.communicate(timeout=20)[1]
    assert "Traceback" not in rest, rest
