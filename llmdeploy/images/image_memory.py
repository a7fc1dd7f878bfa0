"""Bounds the memory of images, over all requests: a 10 kB PNG can take 1 GB to decode."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

MAX_PIXELS = 64_000_000  # of one image
_BYTES_PER_DECODED_PIXEL = 16  # a transparent WebP takes 12, and malloc keeps some more
_KEPT_BYTES = 256 << 20  # of resized images whose requests wait or run
RESERVED_BYTES = MAX_PIXELS * _BYTES_PER_DECODED_PIXEL + _KEPT_BYTES

# malloc keeps what a thread has freed for that thread, so each further one would add its own peak.
decoder = ThreadPoolExecutor(1, "llmdeploy-images")


class Budget:
    def __init__(self, nbytes: int) -> None:
        self._free = nbytes
        self._lock = threading.RLock()  # the garbage collector may release while it is held

    def admits(self, array: np.ndarray) -> bool:
        """If there is room, the array counts for as long as it lives."""
        with self._lock:
            if array.nbytes > self._free:
                return False
            self._free -= array.nbytes
        weakref.finalize(array, self._release, array.nbytes)
        return True

    def _release(self, nbytes: int) -> None:
        with self._lock:
            self._free += nbytes


kept = Budget(_KEPT_BYTES)
