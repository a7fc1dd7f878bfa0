"""The life of a POST request: it is read, admitted, answered whole or as a stream, and logged."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llmdeploy.engine.pooling_queue import PoolingRequest
from llmdeploy.errors import LlmdeployError
from llmdeploy.llm.api import LLM
from llmdeploy.progress import log
from llmdeploy.serve.access_middleware import API_KEY_INDEX
from llmdeploy.serve.admission import AdmissionController, Reservation
from llmdeploy.serve.body_reader import BodyReader
from llmdeploy.serve.http_errors import error_body, error_response, error_status
from llmdeploy.serve.job import Job
from llmdeploy.serve.json_body import parse_json
from llmdeploy.serve.metrics import Metrics
from llmdeploy.serve.protocols.base_request import GenerateRequest
from llmdeploy.serve.protocols.pooling import PoolingBody
from llmdeploy.serve.response_writer import ResponseWriter
from llmdeploy.text.json_values import Json

_CLIENT_CLOSED_REQUEST = 499  # nginx's status for a client that left before the response
# Clients and proxies drop a stream that stays silent, as one does during a long prefill.
_KEEP_ALIVE_SECONDS = 15
_EVENT_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# These estimate the memory that a request holds for each byte of its body. A request to generate
# holds the parsed body and the conversation, and one to the tokenizer holds a result such as ids.
_GENERATE_BYTES_PER_BODY_BYTE = 3
_TOKENIZER_BYTES_PER_BODY_BYTE = 4
_BYTES_PER_POOLED_TOKEN = 4


@dataclass(frozen=True)
class GenerateEndpoint:
    """An ASGI endpoint that runs the model, for any of the protocols."""

    llm: LLM
    request_class: type[GenerateRequest]
    body_reader: BodyReader
    admission: AdmissionController
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _CLIENT_CLOSED_REQUEST
        job: Job | None = None
        writer = ResponseWriter(send, is_disconnected=lambda: bool(job and job.cancelled))
        try:
            with Reservation(self.admission) as reservation, ExitStack() as cleanup:
                prepare = partial(self._prepare, reservation, scope.get(API_KEY_INDEX))
                request, job = await self.body_reader.process(Request(scope, receive), prepare)
                cleanup.callback(job.cancel)
                job.start(reservation)
                cleanup.enter_context(_watching_for_disconnect(receive, job.cancel))
                if request.stream:
                    status = await _send_event_stream(request, job, writer)
                else:
                    await writer.send_json(await request.full_response(job))
                    status = 200
        except Exception as error:
            status = await _send_failure(error, writer, scope, receive, send)
        finally:
            self.metrics.record(scope["path"], status, job.usage() if job else None)
            if job:
                job.release()

    def _prepare(
        self, reservation: Reservation, api_key_index: int | None, body: bytearray
    ) -> tuple[GenerateRequest, Job]:
        """Runs on a worker thread. A full queue refuses the request before any parsing."""
        reservation.reserve_sequences(1)
        request = self.request_class.model_validate(parse_json(body))
        job = request.create_job(self.llm, api_key_index)
        try:
            if len(job.choices) > 1:
                reservation.reserve_sequences(len(job.choices) - 1)
            reservation.reserve_prompt_bytes(
                job.initial_bytes + _GENERATE_BYTES_PER_BODY_BYTE * len(body)
            )
        except LlmdeployError:
            job.release()
            raise
        return request, job


@dataclass(frozen=True)
class PoolingEndpoint:
    """An ASGI endpoint that embeds or reranks. A request takes one place in the queue."""

    llm: LLM
    body_class: type[PoolingBody]
    body_reader: BodyReader
    admission: AdmissionController
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _CLIENT_CLOSED_REQUEST
        request: PoolingRequest | None = None
        writer = ResponseWriter(send)
        try:
            with Reservation(self.admission) as reservation:
                prepare = partial(self._prepare, reservation)
                body, request = await self.body_reader.process(Request(scope, receive), prepare)
                self.llm.pooler.engine.submit(request)
                finished = asyncio.wrap_future(request.future)
                with _watching_for_disconnect(receive, finished.cancel):
                    await asyncio.wait([finished])
                if finished.cancelled():
                    raise ClientDisconnect
                finished.result()
                await writer.send_json(body.response(request, self.llm.plan.name))
                status = 200
        except Exception as error:
            status = await _send_failure(error, writer, scope, receive, send)
        finally:
            self.metrics.record_pooling(scope["path"], status, request)

    def _prepare(
        self, reservation: Reservation, data: bytearray
    ) -> tuple[PoolingBody, PoolingRequest]:
        """Runs on a worker thread."""
        reservation.reserve_sequences(1)
        body = self.body_class.model_validate(parse_json(data))
        request = body.create_request(self.llm)
        nbytes = _GENERATE_BYTES_PER_BODY_BYTE * len(data) + 2 * request.outputs.nbytes
        reservation.reserve_prompt_bytes(nbytes + _BYTES_PER_POOLED_TOKEN * request.num_tokens)
        return body, request


@dataclass(frozen=True)
class TokenizerEndpoint:
    """An ASGI endpoint that needs only the tokenizer, and so takes no place in the queue."""

    llm: LLM
    handler: Callable[[LLM, Json], Json]
    body_reader: BodyReader
    admission: AdmissionController

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Reservation(self.admission) as reservation:

            def handle(body: bytearray) -> Json:
                reservation.reserve_prompt_bytes(_TOKENIZER_BYTES_PER_BODY_BYTE * len(body))
                return self.handler(self.llm, parse_json(body))

            response = await self.body_reader.process(Request(scope, receive), handle)
            await ResponseWriter(send).send_json(response)


@contextmanager
def _watching_for_disconnect(receive: Receive, cancel: Callable[[], object]) -> Iterator[None]:
    """After the body, `receive` returns only when the client disconnects."""
    disconnect = asyncio.ensure_future(receive())
    disconnect.add_done_callback(lambda _: cancel())
    try:
        yield
    finally:
        disconnect.cancel()


async def _send_failure(
    error: Exception, writer: ResponseWriter, scope: Scope, receive: Receive, send: Send
) -> int:
    """Returns the status for the log."""
    if isinstance(error, ConnectionAbortedError | ClientDisconnect):
        response = Response(status_code=_CLIENT_CLOSED_REQUEST)
    else:
        response = error_response(_log_if_unexpected(error))
    if not writer.started:  # Otherwise uvicorn closes the connection.
        await response(scope, receive, send)
    return response.status_code


async def _send_event_stream(request: GenerateRequest, job: Job, writer: ResponseWriter) -> int:
    """Streams the response as server-sent events.

    Returns the status for the log. The client has been sent 200 before anything can fail.
    """
    is_inside_event = False

    async def write_event(event: Json) -> None:
        nonlocal is_inside_event
        is_inside_event = True
        writer.write(f"event: {event['type']}\ndata: " if request.names_events else "data: ")
        await writer.write_json(event)
        writer.write("\n\n")
        is_inside_event = False

    async def send_keep_alive_comments() -> None:
        while True:
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            if not is_inside_event:
                writer.write(":\n\n")
                await writer.flush()

    job.before_waiting = writer.flush
    await writer.start(_EVENT_STREAM_HEADERS)
    status = 200
    keep_alive = asyncio.create_task(send_keep_alive_comments())
    try:
        async for event in request.stream_events(job):
            await write_event(event)
    except ConnectionAbortedError:
        status = _CLIENT_CLOSED_REQUEST
    except Exception as error:
        error = _log_if_unexpected(error)
        status = error_status(error)
        if is_inside_event:
            writer.write("\n\n")
        await write_event(error_body(error))
    finally:
        keep_alive.cancel()
    if request.ends_stream_with_done:
        writer.write("data: [DONE]\n\n")
    await writer.flush(final=True)
    return status


def _log_if_unexpected(error: Exception) -> Exception:
    """Returns the error to tell the client. A bug in the server goes to the log as well."""
    if isinstance(error, LlmdeployError | ValidationError):
        return error
    log.error("A request failed", exc_info=error)
    return LlmdeployError(f"the server failed: {error!r:.200}")
