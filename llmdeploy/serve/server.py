"""Runs the HTTP server: loads the model, starts uvicorn, and shuts both down."""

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
from llmdeploy.serve.connections import TimeoutHttpProtocol
from llmdeploy.serve.memory_trimmer import MemoryTrimmer
from llmdeploy.serve.startup import (
    DRAIN_SIGNAL,
    announce_ready,
    bind_socket,
    notify_systemd,
    read_api_keys,
)

_SHUTDOWN_SECONDS = 3
# Clients drop an idle connection sooner than this, so it is always they who close it.
_IDLE_CONNECTION_SECONDS = 75
# uvicorn ticks ten times a second.
_TICKS_PER_WATCHDOG_PING = 100
_TICKS_PER_MEMORY_CHECK = 10


def serve(plan: Plan) -> None:
    keys = read_api_keys(plan.serving)
    # The socket is bound first, so that a port that is taken fails before the model loads.
    with bind_socket(plan.serving) as listener, LLM(plan) as llm:
        config = uvicorn.Config(
            create_app(llm, keys),
            http=TimeoutHttpProtocol,
            log_level="error",
            lifespan="off",
            ws="none",
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        config.load()
        gc.collect()
        gc.freeze()  # A full collection that walked JAX's objects would hold up every client.
        listener.listen(config.backlog)
        url = _api_url(listener)
        log.info("Serving %s on %s at %s", plan.name, llm.backend, url)
        server = _Server(config, llm)
        signal.signal(DRAIN_SIGNAL, server.drain)
        announce_ready(url)
        server.run([listener])


def _api_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ":" in host:  # IPv6
        host = f"[{host}]"
    return f"http://{host}:{port}/v1"


class _Server(uvicorn.Server):
    """uvicorn's server, tied to the life of the engine."""

    def __init__(self, config: uvicorn.Config, llm: LLM) -> None:
        super().__init__(config)
        self._engine = llm.engine_loop
        self._trimmer = MemoryTrimmer()

    def drain(self, *_: object) -> None:
        """Takes no new requests, and exits once those in flight have finished."""
        self.should_exit = True
        self.config.timeout_graceful_shutdown = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """SIGINT and SIGTERM end the requests in flight with an error, even during a drain."""
        super().handle_exit(sig, frame)
        self._engine.stop()

    async def on_tick(self, counter: int) -> bool:
        """Returns whether the server should exit."""
        if counter % _TICKS_PER_WATCHDOG_PING == 0:
            notify_systemd("WATCHDOG=1")
        if counter % _TICKS_PER_MEMORY_CHECK == 0:
            is_busy = bool(self.server_state.tasks)
            if self._trimmer.is_due(is_busy):
                asyncio.get_running_loop().run_in_executor(None, self._trimmer.trim)
        if self._engine.failure:
            return True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        failure = None if self.should_exit else self._engine.failure
        await super().shutdown(sockets)
        if failure:  # The process must exit with an error, so that a supervisor restarts it.
            raise failure
