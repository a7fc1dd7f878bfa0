"""Writes JSON in chunks, so a large answer neither fills memory nor holds up the event loop."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from starlette.types import Send

_CHUNK = 1 << 16  # characters
_JSON_TYPE = (b"content-type", b"application/json")


@dataclass(frozen=True)
class LazyList:
    """A JSON array whose items are made one by one, each time that it is written."""

    items: Callable[[], Iterable[Any]]


@dataclass(frozen=True)
class RawJson:
    """Written as it is, so that its numbers keep all of their digits."""

    text: str


class _HoldsLazyParts(Exception):
    pass


def _not_plain(value: Any) -> NoReturn:
    if isinstance(value, LazyList | RawJson):
        raise _HoldsLazyParts
    raise TypeError(f"a {type(value).__name__} is not JSON")


_encode_plain = json.JSONEncoder(separators=(",", ":"), default=_not_plain).encode


def encode(value: Any) -> Iterable[str]:
    try:
        return (_encode_plain(value),)
    except _HoldsLazyParts:
        return _encode_in_parts(value)


def _encode_in_parts(value: Any) -> Iterator[str]:
    if isinstance(value, RawJson):
        yield value.text
    elif isinstance(value, dict):
        for i, (key, item) in enumerate(value.items()):
            yield f"{',' if i else '{'}{_encode_plain(key)}:"
            yield from encode(item)
        yield "}"
    else:
        yield "["
        for i, item in enumerate(value.items() if isinstance(value, LazyList) else value):
            if i:
                yield ","
            yield from encode(item)
        yield "]"


class Writer:
    """The body of a 200 response."""

    def __init__(self, send: Send, gone: Callable[[], bool] = lambda: False) -> None:
        """`gone` tells whether the client has left."""
        self._send, self._gone = send, gone
        self._unsent: list[str] = []
        self._size = 0
        self.started = False

    async def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    def add(self, text: str) -> None:
        self._unsent.append(text)
        self._size += len(text)

    async def add_json(self, value: Any) -> None:
        for part in encode(value):
            if self._size > _CHUNK:
                await self.flush()
                await asyncio.sleep(0)  # sending does not yield while the client keeps up
                if self._gone():
                    raise ConnectionAbortedError
            self.add(part)

    async def flush(self, more: bool = True) -> None:
        data = "".join(self._unsent).encode()
        self._unsent, self._size = [], 0
        if not self.started:  # a whole answer, whose length is known if it fits in one chunk
            length = [] if more else [(b"content-length", b"%d" % len(data))]
            await self.start([_JSON_TYPE, *length])
        if data or not more:
            await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def send_whole(self, value: Any) -> None:
        await self.add_json(value)
        await self.flush(more=False)
