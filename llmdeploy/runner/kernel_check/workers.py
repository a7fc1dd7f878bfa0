"""Runs functions in other processes, since tracing holds the GIL and a kernel may crash or hang."""

from __future__ import annotations

import itertools
import math
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from llmdeploy.errors import LlmdeployError

T = TypeVar("T")
_LONGEST_JOB = 600  # seconds
_GRACE = 15  # seconds past the deadline, for jobs that have begun


class JobFailed(LlmdeployError):
    """The function raised an exception, or its process died."""


class OutOfTime(LlmdeployError):
    """The deadline passed first."""


class Worker:
    """One process. It starts on the first call, and again after it has been killed."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., T], *arguments: Any, deadline: float = math.inf) -> T:
        """`deadline` is in terms of `time.monotonic`."""
        if (left := deadline - time.monotonic()) <= 0:
            raise OutOfTime("no time was left")
        process = self._process or self._start()
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(min(left, _LONGEST_JOB)):
                self.kill()
                if left < _LONGEST_JOB:
                    raise OutOfTime("the time ran out")
                raise JobFailed(f"no answer in {_LONGEST_JOB} s")
            result, problem, is_spoilt = self._connection.recv()
        except (EOFError, OSError):
            self.kill()
            self._output.seek(0)
            said = self._output.read().decode(errors="replace").strip()
            # `faulthandler` says so when it ends a process whose kernel hangs.
            end = "it hangs" if "Timeout (" in said else f"exit status {process.wait()}"
            raise JobFailed(f"{end}\n{said[-3000:]}") from None
        if is_spoilt:
            self.kill()
        if problem:
            raise JobFailed(problem)
        return result

    def kill(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started
            process.communicate()

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  (it outlives the process)
        # `multiprocessing` would import the user's main script again.
        code = f"from {__name__} import serve; serve({theirs.fileno()})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=self._environment,
                process_group=0,
            )
        return self._process


class Workers:
    """Jobs with a lower `rank` go first. Those not begun by the `deadline` are dropped."""

    def __init__(self, count: int, variables: Mapping[str, str]) -> None:
        self.deadline = math.inf
        self._jobs: queue.PriorityQueue[tuple[float, int, Any]] = queue.PriorityQueue()
        self._order = itertools.count()
        self._workers = [Worker(variables) for _ in range(count)]
        self._is_closed = False
        for worker in self._workers:
            threading.Thread(target=self._feed, args=[worker], daemon=True).start()

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def submit(self, function: Callable[..., T], *arguments: Any, rank: float = 0) -> Future[T]:
        if self._is_closed:
            raise OutOfTime("the workers have been stopped")
        future: Future[T] = Future()
        self._jobs.put((rank, next(self._order), (future, function, arguments)))
        return future

    def close(self) -> None:
        self._is_closed = True
        for worker in self._workers:
            self._jobs.put((math.inf, next(self._order), None))
            worker.kill()

    def _feed(self, worker: Worker) -> None:
        while job := self._jobs.get()[2]:
            future, function, arguments = job
            try:
                if self._is_closed or time.monotonic() > self.deadline:
                    raise OutOfTime("no time was left")
                future.set_result(
                    worker.call(function, *arguments, deadline=self.deadline + _GRACE)
                )
            except Exception as error:
                future.set_exception(error)
        worker.kill()


def serve(descriptor: int) -> None:
    """The worker's side. It ends when its standard input does, so it never outlives its parent."""

    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    from jax.errors import JaxRuntimeError

    from llmdeploy.runner.backend import configure_jax

    configure_jax()
    connection = Connection(descriptor)
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((function(*arguments), None, False))
        except Exception as error:
            problem = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
            # After a fault on the card, every later call in this process would fail too.
            connection.send((None, problem, isinstance(error, JaxRuntimeError)))
