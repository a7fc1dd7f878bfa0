"""Times out HTTP connections that stall, which uvicorn would keep for ever."""

import asyncio
import json
import resource
import time
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import MAX_INCOMPLETE_SIZE, HttpToolsProtocol

from llmdeploy.progress import log
from llmdeploy.serve.http_errors import HttpError, error_body
from llmdeploy.serve.json_body import MAX_BODY_BYTES

STALL_SECONDS = 20.0
_STALL_SECONDS_WHILE_DRAINING = 3.0
_CHECK_INTERVAL_SECONDS = 1
_MIN_BODY_BYTES_PER_SECOND = 16 << 10  # on average
_MAX_PIPELINED_REQUESTS = 16
_MAX_WAITING_CONNECTIONS = 1024  # those that are idle, or are still sending their request
_SPARE_FILE_DESCRIPTORS = 128


class TimeoutHttpProtocol(HttpToolsProtocol):
    """One connection. A timer checks its progress, so streaming a token costs nothing extra."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        now = time.monotonic()
        self._waiting_since = now  # for the client to begin a request, or to finish sending one
        self._last_read_time = now
        self._last_write_time = now
        self._is_receiving = False
        self._is_draining = False
        self._body_bytes = 0
        self._timer = self.loop.call_later(_CHECK_INTERVAL_SECONDS, self._check_progress)
        self._evict_oldest_if_crowded()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._last_read_time = time.monotonic()
        super().data_received(data)
        if len(self.pipeline) > _MAX_PIPELINED_REQUESTS:
            self.transport.abort()

    def send_400_response(self, msg: str) -> None:
        """Uvicorn calls oversized headers an invalid request, which does not name the cause."""
        if self.incomplete_size > MAX_INCOMPLETE_SIZE:
            limit = MAX_INCOMPLETE_SIZE >> 10
            self._close_with_error(431, f"the headers are larger than {limit} KiB")
        else:
            super().send_400_response(msg)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_receiving = True
        self._waiting_since = time.monotonic()
        self._body_bytes = 0

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._body_bytes += len(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_receiving = False

    def resume_writing(self) -> None:
        super().resume_writing()
        self._last_write_time = time.monotonic()

    def shutdown(self) -> None:
        super().shutdown()
        self._is_draining = True
        self._waiting_since = time.monotonic()
        self._body_bytes = 0

    @property
    def _is_being_answered(self) -> bool:
        """Whether the client is waiting for the server, and not the other way round."""
        cycle = self.cycle  # uvicorn's state of the current request and its response
        has_request = cycle is not None and not cycle.more_body and not cycle.response_complete
        return bool(has_request or self.pipeline or self.transport.get_write_buffer_size())

    def _check_progress(self) -> None:
        self._timer = self.loop.call_later(_CHECK_INTERVAL_SECONDS, self._check_progress)
        now = time.monotonic()
        stall_seconds = _STALL_SECONDS_WHILE_DRAINING if self._is_draining else STALL_SECONDS
        if not self.transport.get_write_buffer_size():
            self._last_write_time = now
        if now - self._last_write_time > stall_seconds:
            log.info("Dropped a client that had stopped reading")
            self.transport.abort()
        elif self._is_being_answered:
            self._waiting_since = now
            self._last_read_time = now
        elif self._is_receiving:
            deadline = self._waiting_since + stall_seconds
            if not self._is_draining:  # Each byte of the body earns more time.
                deadline += min(self._body_bytes, MAX_BODY_BYTES) / _MIN_BODY_BYTES_PER_SECOND
            if now - self._last_read_time > stall_seconds or now > deadline:
                self._close_with_error(408, "the request came too slowly")
        else:
            idle_seconds = self.timeout_keep_alive if self.cycle else stall_seconds
            if now - self._waiting_since > idle_seconds:
                self.transport.close()

    def _evict_oldest_if_crowded(self) -> None:
        """Clients that send nothing must not use up the file descriptors."""
        max_connections = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILE_DESCRIPTORS
        if len(self.connections) <= min(_MAX_WAITING_CONNECTIONS, max_connections):
            return
        waiting = [
            other
            for other in self.connections
            if isinstance(other, TimeoutHttpProtocol)
            and not (other is self or other.transport.is_closing() or other._is_being_answered)
        ]
        is_crowded = (
            len(waiting) > _MAX_WAITING_CONNECTIONS or len(self.connections) > max_connections
        )
        if waiting and is_crowded:
            oldest = min(waiting, key=lambda other: other._waiting_since)
            oldest.transport.abort()

    def _close_with_error(self, status: int, message: str) -> None:
        """Sends the error first, unless that would land in the middle of another response."""
        if self.transport.is_closing():
            return
        cycle = self.cycle
        answered_early = cycle and cycle.more_body and cycle.response_started
        if not self._is_being_answered and not answered_early:
            body = json.dumps(error_body(HttpError(status, message)))
            self.transport.write(
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
                f"{body}".encode()
            )
        self.transport.close()
