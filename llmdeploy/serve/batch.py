"""Batch mode: reads requests in OpenAI's batch JSON Lines, and writes their results in order."""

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
from llmdeploy.progress import log, progress_stage
from llmdeploy.serve.app import GENERATE_ROUTES, POOLING_ROUTES
from llmdeploy.serve.batch_input import InputLine, read_input_lines
from llmdeploy.serve.batch_output import StoredResult, open_results
from llmdeploy.serve.http_errors import error_body
from llmdeploy.serve.job import new_id
from llmdeploy.serve.protocols.base_request import GenerateRequest
from llmdeploy.serve.protocols.pooling import PoolingBody
from llmdeploy.serve.response_writer import encode_json
from llmdeploy.text.json_values import Json

# Results are written in order. With this many requests in flight, a long one leaves no slot idle.
_IN_FLIGHT_PER_SLOT = 8
_ENVELOPE_KEYS = ("custom_id", "method", "url")
_URL_BY_KEY = {"prompt": "/v1/completions", "input": "/v1/embeddings", "query": "/v1/rerank"}


class _DuplicateIdError(InputError):
    """Two lines of the input have the same `custom_id`."""


def run_batch(plan: Plan, source: Path | None = None, target: Path | None = None) -> None:
    """If `target` has results of this input and plan, the run resumes and retries the failures."""
    lines, num_lines = read_input_lines(source)
    with open_results(target, plan) as results:
        lines = results.skip_answered(lines)
        num_answered = len(results.answered)
        num_failed = 0
        if num_answered:
            log.info("Resuming after %d results", num_answered)
        if num_answered != num_lines:
            num_remaining = None if num_lines is None else num_lines - num_answered
            with LLM(plan) as llm:
                log.info("Running a batch with %s on %s", plan.name, llm.backend)
                with progress_stage("Answering", num_remaining, counted=True) as advance:

                    def write(line: InputLine, result: Json) -> None:
                        nonlocal num_answered, num_failed
                        results.write(line, result)
                        if result["error"] is None:
                            num_answered += 1
                        else:
                            num_failed += 1
                        advance(1)

                    asyncio.run(_BatchRunner(llm, results.answered).run(lines, write))
    num_requests = num_answered + num_failed
    log.info("Answered %d of %d requests", num_answered, num_requests)
    if num_failed:
        raise LlmdeployError(
            f"{num_failed} of {num_requests} requests failed; their lines hold an `error`"
        )


class _BatchRunner:
    """Answers each line as the HTTP server would answer its request."""

    def __init__(self, llm: LLM, answered: Mapping[int, StoredResult]) -> None:
        self._llm = llm
        # An id may be any JSON value, so the key is its JSON text.
        self._line_number_by_id = {
            json.dumps(result.custom_id): number for number, result in answered.items()
        }

    async def run(
        self, lines: Iterator[InputLine], write: Callable[[InputLine, Json], None]
    ) -> None:
        """Reading and writing run concurrently, so no result waits for more input."""
        max_in_flight = _IN_FLIGHT_PER_SLOT * self._llm.plan.capacity.parallel
        in_flight: asyncio.Queue[tuple[InputLine, asyncio.Task[Json]] | None]
        in_flight = asyncio.Queue(max_in_flight)

        async def start_requests() -> None:
            while line := await _next_line(lines):
                await in_flight.put((line, asyncio.create_task(self._answer_line(line))))
            await in_flight.put(None)

        async def write_results() -> None:
            while item := await in_flight.get():
                line, task = item
                write(line, await task)

        await asyncio.gather(start_requests(), write_results())

    async def _answer_line(self, line: InputLine) -> Json:
        result: Json = {"custom_id": None, "response": None, "error": None}
        try:
            entry = line.parse()
            result["custom_id"] = entry.get("custom_id")
            self._check_id_is_unique(result["custom_id"], line.number)
            result["response"] = await self._answer(entry)
        except (LlmdeployError, ValidationError) as error:
            if failure := self._llm.engine_loop.failure:  # The line is not at fault.
                raise failure from None
            details = error_body(error)["error"]
            code = details["code"] or details["type"]
            if isinstance(error, _DuplicateIdError):
                code = "duplicate_custom_id"
            log.info("Failed: line %d (%s)", line.number, code)
            result["error"] = {"code": code, "message": f"line {line.number}: {details['message']}"}
        return result

    def _check_id_is_unique(self, custom_id: object, line_number: int) -> None:
        first_line = self._line_number_by_id.setdefault(json.dumps(custom_id), line_number)
        if custom_id is not None and first_line != line_number:
            raise _DuplicateIdError(f"its custom_id is already that of line {first_line}")

    async def _answer(self, entry: Json) -> Json:
        if "body" in entry:
            body = entry["body"]
        else:  # A line may also be a bare request body.
            body = {key: value for key, value in entry.items() if key not in _ENVELOPE_KEYS}
        url = str(entry.get("url", _default_url(body)))
        if url in POOLING_ROUTES:
            return await self._pool(POOLING_ROUTES[url].model_validate(body))
        if url not in GENERATE_ROUTES:
            raise InputError(f"url must be one of {', '.join(GENERATE_ROUTES | POOLING_ROUTES)}")
        return await self._generate(GENERATE_ROUTES[url].model_validate(body))

    async def _pool(self, body: PoolingBody) -> Json:
        request = await asyncio.to_thread(body.create_request, self._llm)
        self._llm.pooler.engine.submit(request)
        await asyncio.wrap_future(request.future)
        return _response(new_id(""), body.response(request, self._llm.plan.name))

    async def _generate(self, request: GenerateRequest) -> Json:
        job = await asyncio.to_thread(request.create_job, self._llm)
        try:
            job.start()
            return _response(job.id, await request.full_response(job))
        finally:
            job.cancel()
            job.release()


def _default_url(body: object) -> str:
    """A line without a URL is told by its keys."""
    keys = body if isinstance(body, dict) else {}
    return next((url for key, url in _URL_BY_KEY.items() if key in keys), "/v1/chat/completions")


def _response(request_id: str, body: object) -> Json:
    text = "".join(encode_json(body))
    return {"status_code": 200, "request_id": request_id, "body": json.loads(text)}


async def _next_line(lines: Iterator[InputLine]) -> InputLine | None:
    """Reads on a daemon thread. With asyncio's own, Ctrl-C would wait for a pipe's next line."""
    future: Future[InputLine | None] = Future()
    future.set_running_or_notify_cancel()

    def read() -> None:
        try:
            future.set_result(next(lines, None))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=read, name="llmdeploy-batch-input", daemon=True).start()
    return await asyncio.wrap_future(future)
