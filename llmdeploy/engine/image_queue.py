"""Encodes the picture that a request has come to, a little between each two steps."""

from __future__ import annotations

import time
from collections.abc import Sequence

from llmdeploy.engine.request import Request
from llmdeploy.runner.image_encoder import Encoding, ImageEncoder


class ImageQueue:
    def __init__(self, encoder: ImageEncoder) -> None:
        self.encoder, self._last = encoder, time.perf_counter()
        self._current: tuple[Request, Encoding] | None = None

    def advance(self, running: Sequence[Request]) -> None:
        """Works for as long as the engine has since the last call, and for one piece at least."""
        now = time.perf_counter()
        deadline = now + min(now - self._last, 1.0) * bool(self._current)
        if self._current and self._current[0].ended:
            self._current = None
        if not self._current and (request := next((r for r in running if r.awaits_picture), None)):
            assert request.picture
            self._current = request, self.encoder.encode(request.picture)
        if self._current:
            request, encoding = self._current
            try:
                next(encoding)
                while time.perf_counter() < deadline:
                    next(encoding)
            except StopIteration as done:
                request.embeddings, self._current = done.value, None
        self._last = time.perf_counter()
