"""Reads request bodies within a total of memory, and hands them to threads."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from starlette.requests import Request

from llmdeploy.serve.bodies import MAX_BODY_BYTES, Refusal

MAX_UPLOADED_BYTES = 4 * MAX_BODY_BYTES
_SMALL_BYTES = 128 << 10  # such a body is never refused for room, and never waits for a large one
Result = TypeVar("Result")


@dataclass(eq=False)
class _Upload:
    data: bytearray = field(default_factory=bytearray)
    receiving: asyncio.Timeout | None = None  # through which it can be interrupted


class Uploads:
    def __init__(self) -> None:
        self._large: list[_Upload] = []  # oldest first
        self._one_by_one = ThreadPoolExecutor(1, "llmdeploy-large-requests")

    async def process(self, request: Request, work: Callable[[bytearray], Result]) -> Result:
        """Parsing takes several times a body's size, so large ones take turns."""
        upload = _Upload()
        try:
            await self._receive(request, upload)
            pool = self._one_by_one if upload in self._large else None
            return await asyncio.get_running_loop().run_in_executor(pool, work, upload.data)
        finally:
            self._forget(upload)

    async def _receive(self, request: Request, upload: _Upload) -> None:
        too_large = f"the request is larger than {MAX_BODY_BYTES >> 20} MiB"
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise Refusal(413, too_large)
        try:
            async with asyncio.timeout(None) as upload.receiving:
                async for chunk in request.stream():
                    if upload.receiving is None:  # it was dropped while this chunk was on its way
                        raise TimeoutError
                    upload.data += chunk
                    if len(upload.data) > MAX_BODY_BYTES:
                        raise Refusal(413, too_large)
                    if len(upload.data) > _SMALL_BYTES:
                        self._make_room(upload)
        except TimeoutError:
            raise Refusal(429, "too many large requests are arriving; try again shortly") from None
        upload.receiving = None

    def _make_room(self, upload: _Upload) -> None:
        """The oldest unfinished bodies go first, so that stalled clients cannot keep others out."""
        if upload not in self._large:
            self._large.append(upload)
        while sum(len(other.data) for other in self._large) > MAX_UPLOADED_BYTES:
            unfinished = (other for other in self._large if other.receiving and other is not upload)
            if not (oldest := next(unfinished, None)):
                raise TimeoutError
            assert oldest.receiving
            oldest.receiving.reschedule(0)
            self._forget(oldest)

    def _forget(self, upload: _Upload) -> None:
        upload.data, upload.receiving = bytearray(), None
        if upload in self._large:
            self._large.remove(upload)
