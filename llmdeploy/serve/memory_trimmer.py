"""Gives the memory that large requests have freed back to the operating system.

glibc keeps freed memory for the thread that allocated it. So a series of large requests, each
within its limits, would together grow the process past its plan.
"""

import ctypes
import gc

import psutil

_TRIM_AFTER_GROWTH_BYTES = 32 << 20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.


class MemoryTrimmer:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._lowest_rss = self._process.memory_info().rss  # since the last trim
        self._trimmed_while_busy = False

    def is_due(self, is_busy: bool) -> bool:
        """Whether to call `trim` now. A trim during requests is repeated once they have ended."""
        rss = self._process.memory_info().rss
        self._lowest_rss = min(self._lowest_rss, rss)
        has_grown = rss > self._lowest_rss + _TRIM_AFTER_GROWTH_BYTES
        if has_grown or (self._trimmed_while_busy and not is_busy):
            self._lowest_rss = rss
            self._trimmed_while_busy = is_busy
            return True
        return False

    def trim(self) -> None:
        gc.collect()  # The traceback of a refused request holds the request in a cycle.
        if _malloc_trim:
            _malloc_trim(0)
