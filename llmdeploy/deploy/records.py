"""What is remembered of each deployment, and whether its process is still that deployment's."""

from __future__ import annotations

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
from filelock import FileLock, Timeout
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

    @property
    def plan_file(self) -> Path:
        return folder_of(self.name) / f"{self.run}.plan.json"

    @property
    def ready_file(self) -> Path:
        """The process writes its URL here once it is ready."""
        return folder_of(self.name) / f"{self.run}.ready"

    def process(self) -> psutil.Process | None:
        """A pid gets reused. Only the deployment's own process holds its plan file open."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if any(Path(file.path) == self.plan_file for file in process.open_files()):
                return process
        return None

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
        state = self.state
        pid, url = (None, None) if state == "stopped" else (self.pid, self.url)
        return {"name": self.name, "pid": pid, "url": url, "state": state, "memory": self.memory}

    def save(self) -> None:
        with replacing(folder_of(self.name) / "record.json") as partial:
            partial.write_text(self.model_dump_json(indent=1), encoding="utf-8")


def _root() -> Path:
    root = os.environ.get("LLMDEPLOY_STATE") or platformdirs.user_state_dir("llmdeploy")
    return Path(root).expanduser().resolve() / "deployments"


def label_of(name: str) -> str:
    """A name as it may stand in a path, a unit's name or DNS."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:36].rstrip("-")
    return plain if plain[:1].isalpha() else f"model-{plain}".rstrip("-")


def folder_of(name: str) -> Path:
    return _root() / f"{label_of(name)}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def log_file(name: str) -> Path:
    return folder_of(name) / "log"


@contextmanager
def locked(name: str) -> Iterator[None]:
    """The system frees the lock if its holder dies."""
    _root().mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = FileLock(f"{folder_of(name)}.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another command on %s ...", name)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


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
