"""The HTTP server."""

from __future__ import annotations

import asyncio
import json
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.llm import LLM
from llmdeploy.planner.plan import Interface, Plan
from llmdeploy.progress import log
from llmdeploy.serve.answers import MAX_BODY_BYTES, Answer, Json, error_body, explain
from llmdeploy.serve.requests import ENDPOINTS, Generation
from llmdeploy.spec.recipe import is_loopback

_SHUTDOWN_SECONDS = 3


def serve(plan: Plan) -> None:
    key = _api_key(plan.serving)
    # Bound now, so that a taken port fails before the model loads; it listens once all is ready.
    with _bind(plan.serving) as listener, LLM(plan) as llm:
        config = uvicorn.Config(
            create_app(llm, key), log_level="error", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
        )
        config.load()
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        log.info("Serving %s on %s at %s", plan.name, llm.backend, url)
        _Server(config, llm).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, llm: LLM) -> None:
        super().__init__(config)
        self._engine = llm.engine

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._engine.close)  # requests in flight end with an error
        await super().shutdown(sockets)


def _api_key(serving: Interface) -> str | None:
    if serving.api_key_env is None:
        return None
    if not (key := os.environ.get(serving.api_key_env, "").strip()):
        raise InputError("the variable that serving.api_key_env names is not set")
    return key


def _bind(serving: Interface) -> socket.socket:
    family = socket.AF_INET6 if ":" in serving.host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((serving.host, serving.port))
    except OSError as error:
        listener.close()
        raise LlmdeployError(
            f"cannot listen on {serving.host}:{serving.port}: {error.strerror}; "
            "choose another with --set serving.port=..."
        ) from None
    return listener


def create_app(llm: LLM, key: str | None) -> FastAPI:
    async def admit(request: Request) -> None:
        if key:
            given = request.headers.get("authorization", "").partition(" ")[2].encode("latin-1")
            if not secrets.compare_digest(given, key.encode()):
                raise HTTPException(401, "the API key is missing or wrong")
        # Without a key, a web page could reach us directly or by pointing its own name here.
        elif not all(
            map(_is_local, (f"//{request.headers.get('host')}", request.headers.get("origin")))
        ):
            raise HTTPException(403, "requests for other hosts or from other sites need an API key")

    app = FastAPI(openapi_url=None)
    card = {
        "id": llm.plan.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "llmdeploy",
    }

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        return JSONResponse(error_body(error.status_code, error.detail), error.status_code)

    @app.get("/health")
    async def health() -> Json:
        if llm.engine.failure:
            raise HTTPException(503, "the model has failed")
        return {"status": "ok"}

    @app.get("/v1/models", dependencies=[Depends(admit)])
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}", dependencies=[Depends(admit)])
    async def model(name: str) -> Json:
        if name != llm.plan.name:
            raise HTTPException(404, f"this server runs only {llm.plan.name}")
        return card

    for path, kind in ENDPOINTS.items():
        app.post(path, dependencies=[Depends(admit)])(_endpoint(llm, kind))
    return app


def _is_local(url: str | None) -> bool:
    try:
        return url is None or is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def _endpoint(llm: LLM, kind: type[Generation]) -> Callable[[Request], Awaitable[Response]]:
    async def respond(request: Request) -> Response:
        try:
            body = kind.model_validate_json(await _read_body(request))
            answer = await Answer.start(llm, body)
            if body.stream:
                return _Events(answer)
            watcher = asyncio.ensure_future(request.receive())  # it returns when the client leaves
            watcher.add_done_callback(lambda _: answer.cancel())
            try:
                return JSONResponse(await answer.whole())
            finally:
                watcher.cancel()
        except (LlmdeployError, ValidationError) as error:
            status, problem = explain(error)
            return JSONResponse(problem, status)
        except (ConnectionAbortedError, ClientDisconnect):
            return Response(status_code=499)

    return respond


async def _read_body(request: Request) -> bytearray:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the request is larger than {MAX_BODY_BYTES >> 20} MiB")
    return data


class _Events(StreamingResponse):
    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        super().__init__(
            self._lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )

    async def _lines(self) -> AsyncIterator[str]:
        try:
            async for chunk in self._answer.chunks():
                yield f"data: {json.dumps(chunk)}\n\n"
        except LlmdeployError as error:
            yield f"data: {json.dumps(explain(error)[1])}\n\n"
        yield "data: [DONE]\n\n"

    async def __call__(self, *connection: Any) -> None:  # type: ignore[override]
        try:
            await super().__call__(*connection)
        finally:
            self._answer.cancel()
