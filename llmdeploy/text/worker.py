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
Result = TypeVar("Result")


class WorkFailed(Exception):
    """The work raised an exception, or passed a limit."""


class Worker:
    """Calls from several threads take turns."""

    def __init__(self, kept_bytes: int) -> None:
        """A process that has grown by more than `kept_bytes` is replaced, to free them."""
        self._kept_bytes = kept_bytes
        self._process: subprocess.Popen[bytes] | None = None
        self._turn = threading.Lock()
        atexit.register(self._stop)

    def run(
        self,
        function: Callable[..., Result],
        *arguments: Any,
        warm_up: Callable[[], object] | None = None,
    ) -> Result:
        """`function` is imported by name, so its module should be quick to import.

        `warm_up` fills a cache, whose memory is not held against the work.
        """
        call = pickle.dumps((function, arguments, warm_up, MAX_SECONDS))
        with self._turn:
            process = self._running()
            assert process.stdin and process.stdout
            keep = False
            try:
                pickle.dump(call, process.stdin)
                process.stdin.flush()
                result, problem, grown = pickle.load(process.stdout)
                keep = grown <= self._kept_bytes
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                problem = _why_it_ended(process.wait())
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


def _why_it_ended(status: int) -> str:
    if status == -signal.SIGPROF:
        return f"it ran for more than {MAX_SECONDS:g} s"
    if status == -signal.SIGABRT:  # how native code fails to allocate
        return _too_large()
    return f"its worker process ended with status {status}"


def _too_large() -> str:
    return f"it needs more than {MAX_BYTES >> 20} MiB of memory"


def _serve() -> None:
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    this, start = psutil.Process(), None
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        function, arguments, warm_up, seconds = pickle.loads(pickle.load(sys.stdin.buffer))
        if start is None:  # now that the function's module is loaded
            if warm_up:
                warm_up()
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
        grown = this.memory_info().rss - start.rss
        pickle.dump((result, problem, grown), replies)
        replies.flush()
        del arguments, result  # a client's text is not kept while it waits


if __name__ == "__main__":
    try:
        _serve()
    except EOFError:
        pass
    except MemoryError:  # in the arguments or the result
        os.abort()
