"""Batch mode: OpenAI's batch JSON Lines in, and a result for each line out, in the same order."""

from __future__ import annotations

import asyncio
import fcntl
import hashlib
import json
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TextIO

from pydantic import ValidationError

from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.llm import LLM
from llmdeploy.planner.plan import Plan
from llmdeploy.progress import log, stage
from llmdeploy.serve.app import ENDPOINTS
from llmdeploy.serve.bodies import MAX_BODY_BYTES, explain, parse_json
from llmdeploy.serve.standard_input import text_input
from llmdeploy.text.dialects import Json

_QUEUED_FOR_EACH_SLOT = 8  # so that one long answer at the head leaves no slot idle
Line = tuple[int, str]  # with its number


def run_batch(plan: Plan, source: Path | None = None, target: Path | None = None) -> None:
    """A target that holds the results of the first lines is continued."""
    if source is None and sys.stdin.isatty():
        raise InputError("batch mode reads JSON Lines: give --input FILE, or pipe them in")
    with ExitStack() as stack:
        text = text_input(stack.enter_context(_open(source, "rb")) if source else None)
        total = sum(1 for _ in _lines(text)) if text.seekable() else None
        if total is not None:
            text.seek(0)
        lines, failed = _lines(text), Counter[bool]()
        out: IO[bytes] = sys.stdout.buffer
        if target:
            out = stack.enter_context(_open(target, "a+b"))
            failed = _skip_answered(out, lines)
        if failed.total() != total:
            llm = stack.enter_context(LLM(plan))
            log.info("Running a batch with %s on %s", plan.name, llm.backend)
            advance = stack.enter_context(
                stage("Answering", total and total - failed.total(), counted=True)
            )

            def write(result: Json) -> None:
                out.write(json.dumps(result).encode() + b"\n")
                out.flush()
                failed[result["error"] is not None] += 1
                advance(1)

            asyncio.run(_answer_lines(llm, lines, write))
    log.info("Answered %d of %d requests", failed[False], failed.total())
    if failed[True]:
        raise LlmdeployError(
            f"{failed[True]} of {failed.total()} requests failed; their lines hold an `error`"
        )


def _open(path: Path, mode: str) -> IO[bytes]:
    try:
        return path.open(mode)
    except OSError as error:
        raise InputError(f"cannot open {path}: {error.strerror}") from None


def _lines(text: TextIO) -> Iterator[Line]:
    return (
        (number, line.strip())
        for number, line in enumerate(iter(text.readline, ""), 1)
        if line.strip()
    )


def _result_id(line: Line) -> str:
    """It depends on the request, so that results of other input are never taken for these."""
    return (
        f"batch_req_{line[0]}_{hashlib.sha256(line[1].encode(errors='replace')).hexdigest()[:12]}"
    )


def _skip_answered(out: IO[bytes], lines: Iterator[Line]) -> Counter[bool]:
    """Consumes the lines that `out` has results for, and counts those by whether they failed."""
    try:
        fcntl.flock(out, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another batch is writing {out.name}") from None
    failed, kept = Counter[bool](), 0
    out.seek(0)
    for number, written in enumerate(out, 1):
        if not written.endswith(b"\n") and b'{"id": "batch_req_'.startswith(written[:18]):
            break  # an interruption tore it
        line = next(lines, None)
        if not line or not written.startswith(f'{{"id": "{_result_id(line)}"'.encode()):
            raise InputError(
                f"{out.name}:{number} is not a result of this input; name another --output"
            )
        failed[not written.rstrip().endswith(b'"error": null}')] += 1
        kept += len(written)
    out.truncate(kept)
    if kept:
        log.info("Resuming after %d results", failed.total())
    return failed


async def _answer_lines(llm: LLM, lines: Iterator[Line], write: Callable[[Json], None]) -> None:
    pending: deque[asyncio.Task[Json]] = deque()
    for line in lines:
        pending.append(asyncio.create_task(_answer_line(llm, line)))
        if len(pending) > _QUEUED_FOR_EACH_SLOT * llm.plan.capacity.parallel:
            write(await pending.popleft())
    for task in pending:
        write(await task)


async def _answer_line(llm: LLM, line: Line) -> Json:
    result: Json = {"id": _result_id(line), "custom_id": None, "response": None, "error": None}
    try:
        entry = _parse(line[1])
        result["custom_id"] = entry.get("custom_id")
        data = entry.get("body", entry)  # a bare request body will do
        default = (
            "/v1/completions"
            if isinstance(data, dict) and "prompt" in data
            else "/v1/chat/completions"
        )
        if (url := str(entry.get("url", default))) not in ENDPOINTS:
            raise InputError(f"url must be one of {', '.join(ENDPOINTS)}")
        body = ENDPOINTS[url].model_validate(data)
        job = await asyncio.to_thread(body.job, llm)
        try:
            job.start()
            response = {"status_code": 200, "request_id": job.id, "body": await body.whole(job)}
        finally:
            job.cancel()
        return result | {"response": response}
    except (LlmdeployError, ValidationError) as error:
        if llm.engine.failure:  # no fault of the line, which a later run should answer
            raise llm.engine.failure from None
        problem = explain(error)[1]["error"]
        code, message = problem["code"] or problem["type"], f"line {line[0]}: {problem['message']}"
        log.info("Failed: line %d (%s)", line[0], code)
        return result | {"error": {"code": code, "message": message}}


def _parse(line: str) -> Json:
    if len(line) > MAX_BODY_BYTES:
        raise InputError(f"the line is longer than {MAX_BODY_BYTES >> 20} MiB")
    try:
        line.encode()
    except UnicodeEncodeError:
        raise InputError("not UTF-8 text") from None
    return parse_json(line)
