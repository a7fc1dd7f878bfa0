"""Where a batch's results go: a stream, or a file that a later run can continue.

A result's id names its line's number, that line's text, and the model and settings that answered
it. So the file alone tells whether it belongs to this run.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any

from llmdeploy.errors import InputError
from llmdeploy.plans.model_identity import model_identity
from llmdeploy.plans.plan import Plan
from llmdeploy.serve.batch_input import Line
from llmdeploy.storage import replacing
from llmdeploy.text.dialects import Json

_ID = re.compile(r"batch_req_(?P<number>\d+)_(?P<line>[0-9a-f]+)(?:_(?P<setup>[0-9a-f]+))?")
_START = b'{"id": "batch_req_'
# Every other key of `serving` is taken to shape the answers.
_ACCESS_KEYS = {
    "mode",
    "host",
    "port",
    "api_key_env",
    "allow_unauthenticated",
    "allowed_hosts",
    "allowed_origins",
    "image_sources",
    "queue",
}


@dataclass(frozen=True)
class Entry:
    """A result in the file."""

    offset: int
    line_digest: str
    custom_id: Any
    failed: bool


class Results:
    """Those for a pipe or a terminal, which has none of an earlier run."""

    def __init__(self, file: IO[bytes], plan: Plan) -> None:
        self._file, self._setup = file, _setup_digest(plan)
        self.answered: dict[int, Entry] = {}  # by earlier runs, by line number

    def unanswered(self, lines: Iterator[Line]) -> Iterator[Line]:
        return lines

    def write(self, line: Line, result: Json) -> None:
        identified = {"id": f"batch_req_{line.number}_{line.digest}_{self._setup}"} | result
        self._file.write(json.dumps(identified).encode() + b"\n")
        self._file.flush()


class ResultFile(Results):
    """Results are only ever appended, so a kill loses none. `tidy` puts them in order after."""

    def __init__(self, file: IO[bytes], plan: Plan, path: Path) -> None:
        super().__init__(file, plan)
        self._path = path
        self._entries: dict[int, Entry] = {}  # the latest for each line number
        self._in_order = True
        self._last_number = 0
        self._whole_bytes = 0
        file.seek(0)
        for row, written in enumerate(file, 1):
            if not written.endswith(b"\n") and _START.startswith(written[: len(_START)]):
                break  # an interruption tore it
            if written.strip():
                self._note(*self._read(row, written))
            self._whole_bytes += len(written)
        self.answered = {n: entry for n, entry in self._entries.items() if not entry.failed}

    def _read(self, row: int, written: bytes) -> tuple[int, Entry]:
        try:
            result = json.loads(written)
            match = _ID.fullmatch(result["id"])
            custom_id, failed = result["custom_id"], result["error"] is not None
        except (ValueError, KeyError, TypeError, RecursionError):
            match = None
        if not match or not written.endswith(b"\n"):
            raise self._refusal(f"its line {row} is not a batch result")
        if not failed and not match["setup"]:
            raise self._refusal("an earlier release wrote it, without noting the model")
        if not failed and match["setup"] != self._setup:
            raise self._refusal("it holds answers of another model, quantization or sampling")
        return int(match["number"]), Entry(self._whole_bytes, match["line"], custom_id, failed)

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"cannot continue {self._path}: {reason}; name another --output")

    def _note(self, number: int, entry: Entry) -> None:
        self._in_order = self._in_order and number > self._last_number
        self._last_number = number
        self._entries[number] = entry

    def unanswered(self, lines: Iterator[Line]) -> Iterator[Line]:
        """Checks every answer against its line, before anything in the file is changed."""
        unchecked = set(self.answered)
        retried = []
        while unchecked and (line := next(lines, None)):
            if line.number not in unchecked:
                retried.append(line)
            elif line.digest == self.answered[line.number].line_digest:
                unchecked.remove(line.number)
            else:
                raise self._refusal(f"line {line.number} of the input is not the one it answers")
        if unchecked:
            raise self._refusal(f"it answers line {min(unchecked)}, which this input lacks")
        self._file.truncate(self._whole_bytes)
        if len(self.answered) < len(self._entries):  # the errors make way for new attempts
            self._entries = dict(self.answered)
            self._in_order = False
        return chain(retried, lines)

    def write(self, line: Line, result: Json) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        super().write(line, result)
        failed = result["error"] is not None
        self._note(line.number, Entry(offset, line.digest, result["custom_id"], failed))

    def tidy(self) -> None:
        """Leaves one result for each line, in the input's order."""
        if self._in_order:
            return
        with replacing(self._path.resolve()) as partial, partial.open("wb") as ordered:
            shutil.copymode(self._path, partial)
            for _, entry in sorted(self._entries.items()):
                self._file.seek(entry.offset)
                ordered.write(self._file.readline())


@contextmanager
def open_results(target: Path | None, plan: Plan) -> Iterator[Results]:
    if target is None or str(target) == "-" or _is_stdout(target):
        yield Results(sys.stdout.buffer, plan)
        return
    is_stream = target.exists() and not target.is_file()
    try:
        file = target.open("ab" if is_stream else "a+b")
    except OSError as error:
        raise InputError(f"cannot open {target}: {error.strerror}") from None
    with file:
        if is_stream:
            yield Results(file, plan)
        else:
            _lock(file, target)
            results = ResultFile(file, plan, target)
            yield results
            results.tidy()


def _is_stdout(path: Path) -> bool:
    """Also when the shell has redirected it to a file, which is then not ours to read or cut."""
    return path.exists() and os.path.samestat(path.stat(), os.fstat(1))


def _lock(file: IO[bytes], path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another batch is writing {path}") from None
    if not os.path.samestat(path.stat(), os.fstat(file.fileno())):  # tidied since it was opened
        raise InputError(f"another batch is writing {path}")


def _setup_digest(plan: Plan) -> str:
    """Without the context and the machine, so that a rerun may fix a prompt that was too long."""
    setup: Json = {
        "model": model_identity(plan),
        "weights": plan.weights,
        "kv_cache": plan.capacity.cache_type,
        "serving": plan.serving.model_dump(
            mode="json", exclude=_ACCESS_KEYS, exclude_defaults=True
        ),
        "sampling": plan.serving.sampling.model_dump(mode="json"),
    }
    if plan.projector:
        setup["projector"] = model_identity(plan.projector)
        setup["image_tokens"] = plan.projector.vision.max_image_tokens
    return hashlib.sha256(json.dumps(setup, sort_keys=True).encode()).hexdigest()[:12]
