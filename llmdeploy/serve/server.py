"""The HTTP server."""

from __future__ import annotations

import asyncio
import os
import socket

import uvicorn

from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.llm import LLM
from llmdeploy.planner.plan import Interface, Plan
from llmdeploy.progress import log
from llmdeploy.serve.app import create_app

_SHUTDOWN_SECONDS = 3
_IDLE_CONNECTION_SECONDS = 75  # longer than clients keep one, so that they close first


def serve(plan: Plan) -> None:
    key = _api_key(plan.serving)
    # Bound now, so that a taken port fails before the model loads; it listens once all is ready.
    with _bind(plan.serving) as listener, LLM(plan) as llm:
        config = uvicorn.Config(
            create_app(llm, key),
            log_level="error",
            lifespan="off",
            ws="none",
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        config.load()
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        log.info("Serving %s on %s at %s/v1", plan.name, llm.backend, url)
        _Server(config, llm).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, llm: LLM) -> None:
        super().__init__(config)
        self._engine = llm.engine

    async def on_tick(self, counter: int) -> bool:
        return bool(self._engine.failure) or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        failure = self._engine.failure
        await asyncio.to_thread(self._engine.close)  # requests in flight end with an error
        await super().shutdown(sockets)
        if failure:  # nothing can be answered any more, and a supervisor should know
            raise failure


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
