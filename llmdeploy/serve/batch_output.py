"""Writes a batch's results to a stream, or to a file from which a later run can resume.

A result's id holds its input line's number, a digest of that line, and a digest of the model and
the settings that answered it. So the file alone tells whether it belongs to this run.
"""

import fcntl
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
from llmdeploy.serve.batch_input import InputLine, short_digest
from llmdeploy.storage import atomic_write
from llmdeploy.text.json_values import Json

_RESULT_ID = re.compile(r"batch_req_(?P<number>\d+)_(?P<line>[0-9a-f]+)(?:_(?P<setup>[0-9a-f]+))?")
_RESULT_PREFIX = b'{"id": "batch_req_'
_STDOUT_DESCRIPTOR = 1
# These keys of `serving` cannot change an answer. Every other key is assumed to.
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
class StoredResult:
    """What is remembered about one result in the output file."""

    offset: int
    line_digest: str
    custom_id: Any
    failed: bool


class ResultStream:
    """Writes results to a pipe or a terminal, which holds none of an earlier run."""

    def __init__(self, file: IO[bytes], plan: Plan) -> None:
        self._file = file
        self._setup_digest = _setup_digest(plan)
        self.answered: dict[int, StoredResult] = {}  # earlier runs' successes, by line number

    def skip_answered(self, lines: Iterator[InputLine]) -> Iterator[InputLine]:
        """Returns the lines that still need a result."""
        return lines

    def write(self, line: InputLine, result: Json) -> None:
        result_id = f"batch_req_{line.number}_{line.digest}_{self._setup_digest}"
        self._file.write(json.dumps({"id": result_id} | result).encode() + b"\n")
        self._file.flush()


class ResultFile(ResultStream):
    """Results are only appended, so a kill loses none. `compact` sorts them at the end."""

    def __init__(self, file: IO[bytes], plan: Plan, path: Path) -> None:
        super().__init__(file, plan)
        self._path = path
        self._results: dict[int, StoredResult] = {}  # the latest for each line number
        self._needs_compacting = False
        self._last_line_number = 0
        self._intact_bytes = 0  # the length of the file without a half-written last row
        file.seek(0)
        for row_number, row in enumerate(file, 1):
            if _is_half_written(row):
                break
            if row.strip():
                self._load_row(row_number, row)
            self._intact_bytes += len(row)
        self.answered = {
            number: result for number, result in self._results.items() if not result.failed
        }

    def _load_row(self, row_number: int, row: bytes) -> None:
        try:
            result = json.loads(row)
            id_parts = _RESULT_ID.fullmatch(result["id"])
            custom_id = result["custom_id"]
            failed = result["error"] is not None
        except ValueError, KeyError, TypeError, RecursionError:
            id_parts = None
        if not id_parts or not row.endswith(b"\n"):
            raise self._cannot_resume(f"its line {row_number} is not a batch result")
        if not failed and not id_parts["setup"]:
            raise self._cannot_resume("an earlier release wrote it, without noting the model")
        if not failed and id_parts["setup"] != self._setup_digest:
            raise self._cannot_resume("it holds answers of another model, quantization or sampling")
        stored = StoredResult(
            self._intact_bytes, line_digest=id_parts["line"], custom_id=custom_id, failed=failed
        )
        self._remember(int(id_parts["number"]), stored)

    def _cannot_resume(self, reason: str) -> InputError:
        return InputError(f"cannot continue {self._path}: {reason}; name another --output")

    def _remember(self, line_number: int, result: StoredResult) -> None:
        if line_number <= self._last_line_number:
            self._needs_compacting = True
        self._last_line_number = line_number
        self._results[line_number] = result

    def skip_answered(self, lines: Iterator[InputLine]) -> Iterator[InputLine]:
        """Checks every stored answer against its input line before it changes the file."""
        unchecked = set(self.answered)
        to_retry = []
        while unchecked:
            line = next(lines, None)
            if line is None:
                raise self._cannot_resume(
                    f"it answers line {min(unchecked)}, which this input lacks"
                )
            if line.number not in unchecked:
                to_retry.append(line)
            elif line.digest == self.answered[line.number].line_digest:
                unchecked.remove(line.number)
            else:
                raise self._cannot_resume(
                    f"line {line.number} of the input is not the one it answers"
                )
        self._file.truncate(self._intact_bytes)
        if len(self.answered) < len(self._results):  # New attempts replace the failed results.
            self._results = dict(self.answered)
            self._needs_compacting = True
        return chain(to_retry, lines)

    def write(self, line: InputLine, result: Json) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        super().write(line, result)
        stored = StoredResult(
            offset,
            line_digest=line.digest,
            custom_id=result["custom_id"],
            failed=result["error"] is not None,
        )
        self._remember(line.number, stored)

    def compact(self) -> None:
        """Rewrites the file with one result for each line, in the input's order."""
        if not self._needs_compacting:
            return
        with atomic_write(self._path.resolve()) as new_path, new_path.open("wb") as new_file:
            shutil.copymode(self._path, new_path)
            for _, result in sorted(self._results.items()):
                self._file.seek(result.offset)
                new_file.write(self._file.readline())


@contextmanager
def open_results(target: Path | None, plan: Plan) -> Iterator[ResultStream]:
    if target is None or str(target) == "-" or _is_stdout(target):
        yield ResultStream(sys.stdout.buffer, plan)
        return
    is_stream = target.exists() and not target.is_file()
    try:
        file = target.open("ab" if is_stream else "a+b")
    except OSError as error:
        raise InputError(f"cannot open {target}: {error.strerror}") from None
    with file:
        if is_stream:
            yield ResultStream(file, plan)
        else:
            _lock(file, target)
            results = ResultFile(file, plan, target)
            yield results
            results.compact()


def _is_half_written(row: bytes) -> bool:
    """Whether the row is the start of a result whose writing was interrupted."""
    return not row.endswith(b"\n") and _RESULT_PREFIX.startswith(row[: len(_RESULT_PREFIX)])


def _is_stdout(path: Path) -> bool:
    """This also finds a file to which the shell redirects, which must not be read or truncated."""
    return path.exists() and os.path.samestat(path.stat(), os.fstat(_STDOUT_DESCRIPTOR))


def _lock(file: IO[bytes], path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another batch is writing {path}") from None
    # Another run may have compacted, and so replaced, the file since it was opened.
    if not os.path.samestat(path.stat(), os.fstat(file.fileno())):
        raise InputError(f"another batch is writing {path}")


def _setup_digest(plan: Plan) -> str:
    """A digest of the model and the settings that shape the answers.

    It leaves out the context and the machine, so that a rerun can fit a prompt that was too long.
    """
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
        setup["image_tokens"] = plan.projector.model.max_image_tokens
    return short_digest(json.dumps(setup, sort_keys=True))
