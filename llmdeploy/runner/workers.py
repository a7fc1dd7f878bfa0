"""Runs functions in worker processes, because tracing holds the GIL and a kernel may crash or hang.

A function is sent by its name, so it must be defined at the top of a module. Every deadline is a
time of `time.monotonic`.
"""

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
from typing import Any, NamedTuple

lazy from jax.errors import JaxRuntimeError

from llmdeploy.errors import LlmdeployError
from llmdeploy.runner import pickling
lazy from llmdeploy.runner.backend import configure_jax

_JOB_TIMEOUT_SECONDS = 600
_GRACE_SECONDS = 15  # for which a job that has begun may run past a pool's deadline
_QUOTED_OUTPUT_CHARS = 3000  # from the end of a dead worker's output


class JobFailed(LlmdeployError):
    """The function raised an exception, or its process died or hung."""


class OutOfTime(LlmdeployError):
    """The deadline passed before the job had finished."""


class _Reply(NamedTuple):
    result: Any = None
    error: str | None = None
    needs_restart: bool = False


class Worker:
    """One process. It starts on the first call, and again after it has been killed."""

    def __init__(self, variables: Mapping[str, str], timeout: float = _JOB_TIMEOUT_SECONDS) -> None:
        """`variables` are added to its environment. A job fails after `timeout` seconds."""
        self.environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def call[T](self, function: Callable[..., T], *arguments: Any, deadline: float = math.inf) -> T:
        seconds_left = deadline - time.monotonic()
        if seconds_left <= 0:
            raise OutOfTime("no time was left")
        process = self._process or self._start()
        try:
            self._connection.send_bytes(pickling.dumps((function, arguments)))
            self._wait_for_reply(seconds_left)
            reply: _Reply = pickling.loads(self._connection.recv_bytes())
        except EOFError, OSError:
            self.kill()
            raise JobFailed(self._describe_death(process)) from None
        if reply.needs_restart:
            self.kill()
        if reply.error:
            raise JobFailed(reply.error)
        return reply.result

    def kill(self) -> None:
        process = self._process
        self._process = None
        if process:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started
            process.communicate()

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, workers_end = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  (it outlives the process)
        # `multiprocessing` would import the user's main script again.
        code = f"from {__name__} import serve_jobs; serve_jobs({workers_end.fileno()})"
        with workers_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[workers_end.fileno()],
                env=self.environment,
                process_group=0,
            )
        return self._process

    def _wait_for_reply(self, seconds_left: float) -> None:
        seconds = min(seconds_left, self._timeout)
        if self._connection.poll(None if seconds == math.inf else seconds):
            return
        self.kill()
        if seconds_left < self._timeout:
            raise OutOfTime("the time ran out")
        raise JobFailed(f"no answer in {self._timeout} s")

    def _describe_death(self, process: subprocess.Popen[bytes]) -> str:
        self._output.seek(0)
        output = self._output.read().decode(errors="replace").strip()
        # `faulthandler` prints this when it ends a process whose kernel hangs.
        cause = "it hangs" if "Timeout (" in output else f"exit status {process.wait()}"
        return f"{cause}\n{output[-_QUOTED_OUTPUT_CHARS:]}"


class _Job(NamedTuple):
    future: Future[Any]
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class WorkerPool:
    """Several workers and a queue. A job that has not begun by `deadline` fails with OutOfTime."""

    def __init__(self, num_workers: int, variables: Mapping[str, str]) -> None:
        self.deadline = math.inf
        # An entry is a priority, a serial number and a job. None tells one thread to end.
        self._queue: queue.PriorityQueue[tuple[float, int, _Job | None]] = queue.PriorityQueue()
        self._serial_numbers = itertools.count()
        self._workers = [Worker(variables) for _ in range(num_workers)]
        self._is_closed = False
        for worker in self._workers:
            threading.Thread(target=self._run_jobs_on, args=[worker], daemon=True).start()

    def __enter__(self) -> WorkerPool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def submit[T](
        self, function: Callable[..., T], *arguments: Any, priority: float = 0
    ) -> Future[T]:
        """Jobs with a lower `priority` run first."""
        if self._is_closed:
            raise OutOfTime("the workers have been stopped")
        job = _Job(Future(), function, arguments)
        self._queue.put((priority, next(self._serial_numbers), job))
        return job.future

    def close(self) -> None:
        self._is_closed = True
        for worker in self._workers:
            self._queue.put((math.inf, next(self._serial_numbers), None))
            worker.kill()

    def _run_jobs_on(self, worker: Worker) -> None:
        with worker:
            while True:
                _, _, job = self._queue.get()
                if job is None:
                    return
                try:
                    if self._is_closed or time.monotonic() > self.deadline:
                        raise OutOfTime("no time was left")
                    deadline = self.deadline + _GRACE_SECONDS
                    result = worker.call(job.function, *job.arguments, deadline=deadline)
                    job.future.set_result(result)
                except Exception as error:
                    job.future.set_exception(error)


def serve_jobs(descriptor: int) -> None:
    """The main function of a worker process. `descriptor` is its end of the connection."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_jax()
    connection = Connection(descriptor)
    while True:
        function, arguments = pickling.loads(connection.recv_bytes())
        try:
            reply = pickling.dumps(_Reply(result=function(*arguments)))
        except Exception as error:
            message = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
            # After a fault on the card, every later call in this process would fail too.
            needs_restart = isinstance(error, JaxRuntimeError)
            reply = pickling.dumps(_Reply(error=message, needs_restart=needs_restart))
        connection.send_bytes(reply)


def _exit_with_parent() -> None:
    """The parent holds this process's standard input open, so it ends when the parent does."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)
