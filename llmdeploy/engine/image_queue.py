"""Encodes the images that sequences have reached, in slices of time between the engine's steps."""

import time
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from llmdeploy.engine.sequence import EncodedImage, SequenceState
from llmdeploy.images.loading import PromptImage
lazy from llmdeploy.runner.image_encoder import ImageEncoder

_MAX_SLICE_SECONDS = 1.0


class _ImageInProgress(NamedTuple):
    sequence: SequenceState
    image: PromptImage
    # It does a little work at a time, and returns the embeddings.
    encoding: Generator[None, None, np.ndarray]


class ImageQueue:
    """One image is encoded at a time, while the other sequences go on decoding."""

    def __init__(self, encoder: ImageEncoder) -> None:
        self.encoder = encoder
        self._in_progress: _ImageInProgress | None = None
        self._last_slice_end = time.perf_counter()

    def advance(self, running: Sequence[SequenceState]) -> None:
        """Encodes for as long as the engine has run since the last call, and at least a little."""
        deadline = time.perf_counter()
        if self._in_progress:
            deadline += min(deadline - self._last_slice_end, _MAX_SLICE_SECONDS)
            sequence, image, _ = self._in_progress
            if sequence not in running or sequence.current_image is not image:
                self._in_progress = None

        for sequence in running:
            encoded = sequence.encoded_image
            if encoded and encoded.image is not sequence.current_image:
                sequence.encoded_image = None  # the sequence has moved past it
        if not self._in_progress:
            self._in_progress = self._start_next(running)
        if self._in_progress:
            self._encode_until(self._in_progress, deadline)
        self._last_slice_end = time.perf_counter()

    def _start_next(self, running: Sequence[SequenceState]) -> _ImageInProgress | None:
        for sequence in running:
            image = sequence.current_image
            if image and sequence.awaits_image:
                return _ImageInProgress(sequence, image, self.encoder.encode(image))
        return None

    def _encode_until(self, work: _ImageInProgress, deadline: float) -> None:
        try:
            next(work.encoding)
            while time.perf_counter() < deadline:
                next(work.encoding)
        except StopIteration as done:
            work.sequence.encoded_image = EncodedImage(work.image, done.value)
            self._in_progress = None
