"""Starts and stops the process of a deployment."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from llmdeploy.deploy.records import Record, folder_of, log_file
from llmdeploy.errors import InputError, LlmdeployError, MachineError
from llmdeploy.progress import log
from llmdeploy.serve.listening import DRAIN, READY_FILE

POLL_SECONDS = 0.05
DRAIN_SECONDS, _STOP_SECONDS = 15 * 60, 15


def start(
    record: Record,
    environment: Mapping[str, str],
    while_waiting: Callable[[], None] = lambda: None,
) -> Record:
    """Runs the record's plan file, and returns the saved record once the process is ready."""
    record.ready_file.unlink(missing_ok=True)
    with log_file(record.name).open("ab") as output:
        log_start = output.tell()
        child = _spawn(record, output.fileno(), environment)
    assert child.stdin
    try:
        record = record.model_copy(update={"pid": child.pid})
        record.save()
        child.stdin.write(b"\n")
        child.stdin.close()
        while not record.ready_file.exists():
            if child.poll() is not None:
                raise _failure(record.name, child.returncode, log_start)
            time.sleep(POLL_SECONDS)
            while_waiting()
    except BaseException:
        child.terminate()
        raise
    for pattern in ("*.plan.json", "*.ready"):
        for file in folder_of(record.name).glob(pattern):
            if not file.name.startswith(record.run):
                file.unlink()
    return record


def stop(record: Record, *, drain: bool) -> dict[str, str]:
    """Returns the environment that the process had."""
    environment = {}
    steps = [(signal.SIGTERM, _STOP_SECONDS), (signal.SIGKILL, _STOP_SECONDS)]
    if process := record.process():
        if drain and record.url:
            log.info("Letting the requests in flight finish ...")
            steps.insert(0, (DRAIN, DRAIN_SECONDS))
        with suppress(psutil.NoSuchProcess):
            environment = process.environ()
            for sent, seconds in steps:
                process.send_signal(sent)
                if _ends_within(process, seconds):
                    break
    return environment


def with_this_package(environment: Mapping[str, str]) -> dict[str, str]:
    """So that a child runs this copy of llmdeploy, installed or not."""
    paths = [*filter(None, [environment.get("PYTHONPATH")]), str(Path(__file__).parents[2])]
    return {**environment, "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths))}


def _ends_within(process: psutil.Process, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    # Its memory and its port are free once it is a zombie, with no other thread left.
    while process.is_running() and (
        process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    ):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _spawn(record: Record, output: int, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """It waits for a line, so that no server ever runs without a record."""
    script = 'read -r _ && exec "$0" -P -m llmdeploy apply "$1" --rank "$2" </dev/null'
    with record.plan_file.open("rb") as mark:
        return subprocess.Popen(
            ["/bin/sh", "-c", script, sys.executable, record.plan_file, str(record.rank)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[mark.fileno()],
            start_new_session=True,
            env=with_this_package(environment) | {READY_FILE: str(record.ready_file)},
        )


def _failure(name: str, exit_status: int, log_start: int) -> LlmdeployError:
    """The cause is the process's last error message, or else the last line that it wrote."""
    with log_file(name).open("rb") as file:
        file.seek(log_start)
        lines = file.read().decode(errors="replace").splitlines()
    last = max((i for i, line in enumerate(lines) if line.startswith("error: ")), default=-1)
    cause = "\n".join(lines[last:]).removeprefix("error: ")
    killed = f" (signal {-exit_status})" if exit_status < 0 else ""
    error = LlmdeployError(f"{name} failed to start{killed}: {cause}")
    if exit_status in (InputError.status, MachineError.status):
        error.status = exit_status
    return error
