"""What is remembered of each deployment, and whether its process is still that deployment's."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import platformdirs
import psutil
from pydantic import Field

from llmdeploy.errors import InputError, suggest
from llmdeploy.progress import log
from llmdeploy.spec.values import Strict
from llmdeploy.storage import replacing

RECORD_FORMAT = 1


class Record(Strict):
    format: Literal[1] = 1
    name: str
    run: str = Field(pattern=r"^[0-9a-f]+$")  # names the files of one start
    pid: int = Field(gt=0)
    rank: int
    identity: str  # of what was asked for
    memory: dict[str, int]  # of this machine's pools
    origin: str | None = None  # the recipe or saved plan that was applied; unknown in old records

    @property
    def plan_file(self) -> Path:
        return folder_of(self.name) / f"{self.run}.plan.json"

    @property
    def ready_file(self) -> Path:
        """The process writes its URL here once it is ready."""
        return folder_of(self.name) / f"{self.run}.ready"

    def process(self) -> psutil.Process | None:
        return holder(self.pid, self.plan_file)

    @property
    def url(self) -> str | None:
        with suppress(FileNotFoundError):
            return self.ready_file.read_text() or None
        return None

    @property
    def state(self) -> str:
        ready = self.ready_file.exists()
        return ("running" if ready else "starting") if self.process() else "stopped"

    def status(self) -> dict[str, Any]:
        # During a replacement, the old version has closed its port but may still be alive.
        state = "starting" if switcher(self.name) else self.state
        pid, url = (self.pid, self.url) if self.process() else (None, None)
        return {"name": self.name, "pid": pid, "url": url, "state": state, "memory": self.memory}

    def save(self) -> None:
        with replacing(folder_of(self.name) / "record.json") as partial:
            partial.write_text(self.model_dump_json(indent=1), encoding="utf-8")


def holder(pid: int, path: Path) -> psutil.Process | None:
    """A pid gets reused, so a process counts as ours only while it holds our file open."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if any(Path(file.path) == path for file in process.open_files()):
            return process
    return None


def state_folder() -> Path:
    root = os.environ.get("LLMDEPLOY_STATE") or platformdirs.user_state_dir("llmdeploy")
    return Path(root).expanduser().resolve()


def _root() -> Path:
    return state_folder() / "deployments"


def _slug(name: str) -> str:
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:36].rstrip("-")
    return plain if plain[:1].isalpha() else f"model-{plain}".rstrip("-")


def _slug_and_hash(name: str) -> str:
    return f"{_slug(name)}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def label_of(name: str) -> str:
    """A name as it may stand in a file's name or in DNS. Different names get different labels."""
    # In Kubernetes, a Service and a Secret of the deployment NAME end so.
    is_label = name == _slug(name) and not name.endswith(("-peers", "-mtls"))
    return name if is_label else _slug_and_hash(name)


def folder_of(name: str) -> Path:
    return _root() / _slug_and_hash(name)


def log_file(name: str) -> Path:
    return folder_of(name) / "log"


def switcher_file(name: str) -> Path:
    return folder_of(name) / "switcher.pid"


def switcher(name: str) -> psutil.Process | None:
    """The process that is replacing this deployment, if any."""
    with suppress(FileNotFoundError, ValueError):
        return holder(int(switcher_file(name).read_text()), switcher_file(name))
    return None


@contextmanager
def locked(name: str) -> Iterator[int]:
    """Yields a file descriptor. The lock is held until every process that has it closes it."""
    _root().mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(f"{folder_of(name)}.lock", "ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for another command on %s ...", name)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()


def _read(path: Path) -> Record | None:
    try:
        data = json.loads(path.read_bytes())
        if isinstance(data, dict) and data.get("format", RECORD_FORMAT) != RECORD_FORMAT:
            raise InputError(f"{path} has format {data['format']!r:.20}, from a later release")
        return Record.model_validate(data)
    except FileNotFoundError:
        return None
    except InputError:
        raise
    except ValueError:
        raise InputError(
            f"{path} is damaged; stop its process, if any, and remove its folder"
        ) from None


def find(name: str) -> Record | None:
    return _read(folder_of(name) / "record.json")


def every_record() -> list[Record]:
    records: list[Record] = []
    for path in sorted(_root().glob("*/record.json")):
        try:
            records += filter(None, [_read(path)])
        except InputError as error:
            log.warning(str(error))
    return records


def unknown(name: str) -> InputError:
    names = [record.name for record in every_record()]
    return InputError(
        f"there is no deployment '{name}'" + (f"; {suggest(name, names)}" if names else "")
    )
