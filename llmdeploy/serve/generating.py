"""The life of a request to generate: read, queued, answered whole or as events, and logged."""

from __future__ import annotations

import asyncio
import json
from contextlib import ExitStack

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from llmdeploy.errors import LlmdeployError
from llmdeploy.llm import LLM
from llmdeploy.serve.bodies import MAX_BODY_BYTES, Refusal, explain, parse_json
from llmdeploy.serve.guard import KEY_INDEX
from llmdeploy.serve.job import Job
from llmdeploy.serve.metrics import Metrics
from llmdeploy.serve.protocols.generation import Generation
from llmdeploy.text.dialects import Json

_CLIENT_LEFT = 499
_KEEP_ALIVE_SECONDS = 15  # clients and proxies drop a stream that is silent during a long prompt
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def read_body(request: Request) -> bytearray:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise Refusal(413, f"the request is larger than {MAX_BODY_BYTES >> 20} MiB")
    return data


def failure_response(error: Exception) -> Response:
    status, body = explain(error)
    return JSONResponse(body, status, {"Retry-After": "1"} if status == 429 else None)


class Queue:
    """Counts the sequences that run or wait."""

    def __init__(self, room: int) -> None:
        self._room, self._held = room, 0

    def take(self, count: int, beside: int = 0) -> None:
        """`beside` are the request's own places. Alone, it is never refused."""
        if self._held > beside and self._held + count > self._room:
            raise Refusal(429, f"the queue is full, with {self._held} requests; try again shortly")
        self._held += count

    def give_back(self, count: int) -> None:
        self._held -= count


class Endpoint:
    def __init__(self, llm: LLM, kind: type[Generation], queue: Queue, metrics: Metrics) -> None:
        self._llm, self._kind, self._queue, self._metrics = llm, kind, queue, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, job = _CLIENT_LEFT, None
        try:
            with ExitStack() as stack:
                data = await read_body(Request(scope, receive))
                self._queue.take(1)
                stack.callback(self._queue.give_back, 1)
                body, job = await asyncio.to_thread(self._prepare, data, scope.get(KEY_INDEX))
                if more := len(job.choices) - 1:
                    self._queue.take(more, beside=1)
                    stack.callback(self._queue.give_back, more)
                stack.callback(job.cancel)
                job.start()
                watcher = asyncio.ensure_future(receive())  # it returns when the client leaves
                watcher.add_done_callback(lambda _: job.cancel())
                stack.callback(watcher.cancel)
                if body.stream:
                    status = await _stream(body, job, send)
                else:
                    response, status = JSONResponse(await body.whole(job)), 200
                    await response(scope, receive, send)
        except (ConnectionAbortedError, ClientDisconnect):
            await Response(status_code=_CLIENT_LEFT)(scope, receive, send)
        except (LlmdeployError, ValidationError) as error:
            status = explain(error)[0]
            await failure_response(error)(scope, receive, send)
        finally:
            self._metrics.record(
                scope["path"], status, job.usage() if job and status != 429 else None
            )

    def _prepare(self, data: bytearray, key_index: int | None) -> tuple[Generation, Job]:
        body = self._kind.model_validate(parse_json(data))
        return body, body.job(self._llm, key_index)


async def _stream(body: Generation, job: Job, send: Send) -> int:
    """Returns the status for the log: the client has been told 200 before anything can fail."""

    unsent: list[str] = []

    async def flush(more: bool = True) -> None:
        data = "".join(unsent).encode()
        unsent.clear()
        if data or not more:
            await send({"type": "http.response.body", "body": data, "more_body": more})

    def add(event: Json) -> None:
        name = f"event: {event['type']}\n" if body.named_events else ""
        unsent.append(f"{name}data: {json.dumps(event)}\n\n")

    async def keep_alive() -> None:
        while True:
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            unsent.append(":\n\n")
            await flush()

    job.before_waiting = flush
    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    status, reminder = 200, asyncio.create_task(keep_alive())
    try:
        async for event in body.events(job):
            add(event)
    except LlmdeployError as error:
        status, problem = explain(error)
        add(problem)
    except ConnectionAbortedError:
        status = _CLIENT_LEFT
    finally:
        reminder.cancel()
    unsent.append("data: [DONE]\n\n" * body.ends_with_done)
    await flush(more=False)
    return status
