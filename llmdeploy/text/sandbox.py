"""Runs a function in a subprocess with limits on its CPU time and memory.

A chat template or a grammar can ask for any amount of either inside one call of native code, which
no thread can interrupt. Here that ends only a small process, which is then replaced.
"""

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
from typing import Any

import psutil

MAX_CPU_SECONDS = 5.0  # It is not wall time, so a busy machine refuses no more than an idle one.
_MAX_MEMORY_BYTES = 128 << 20
_OUT_OF_MEMORY = f"it needs more than {_MAX_MEMORY_BYTES >> 20} MiB of memory"
_MAX_ERROR_CHARACTERS = 500


class SandboxError(Exception):
    """The function raised an exception, or exceeded a limit."""


class Sandbox:
    """One subprocess, started at the first call. Calls from several threads take turns."""

    def __init__(self, max_retained_bytes: int) -> None:
        """A process that has grown by more than `max_retained_bytes` is replaced, to free them."""
        self._max_retained_bytes = max_retained_bytes
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def run[Result](
        self,
        function: Callable[..., Result],
        *arguments: Any,
        warm_up: Callable[[], object] | None = None,
    ) -> Result:
        """The subprocess imports `function` by name, so its module should be quick to import.

        A new process first calls `warm_up`, to fill a cache that does not count against the limits.
        """
        call = pickle.dumps((function, arguments, warm_up, MAX_CPU_SECONDS))
        with self._lock:
            process = self._ensure_started()
            assert process.stdin and process.stdout
            is_reusable = False
            try:
                pickle.dump(call, process.stdin)
                process.stdin.flush()
                result, error_message, growth_bytes = pickle.load(process.stdout)
                is_reusable = growth_bytes <= self._max_retained_bytes
            except EOFError, BrokenPipeError, pickle.UnpicklingError:
                error_message = _describe_exit(process.wait())
            finally:
                if not is_reusable:
                    self._stop()
        if error_message is not None:
            raise SandboxError(error_message)
        return result

    def _ensure_started(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C must not reach it. It exits when its input closes.
            )
        return self._process

    def _stop(self) -> None:
        process = self._process
        self._process = None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


def _describe_exit(status: int) -> str:
    if status == -signal.SIGPROF:
        return f"it ran for more than {MAX_CPU_SECONDS:g} s"
    if status == -signal.SIGABRT:  # Native code aborts when it cannot allocate.
        return _OUT_OF_MEMORY
    return f"its worker process ended with status {status}"


def _serve_calls() -> None:
    """The subprocess's loop: it reads pickled calls on stdin, and writes results to stdout."""
    results = sys.stdout.buffer
    sys.stdout = sys.stderr  # A stray print must not corrupt the results.
    process = psutil.Process()
    baseline = None
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        function, arguments, warm_up, cpu_seconds = pickle.loads(pickle.load(sys.stdin.buffer))
        if baseline is None:  # It is measured only once the function's module has been imported.
            if warm_up:
                warm_up()
            baseline = process.memory_info()
            address_space = baseline.vms + _MAX_MEMORY_BYTES
            resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space))
        result = None
        error_message = None
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # Its signal ends the process.
        try:
            result = function(*arguments)
        except MemoryError:
            error_message = _OUT_OF_MEMORY
        except Exception as error:
            error_message = str(error)[:_MAX_ERROR_CHARACTERS]
        signal.setitimer(signal.ITIMER_PROF, 0)
        growth_bytes = process.memory_info().rss - baseline.rss
        pickle.dump((result, error_message, growth_bytes), results)
        results.flush()
        del arguments, result  # An idle process must not keep a client's text.


if __name__ == "__main__":
    try:
        _serve_calls()
    except EOFError:
        pass
    except MemoryError:  # The arguments or the result were too large.
        os.abort()
