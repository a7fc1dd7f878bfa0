"""Drops connections that stall, which uvicorn would keep for ever."""

from __future__ import annotations

import asyncio
import json
import resource
import time
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from llmdeploy.progress import log
from llmdeploy.serve.bodies import MAX_BODY_BYTES, Refusal, explain

STALL_SECONDS = 20.0
_STALL_SECONDS_IN_A_DRAIN = 3.0
_LEAST_BODY_RATE = 16 << 10  # bytes a second, on average
_MAX_HEADER_BYTES, _MAX_PIPELINED = 64 << 10, 16
_MAX_UNANSWERED = 1024  # connections that are idle, or are still sending their request
_SPARE_FILES = 128


class Connection(HttpToolsProtocol):
    """Checks its own progress once a second, so a streamed token costs nothing more."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        now = time.monotonic()
        self._waiting_since = now  # for the client: to begin a request, or to finish one
        self._last_read = self._last_written = now
        self._in_request = self._draining = False
        self._body_bytes = self._header_bytes = 0
        self._timer = self.loop.call_later(1, self._check)
        self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._last_read = time.monotonic()
        self._header_bytes += len(data)  # until some turn out to be a body, or end a request
        super().data_received(data)
        if self._header_bytes > _MAX_HEADER_BYTES:
            self._refuse(431, f"the headers are larger than {_MAX_HEADER_BYTES >> 10} KiB")
        elif len(self.pipeline) > _MAX_PIPELINED:
            self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_request, self._waiting_since, self._body_bytes = True, time.monotonic(), 0

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._body_bytes += len(body)
        self._header_bytes = 0

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._in_request, self._header_bytes = False, 0

    def resume_writing(self) -> None:
        super().resume_writing()
        self._last_written = time.monotonic()

    def shutdown(self) -> None:
        super().shutdown()
        self._draining = True
        self._waiting_since, self._body_bytes = time.monotonic(), 0

    @property
    def _being_answered(self) -> bool:
        cycle = self.cycle
        whole_request = cycle is not None and not cycle.more_body and not cycle.response_complete
        return bool(whole_request or self.pipeline or self.transport.get_write_buffer_size())

    def _check(self) -> None:
        self._timer = self.loop.call_later(1, self._check)
        now = time.monotonic()
        patience = _STALL_SECONDS_IN_A_DRAIN if self._draining else STALL_SECONDS
        if not self.transport.get_write_buffer_size():
            self._last_written = now
        if now - self._last_written > patience:
            log.info("Dropped a client that had stopped reading")
            self.transport.abort()
        elif self._being_answered:
            self._waiting_since = self._last_read = now
        elif self._in_request:
            allowed = patience
            if not self._draining:
                allowed += min(self._body_bytes, MAX_BODY_BYTES) / _LEAST_BODY_RATE
            if now - self._last_read > patience or now - self._waiting_since > allowed:
                self._refuse(408, "the request came too slowly")
        elif now - self._waiting_since > (self.timeout_keep_alive if self.cycle else patience):
            self.transport.close()

    def _make_room(self) -> None:
        """Clients that send nothing must not use up the file descriptors."""
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES
        if len(self.connections) <= min(_MAX_UNANSWERED, files):
            return
        waiting = [
            other
            for other in self.connections
            if isinstance(other, Connection)
            and not (other is self or other.transport.is_closing() or other._being_answered)
        ]
        if waiting and (len(waiting) > _MAX_UNANSWERED or len(self.connections) > files):
            min(waiting, key=lambda other: other._waiting_since).transport.abort()

    def _refuse(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return
        cycle = self.cycle
        if not self._being_answered and not (cycle and cycle.more_body and cycle.response_started):
            body = json.dumps(explain(Refusal(status, message))[1])
            self.transport.write(
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
                f"{body}".encode()
            )
        self.transport.close()
