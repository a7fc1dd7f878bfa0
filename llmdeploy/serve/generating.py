"""The life of a request to generate: read, queued, answered whole or as events, and logged."""

from __future__ import annotations

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from llmdeploy.errors import LlmdeployError
from llmdeploy.llm.api import LLM
from llmdeploy.progress import log
from llmdeploy.serve.admission import Admission, Ticket
from llmdeploy.serve.bodies import explain, parse_json
from llmdeploy.serve.guard import KEY_INDEX
from llmdeploy.serve.job import Job
from llmdeploy.serve.metrics import Metrics
from llmdeploy.serve.protocols.generation import Generation
from llmdeploy.serve.uploads import Uploads
from llmdeploy.serve.writing import Writer
from llmdeploy.text.dialects import Json

_CLIENT_LEFT = 499
_KEEP_ALIVE_SECONDS = 15  # clients and proxies drop a stream that is silent during a long prompt
_COPIES_OF_A_BODY = 3  # about what its parsed form and the conversation hold
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def failure_response(error: Exception) -> Response:
    status, body = explain(error)
    return JSONResponse(body, status, {"Retry-After": "1"} if status == 429 else None)


def _reported(error: Exception) -> Exception:
    """What to tell the client. A fault of the server's own goes to the log too."""
    if isinstance(error, LlmdeployError | ValidationError):
        return error
    log.error("A request failed", exc_info=error)
    return LlmdeployError(f"the server failed: {error!r:.200}")


@dataclass(frozen=True)
class Endpoint:
    llm: LLM
    kind: type[Generation]
    uploads: Uploads
    admission: Admission
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, job = _CLIENT_LEFT, None
        writer = Writer(send, lambda: bool(job and job.cancelled))
        try:
            with Ticket(self.admission) as ticket, ExitStack() as stack:
                prepare = partial(self._prepare, ticket, scope.get(KEY_INDEX))
                body, job = await self.uploads.process(Request(scope, receive), prepare)
                stack.callback(job.cancel)
                job.start(ticket)
                watcher = asyncio.ensure_future(receive())  # it returns when the client leaves
                watcher.add_done_callback(lambda _: job.cancel())
                stack.callback(watcher.cancel)
                if body.stream:
                    status = await _stream(body, job, writer)
                else:
                    await writer.send_whole(await body.answer(job))
                    status = 200
        except (ConnectionAbortedError, ClientDisconnect):
            if not writer.started:
                await Response(status_code=_CLIENT_LEFT)(scope, receive, send)
        except Exception as error:
            response = failure_response(_reported(error))
            status = response.status_code
            if not writer.started:  # otherwise uvicorn closes the connection
                await response(scope, receive, send)
        finally:
            self.metrics.record(scope["path"], status, job.usage() if job else None)
            if job:
                job.release()

    def _prepare(
        self, ticket: Ticket, key_index: int | None, data: bytearray
    ) -> tuple[Generation, Job]:
        ticket.take_places(1)
        body = self.kind.model_validate(parse_json(data))
        job = body.job(self.llm, key_index)
        try:
            if more := len(job.choices) - 1:
                ticket.take_places(more)
            ticket.hold_prompt(job.size + _COPIES_OF_A_BODY * len(data))
        except LlmdeployError:
            job.release()
            raise
        return body, job


async def _stream(body: Generation, job: Job, writer: Writer) -> int:
    """Returns the status for the log: the client has been told 200 before anything can fail."""
    within_event = False

    async def add(event: Json) -> None:
        nonlocal within_event
        within_event = True
        writer.add(f"event: {event['type']}\ndata: " if body.named_events else "data: ")
        await writer.add_json(event)
        writer.add("\n\n")
        within_event = False

    async def keep_alive() -> None:
        while True:
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            if not within_event:
                writer.add(":\n\n")
                await writer.flush()

    job.before_waiting = writer.flush
    await writer.start(_EVENT_HEADERS)
    status, reminder = 200, asyncio.create_task(keep_alive())
    try:
        async for event in body.events(job):
            await add(event)
    except ConnectionAbortedError:
        status = _CLIENT_LEFT
    except Exception as error:
        status, problem = explain(_reported(error))
        if within_event:
            writer.add("\n\n")
        await add(problem)
    finally:
        reminder.cancel()
    if body.ends_with_done:
        writer.add("data: [DONE]\n\n")
    await writer.flush(more=False)
    return status
