"""Runs work whose cost a model file or a request decides in a process with limits.

A template or a grammar can ask for any amount of memory or time inside one call of native code,
which no thread can interrupt. Here that ends only a small process, which is then replaced.
"""

from __future__ import annotations

import atexit
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import psutil

MAX_SECONDS = 5.0  # of CPU time, so that a busy machine refuses nothing more
MAX_BYTES = 128 << 20
_KEPT_BYTES = 16 << 20  # a worker that has grown by more is replaced, to give the memory back
Result = TypeVar("Result")


class WorkFailed(Exception):
    """The work raised an exception, or passed a limit."""


class Worker:
    """Calls from several threads take turns."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._turn = threading.Lock()
        atexit.register(self._stop)

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function` is imported by name, so its module should be quick to import."""
        call = pickle.dumps((function, arguments, MAX_SECONDS))
        with self._turn:
            process = self._running()
            assert process.stdin and process.stdout
            keep = False
            try:
                pickle.dump(call, process.stdin)
                process.stdin.flush()
                result, problem, keep = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                timed_out = process.wait() == -signal.SIGPROF
                problem = f"it ran for more than {MAX_SECONDS:g} s" if timed_out else _too_large()
            finally:
                if not keep:
                    self._stop()
        if problem is not None:
            raise WorkFailed(problem)
        return result

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is not for it; it leaves when its input closes
            )
        return self._process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


def _too_large() -> str:
    return f"it needs more than {MAX_BYTES >> 20} MiB of memory"


def _serve() -> None:
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    this, start = psutil.Process(), None
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        function, arguments, seconds = pickle.loads(pickle.load(sys.stdin.buffer))
        if start is None:  # now that the function's module is loaded
            start = this.memory_info()
            resource.setrlimit(resource.RLIMIT_AS, (start.vms + MAX_BYTES,) * 2)
        result, problem = None, None
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
        try:
            result = function(*arguments)
        except MemoryError:
            problem = _too_large()
        except Exception as error:
            problem = str(error)[:500]
        signal.setitimer(signal.ITIMER_PROF, 0)
        keep = this.memory_info().rss - start.rss < _KEPT_BYTES
        pickle.dump((result, problem, keep), replies)
        replies.flush()
        del arguments, result  # a client's text is not kept while it waits


if __name__ == "__main__":
    with suppress(EOFError):
        _serve()
