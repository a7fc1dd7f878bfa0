"""Receives request bodies within a limit on their total memory, and parses them on threads."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from starlette.requests import Request

from llmdeploy.serve.http_errors import HttpError
from llmdeploy.serve.json_body import MAX_BODY_BYTES

_MAX_TOTAL_BYTES = 4 * MAX_BODY_BYTES
# A body up to this size is never refused for lack of room, and never waits for a large one.
_SMALL_BODY_BYTES = 128 << 10
_TOO_LARGE = f"the request is larger than {MAX_BODY_BYTES >> 20} MiB"


@dataclass(eq=False)
class _Upload:
    data: bytearray = field(default_factory=bytearray)
    # This is set while the body is arriving. Making it expire interrupts the upload.
    timeout: asyncio.Timeout | None = None


class BodyReader:
    """All endpoints share one, on the event loop."""

    def __init__(self) -> None:
        self._large_uploads: list[_Upload] = []  # the oldest first
        # Parsing takes several times a body's size, so large bodies take turns on one thread.
        self._large_body_executor = ThreadPoolExecutor(1, "llmdeploy-large-requests")

    async def process[Result](
        self, request: Request, handle: Callable[[bytearray], Result]
    ) -> Result:
        """Receives the request's body, and calls `handle` with it on a worker thread."""
        upload = _Upload()
        try:
            await self._receive(request, upload)
            executor = self._large_body_executor if upload in self._large_uploads else None
            return await asyncio.get_running_loop().run_in_executor(executor, handle, upload.data)
        finally:
            self._discard(upload)

    async def _receive(self, request: Request, upload: _Upload) -> None:
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise HttpError(413, _TOO_LARGE)
        try:
            async with asyncio.timeout(None) as upload.timeout:
                async for chunk in request.stream():
                    if upload.timeout is None:  # It was evicted while this chunk was on its way.
                        raise TimeoutError
                    upload.data += chunk
                    if len(upload.data) > MAX_BODY_BYTES:
                        raise HttpError(413, _TOO_LARGE)
                    if len(upload.data) > _SMALL_BODY_BYTES:
                        self._make_room_for(upload)
        except TimeoutError:
            raise HttpError(
                429, "too many large requests are arriving; try again shortly"
            ) from None
        upload.timeout = None

    def _make_room_for(self, upload: _Upload) -> None:
        """Evicts the oldest unfinished uploads, so that stalled clients cannot keep others out."""
        uploads = self._large_uploads
        if upload not in uploads:
            uploads.append(upload)
        while sum(len(other.data) for other in uploads) > _MAX_TOTAL_BYTES:
            unfinished = (other for other in uploads if other.timeout and other is not upload)
            oldest = next(unfinished, None)
            if oldest is None:
                raise TimeoutError
            assert oldest.timeout
            oldest.timeout.reschedule(0)
            self._discard(oldest)

    def _discard(self, upload: _Upload) -> None:
        upload.data = bytearray()
        upload.timeout = None
        if upload in self._large_uploads:
            self._large_uploads.remove(upload)
