"""Allocates an array without writing to it, so that it costs nothing until it is used."""

from __future__ import annotations

import mmap
from dataclasses import dataclass

from llmdeploy.ops.cpu.code import I32, Function
from llmdeploy.ops.cpu.handler import Buffers, Handler


@dataclass(frozen=True)
class Untouched(Handler):
    nbytes: int

    outputs = ("array",)

    def run(self, f: Function, buffers: Buffers) -> None:
        if hasattr(mmap, "MADV_HUGEPAGE") and self.nbytes > mmap.PAGESIZE:
            start = (buffers["array"] + (mmap.PAGESIZE - 1)) & -mmap.PAGESIZE
            length = (self.nbytes - mmap.PAGESIZE) & -mmap.PAGESIZE
            f.call("madvise", start, length, mmap.MADV_HUGEPAGE, returns=I32)
