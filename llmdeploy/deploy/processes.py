"""Starts and stops the process of a deployment, which runs `llmdeploy apply PLAN_FILE`."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from llmdeploy.deploy.records import DeploymentRecord, deployment_folder, log_file
from llmdeploy.errors import InputError, LlmdeployError, MachineError
from llmdeploy.progress import log
from llmdeploy.serve.startup import DRAIN_SIGNAL, READY_FILE_VARIABLE

POLL_SECONDS = 0.05
DRAIN_SECONDS = 15 * 60  # A server gets this long to finish the requests in flight.
ERROR_PREFIX = "error: "  # The command line starts its last message with this when it fails.
_STOP_SECONDS = 15
_EXIT_POLL_SECONDS = 0.02


def start_process(
    record: DeploymentRecord,
    environment: Mapping[str, str],
    while_waiting: Callable[[], None] = lambda: None,
) -> DeploymentRecord:
    """Runs the record's plan file. Once that is ready, returns the record as saved, with a pid."""
    record.ready_file.unlink(missing_ok=True)
    with log_file(record.name).open("ab") as output:
        log_offset = output.tell()
        child = _spawn_paused(record, output.fileno(), environment)
    assert child.stdin
    try:
        record = record.model_copy(update={"pid": child.pid})
        record.save()
        child.stdin.write(b"\n")  # This lets the child go on.
        child.stdin.close()
        while not record.ready_file.exists():
            if child.poll() is not None:
                raise _startup_error(record.name, child.returncode, log_offset)
            time.sleep(POLL_SECONDS)
            while_waiting()
    except BaseException:
        child.terminate()
        raise
    _remove_files_of_other_runs(record)
    return record


def stop_process(record: DeploymentRecord, *, drain: bool) -> dict[str, str]:
    """Stops the deployment's process, and returns the environment that it had, or {}.

    With `drain`, a server first finishes the requests in flight.
    """
    process = record.process()
    if not process:
        return {}
    signals_and_timeouts = [(signal.SIGTERM, _STOP_SECONDS), (signal.SIGKILL, _STOP_SECONDS)]
    if drain and record.url:
        log.info("Letting the requests in flight finish ...")
        signals_and_timeouts.insert(0, (DRAIN_SIGNAL, DRAIN_SECONDS))
    environment = {}
    with suppress(psutil.NoSuchProcess):
        environment = process.environ()
        for signal_number, timeout_seconds in signals_and_timeouts:
            process.send_signal(signal_number)
            if _wait_for_exit(process, timeout_seconds):
                break
    return environment


def with_package_on_path(environment: Mapping[str, str]) -> dict[str, str]:
    """Extends PYTHONPATH so that a child finds this copy of llmdeploy, installed or not."""
    package_parent = str(Path(__file__).parents[2])
    python_path = environment.get("PYTHONPATH")
    if not python_path or python_path == package_parent:
        return {**environment, "PYTHONPATH": package_parent}
    return {**environment, "PYTHONPATH": python_path + os.pathsep + package_parent}


def _spawn_paused(
    record: DeploymentRecord, log_descriptor: int, environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Starts a shell that turns into the server once it reads a line from its standard input.

    The caller saves the pid in between, so that no server ever runs without a record.
    """
    script = 'read -r _ && exec "$0" -P -m llmdeploy apply "$1" --rank "$2" </dev/null'
    # The child inherits the open plan file, by which `Record.process` recognizes it.
    with record.plan_file.open("rb") as plan_file:
        return subprocess.Popen(
            ["/bin/sh", "-c", script, sys.executable, record.plan_file, str(record.rank)],
            stdin=subprocess.PIPE,
            stdout=log_descriptor,
            stderr=log_descriptor,
            pass_fds=[plan_file.fileno()],
            start_new_session=True,
            env=with_package_on_path(environment) | {READY_FILE_VARIABLE: str(record.ready_file)},
        )


def _startup_error(name: str, exit_status: int, log_offset: int) -> LlmdeployError:
    """Returns an error with the process's last error message, or else its last line of output."""
    with log_file(name).open("rb") as file:
        file.seek(log_offset)
        lines = file.read().decode(errors="replace").splitlines()
    error_starts = [index for index, line in enumerate(lines) if line.startswith(ERROR_PREFIX)]
    cause_lines = lines[error_starts[-1] :] if error_starts else lines[-1:]
    cause = "\n".join(cause_lines).removeprefix(ERROR_PREFIX)
    signal_note = f" (signal {-exit_status})" if exit_status < 0 else ""
    error = LlmdeployError(f"{name} failed to start{signal_note}: {cause}")
    if exit_status in (InputError.status, MachineError.status):
        error.status = exit_status
    return error


def _remove_files_of_other_runs(record: DeploymentRecord) -> None:
    for pattern in ("*.plan.json", "*.ready"):
        for path in deployment_folder(record.name).glob(pattern):
            if not path.name.startswith(record.run):
                path.unlink()


def _wait_for_exit(process: psutil.Process, timeout_seconds: float) -> bool:
    """Returns whether the process has ended in time."""
    deadline = time.monotonic() + timeout_seconds
    while not _has_exited(process):
        if time.monotonic() > deadline:
            return False
        time.sleep(_EXIT_POLL_SECONDS)
    return True


def _has_exited(process: psutil.Process) -> bool:
    if not process.is_running():
        return True
    # A zombie has given up its memory and its port, once it has no other thread left.
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
