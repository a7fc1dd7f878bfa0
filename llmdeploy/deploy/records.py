"""The stored state of deployments. There is no daemon, so these files are all that is known.

Each deployment has a folder under `deployments/` in the state folder, which holds:

    record.json      its Record
    RUN.plan.json    the plan that its process runs, and keeps open
    RUN.ready        its URL, which its process writes once it is ready
    log              its process's output
    switcher.pid     the process that last replaced it; see `switching.py`
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import platformdirs
import psutil
from pydantic import Field

from llmdeploy.deploy.labels import hashed_label
from llmdeploy.errors import InputError, suggest
from llmdeploy.progress import log
from llmdeploy.spec.values import StrictModel
from llmdeploy.storage import atomic_write

RECORD_FORMAT = 1
_RECORD_FILE = "record.json"


class DeploymentRecord(StrictModel):
    """What `apply --detach` has started under one name. The field names are a stored format."""

    format: Literal[1] = 1
    name: str
    run: str = Field(pattern=r"^[0-9a-f]+$")  # This random id names the files of one version.
    pid: int = Field(gt=0)
    rank: int
    identity: str  # This hash covers the recipe, the profile and the model's files.
    memory: dict[str, int]  # It has the bytes in each of this machine's memory pools.
    # This is the recipe or the saved plan that was applied. Older releases did not store it.
    origin: str | None = None

    @property
    def plan_file(self) -> Path:
        return deployment_folder(self.name) / f"{self.run}.plan.json"

    @property
    def ready_file(self) -> Path:
        return deployment_folder(self.name) / f"{self.run}.ready"

    def process(self) -> psutil.Process | None:
        """Returns the deployment's process, or None if it has ended."""
        return process_holding_file(self.pid, self.plan_file)

    @property
    def url(self) -> str | None:
        """The server's URL. It is None until that is ready, and for any rank but 0."""
        try:
            return self.ready_file.read_text() or None
        except FileNotFoundError:
            return None

    @property
    def state(self) -> Literal["starting", "running", "stopped"]:
        is_ready = self.ready_file.exists()
        if not self.process():
            return "stopped"
        return "running" if is_ready else "starting"

    def status(self) -> dict[str, Any]:
        """Returns the deployment's row in `llmdeploy status`."""
        # During a replacement, the old version has closed its port but may still be alive.
        state = "starting" if switcher_process(self.name) else self.state
        is_alive = self.process() is not None
        return {
            "name": self.name,
            "pid": self.pid if is_alive else None,
            "url": self.url if is_alive else None,
            "state": state,
            "memory": self.memory,
        }

    def save(self) -> None:
        with atomic_write(deployment_folder(self.name) / _RECORD_FILE) as temporary_path:
            temporary_path.write_text(self.model_dump_json(indent=1), encoding="utf-8")


def find_record(name: str) -> DeploymentRecord | None:
    return _read_record(deployment_folder(name) / _RECORD_FILE)


def require_record(name: str) -> DeploymentRecord:
    """Returns the deployment's record, or raises an error that suggests another name."""
    if record := find_record(name):
        return record
    message = f"there is no deployment '{name}'"
    if names := [record.name for record in all_records()]:
        message += f"; {suggest(name, names)}"
    raise InputError(message)


def all_records() -> list[DeploymentRecord]:
    """Returns the records of all deployments. One that cannot be read gives only a warning."""
    records = []
    for path in sorted(_deployments_folder().glob(f"*/{_RECORD_FILE}")):
        try:
            if record := _read_record(path):
                records.append(record)
        except InputError as error:
            log.warning(str(error))
    return records


def _read_record(path: Path) -> DeploymentRecord | None:
    try:
        data = json.loads(path.read_bytes())
        if isinstance(data, dict) and data.get("format", RECORD_FORMAT) != RECORD_FORMAT:
            raise InputError(f"{path} has format {data['format']!r:.20}, from a later release")
        return DeploymentRecord.model_validate(data)
    except FileNotFoundError:
        return None
    except InputError:  # It is a ValueError too, and must not be reworded below.
        raise
    except ValueError:
        raise InputError(
            f"{path} is damaged; stop its process, if any, and remove its folder"
        ) from None


def state_folder() -> Path:
    root = os.environ.get("LLMDEPLOY_STATE") or platformdirs.user_state_dir("llmdeploy")
    return Path(root).expanduser().resolve()


def _deployments_folder() -> Path:
    return state_folder() / "deployments"


def deployment_folder(name: str) -> Path:
    """Returns the folder of the deployment with this name, which need not exist."""
    return _deployments_folder() / hashed_label(name)


def log_file(name: str) -> Path:
    return deployment_folder(name) / "log"


def switcher_pid_file(name: str) -> Path:
    return deployment_folder(name) / "switcher.pid"


def switcher_process(name: str) -> psutil.Process | None:
    """Returns the process that is replacing this deployment with a new version, if any."""
    path = switcher_pid_file(name)
    try:
        return process_holding_file(int(path.read_text()), path)
    except FileNotFoundError, ValueError:
        return None


def process_holding_file(pid: int, path: Path) -> psutil.Process | None:
    """Returns the process with this pid, but only if it has the file open.

    Pids are reused, so the pid alone could mean a stranger's process.
    """
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if any(Path(file.path) == path for file in process.open_files()):
            return process
    return None


@contextmanager
def lock_deployment(name: str) -> Iterator[int]:
    """Keeps other commands from changing this deployment, and yields the lock's file descriptor.

    A child process can inherit that. The lock is held until every process has closed it.
    """
    _deployments_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(f"{deployment_folder(name)}.lock", "ab") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for another command on %s ...", name)
            fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield lock_file.fileno()
