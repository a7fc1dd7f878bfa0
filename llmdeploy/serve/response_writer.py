"""Writes JSON in chunks, so a large response neither fills memory nor blocks the event loop."""

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from starlette.types import Send

_CHUNK_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class LazyList:
    """A JSON array whose items are made one by one, each time that it is written."""

    make_items: Callable[[], Iterable[Any]]


@dataclass(frozen=True)
class RawJson:
    """JSON text that is written as it is, so that its numbers keep all of their digits."""

    text: str


class _NeedsSlowPath(Exception):
    """The value holds a `LazyList` or a `RawJson`, which the standard encoder cannot write."""


def _on_unknown_type(value: Any) -> NoReturn:
    if isinstance(value, LazyList | RawJson):
        raise _NeedsSlowPath
    raise TypeError(f"a {type(value).__name__} is not JSON")


_encode_at_once = json.JSONEncoder(separators=(",", ":"), default=_on_unknown_type).encode


def encode_json(value: Any) -> Iterable[str]:
    """Returns the JSON text in parts. The value may hold a `LazyList` or `RawJson` at any depth."""
    try:
        return (_encode_at_once(value),)
    except _NeedsSlowPath:
        return _encode_in_parts(value)


def _encode_in_parts(value: Any) -> Iterator[str]:
    if isinstance(value, RawJson):
        yield value.text
    elif isinstance(value, dict):  # It is not empty, or it would have been encoded at once.
        for i, (key, item) in enumerate(value.items()):
            separator = "," if i else "{"
            yield f"{separator}{_encode_at_once(key)}:"
            yield from encode_json(item)
        yield "}"
    else:
        yield "["
        for i, item in enumerate(value.make_items() if isinstance(value, LazyList) else value):
            if i:
                yield ","
            yield from encode_json(item)
        yield "]"


class ResponseWriter:
    """Buffers the body of a response with the status 200, and sends it through ASGI."""

    def __init__(self, send: Send, is_disconnected: Callable[[], bool] = lambda: False) -> None:
        self._send = send
        self._is_disconnected = is_disconnected
        self._buffer: list[str] = []
        self._buffered_characters = 0
        self.started = False  # whether the status and the headers have been sent

    async def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        """Sends the headers. Without this call, the first flush sends those for JSON."""
        self.started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    def write(self, text: str) -> None:
        self._buffer.append(text)
        self._buffered_characters += len(text)

    async def write_json(self, value: Any) -> None:
        for part in encode_json(value):
            if self._buffered_characters > _CHUNK_CHARACTERS:
                await self.flush()
                await asyncio.sleep(0)  # While the client keeps up, sending lets no other task run.
                if self._is_disconnected():
                    raise ConnectionAbortedError
            self.write(part)

    async def flush(self, final: bool = False) -> None:
        data = "".join(self._buffer).encode()
        self._buffer = []
        self._buffered_characters = 0
        if not self.started:
            headers = [(b"content-type", b"application/json")]
            if final:  # The whole body fits in one chunk, so its length is known.
                headers.append((b"content-length", b"%d" % len(data)))
            await self.start(headers)
        if data or final:
            await self._send({"type": "http.response.body", "body": data, "more_body": not final})

    async def send_json(self, value: Any) -> None:
        """Sends `value` as the whole response."""
        await self.write_json(value)
        await self.flush(final=True)
