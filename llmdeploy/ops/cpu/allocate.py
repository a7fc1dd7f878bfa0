"""Allocates an array without writing to it, so that it takes no physical memory until it is used.

XLA allocates the output. The kernel, on one thread, only asks the system for huge pages for it.
"""

import mmap
from dataclasses import dataclass

from llmdeploy.ops.cpu.codegen import I32, Function
from llmdeploy.ops.cpu.handler import Buffers, Handler


@dataclass(frozen=True)
class Allocate(Handler):
    nbytes: int

    outputs = ("array",)

    def emit_body(self, fn: Function, buffers: Buffers) -> None:
        if hasattr(mmap, "MADV_HUGEPAGE") and self.nbytes > mmap.PAGESIZE:
            # madvise takes only whole pages.
            start = (buffers["array"] + (mmap.PAGESIZE - 1)) & -mmap.PAGESIZE
            length = (self.nbytes - mmap.PAGESIZE) & -mmap.PAGESIZE
            fn.call("madvise", start, length, mmap.MADV_HUGEPAGE, returns=I32)
