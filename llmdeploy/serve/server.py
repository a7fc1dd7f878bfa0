"""The HTTP server."""

from __future__ import annotations

import asyncio
import gc
import signal
import socket
from types import FrameType

import uvicorn

from llmdeploy.llm.api import LLM
from llmdeploy.plans.plan import Plan
from llmdeploy.progress import log
from llmdeploy.serve.app import create_app
from llmdeploy.serve.connections import Connection
from llmdeploy.serve.listening import DRAIN, announce_ready, api_keys, bind, tell_systemd
from llmdeploy.serve.trimming import Trimmer

_SHUTDOWN_SECONDS, _TICKS_BETWEEN_REPORTS = 3, 100
_TICKS_BETWEEN_TRIMS = 10  # a tick is 0.1 s
_IDLE_CONNECTION_SECONDS = 75  # longer than clients keep one, so that they close first


def serve(plan: Plan) -> None:
    keys = api_keys(plan.serving)
    # Bound now, so that a taken port fails before the model loads; it listens once all is ready.
    with bind(plan.serving) as listener, LLM(plan) as llm:
        config = uvicorn.Config(
            create_app(llm, keys),
            http=Connection,
            log_level="error",
            lifespan="off",
            ws="none",
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        config.load()
        gc.collect()
        gc.freeze()  # a full collection of JAX's objects would hold up every client
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        log.info("Serving %s on %s at %s/v1", plan.name, llm.backend, url)
        server = _Server(config, llm)
        signal.signal(DRAIN, server.drain)
        announce_ready(f"{url}/v1")
        server.run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, llm: LLM) -> None:
        super().__init__(config)
        self._engine = llm.engine
        self._trimmer = Trimmer()

    def drain(self, *_: object) -> None:
        self.should_exit, self.config.timeout_graceful_shutdown = True, None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Requests in flight end with an error, also if they were being left to finish."""
        super().handle_exit(sig, frame)
        self._engine.stop()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_BETWEEN_REPORTS == 0:
            tell_systemd("WATCHDOG=1")
        if counter % _TICKS_BETWEEN_TRIMS == 0 and self._trimmer.is_due(
            bool(self.server_state.tasks)
        ):
            asyncio.get_running_loop().run_in_executor(None, self._trimmer.trim)
        return bool(self._engine.failure) or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        failure = None if self.should_exit else self._engine.failure
        await super().shutdown(sockets)
        if failure:  # nothing can be answered any more, and a supervisor should know
            raise failure
