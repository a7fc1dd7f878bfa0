"""Batch mode: OpenAI's batch JSON Lines in, and a result for each line out, in the same order."""

from __future__ import annotations

import asyncio
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path

from pydantic import ValidationError

from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.llm.api import LLM
from llmdeploy.plans.plan import Plan
from llmdeploy.progress import log, stage
from llmdeploy.serve.app import ENDPOINTS
from llmdeploy.serve.batch_input import Line, read_lines
from llmdeploy.serve.batch_output import Entry, open_results
from llmdeploy.serve.bodies import explain
from llmdeploy.text.dialects import Json

_QUEUED_FOR_EACH_SLOT = 8  # so that one long answer at the head leaves no slot idle
_ENVELOPE_KEYS = ("custom_id", "method", "url")


class RepeatedId(InputError):
    pass


def run_batch(plan: Plan, source: Path | None = None, target: Path | None = None) -> None:
    """A target with results of this input and plan is continued, and its failures are retried."""
    lines, total = read_lines(source)
    with open_results(target, plan) as results:
        lines = results.unanswered(lines)
        answered, failed = len(results.answered), 0
        if answered:
            log.info("Resuming after %d results", answered)
        if answered != total:
            remaining = None if total is None else total - answered
            with LLM(plan) as llm:
                log.info("Running a batch with %s on %s", plan.name, llm.backend)
                with stage("Answering", remaining, counted=True) as advance:

                    def write(line: Line, result: Json) -> None:
                        nonlocal answered, failed
                        results.write(line, result)
                        if result["error"] is None:
                            answered += 1
                        else:
                            failed += 1
                        advance(1)

                    asyncio.run(_Answerer(llm, results.answered).answer_all(lines, write))
    log.info("Answered %d of %d requests", answered, answered + failed)
    if failed:
        raise LlmdeployError(
            f"{failed} of {answered + failed} requests failed; their lines hold an `error`"
        )


class _Answerer:
    def __init__(self, llm: LLM, answered: Mapping[int, Entry]) -> None:
        self._llm = llm
        self._line_of_id = {json.dumps(entry.custom_id): n for n, entry in answered.items()}

    async def answer_all(self, lines: Iterator[Line], write: Callable[[Line, Json], None]) -> None:
        """Reading and writing go on side by side, so no result waits for more input."""
        room = _QUEUED_FOR_EACH_SLOT * self._llm.plan.capacity.parallel
        started: asyncio.Queue[tuple[Line, asyncio.Task[Json]] | None] = asyncio.Queue(room)

        async def start_each() -> None:
            while line := await _next_line(lines):
                await started.put((line, asyncio.create_task(self._answer(line))))
            await started.put(None)

        async def write_each() -> None:
            while item := await started.get():
                line, task = item
                write(line, await task)

        await asyncio.gather(start_each(), write_each())

    async def _answer(self, line: Line) -> Json:
        result: Json = {"custom_id": None, "response": None, "error": None}
        try:
            entry = line.parse()
            result["custom_id"] = custom_id = entry.get("custom_id")
            first = self._line_of_id.setdefault(json.dumps(custom_id), line.number)
            if custom_id is not None and first != line.number:
                raise RepeatedId(f"its custom_id is already that of line {first}")
            return result | {"response": await self._respond(entry)}
        except (LlmdeployError, ValidationError) as error:
            if self._llm.engine.failure:  # no fault of the line, and every later one would fail
                raise self._llm.engine.failure from None
            problem = explain(error)[1]["error"]
            code = problem["code"] or problem["type"]
            if isinstance(error, RepeatedId):
                code = "duplicate_custom_id"
            log.info("Failed: line %d (%s)", line.number, code)
            message = f"line {line.number}: {problem['message']}"
            return result | {"error": {"code": code, "message": message}}

    async def _respond(self, entry: Json) -> Json:
        if "body" in entry:
            data = entry["body"]
        else:  # a bare request body will do
            data = {key: value for key, value in entry.items() if key not in _ENVELOPE_KEYS}
        is_completion = isinstance(data, dict) and "prompt" in data
        url = str(entry.get("url", "/v1/completions" if is_completion else "/v1/chat/completions"))
        if url not in ENDPOINTS:
            raise InputError(f"url must be one of {', '.join(ENDPOINTS)}")
        body = ENDPOINTS[url].model_validate(data)
        job = await asyncio.to_thread(body.job, self._llm)
        try:
            job.start()
            return {"status_code": 200, "request_id": job.id, "body": await body.whole(job)}
        finally:
            job.cancel()
            job.release()


async def _next_line(lines: Iterator[Line]) -> Line | None:
    """On a daemon thread: asyncio's own would keep Ctrl-C waiting for an open pipe's next line."""
    future: Future[Line | None] = Future()
    future.set_running_or_notify_cancel()

    def read() -> None:
        try:
            future.set_result(next(lines, None))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=read, name="llmdeploy-batch-input", daemon=True).start()
    return await asyncio.wrap_future(future)
