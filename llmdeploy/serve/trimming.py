"""Returns the memory that large requests have freed to the system.

glibc keeps it for the thread that allocated it, so a series of such requests, each within its
limits, would add up past the plan.
"""

from __future__ import annotations

import ctypes
import gc

import psutil

_GROWTH_BYTES = 32 << 20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


class Trimmer:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._least = self._process.memory_info().rss  # since the last trim
        self._trimmed_while_busy = False

    def is_due(self, busy: bool) -> bool:
        resident = self._process.memory_info().rss
        self._least = min(self._least, resident)
        due = resident > self._least + _GROWTH_BYTES or self._trimmed_while_busy and not busy
        if due:
            self._least, self._trimmed_while_busy = resident, busy
        return due

    def trim(self) -> None:
        gc.collect()  # a refusal's traceback holds the request in a cycle
        if _malloc_trim:
            _malloc_trim(0)
