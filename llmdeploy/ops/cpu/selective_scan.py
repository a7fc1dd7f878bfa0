"""Mamba-2's recurrence, with its skip connection and its gate.

The heads of a group share B and C, so a strip may span several of them. Each of its vectors lies
within one head.
"""

import math
from dataclasses import dataclass

from llmdeploy.ops.cpu.codegen import F32, F32_BYTES, Value, Variable, vector
from llmdeploy.ops.cpu.handler import Buffers
from llmdeploy.ops.cpu.recurrence import VECTORS_PER_STRIP, Recurrence, silu
from llmdeploy.ops.cpu.sizes import LINE_BYTES
from pallas_kernels.heads import MambaHeads


@dataclass(frozen=True)
class SelectiveScan(Recurrence):
    """The kernel behind `Ops.selective_scan`."""

    heads: MambaHeads
    z_columns: int  # 0 without a gate

    @property
    def state_rows(self) -> int:
        return self.heads.state_size

    @property
    def output_size(self) -> int:
        return self.heads.inner_size

    @property
    def strip_columns(self) -> int:
        return math.gcd(VECTORS_PER_STRIP * self.isa.lanes, self.heads.group_size)

    def run_token(self, buffers: Buffers, state: Value, *, token: Value, column: Value) -> None:
        fn = token.fn
        heads = self.heads
        floats = vector(F32, self.isa.lanes)
        x_row_bytes = F32_BYTES * heads.conv_dim
        x_row = buffers["x"] + token * x_row_bytes
        group_start = column // heads.group_size * heads.state_size
        b, c = (
            x_row + F32_BYTES * (group_start + first) for first in (heads.b_column, heads.c_column)
        )
        x = x_row + F32_BYTES * column
        y = buffers["y"] + F32_BYTES * (token * heads.inner_size + column)
        z = buffers["z"] + F32_BYTES * (token * self.z_columns + column) if self.z_columns else None

        # A token's rows are too far from the last one's for the processor to foresee them.
        for line in range(0, F32_BYTES * heads.state_size, LINE_BYTES):
            fn.prefetch(b + x_row_bytes + line)
            fn.prefetch(c + x_row_bytes + line)
        for line in range(0, F32_BYTES * self.strip_columns, LINE_BYTES):
            fn.prefetch(x + x_row_bytes + line)
            fn.prefetch(y + line, write=True)
            if z is not None:
                fn.prefetch(z + line)

        # Each list has an entry for each vector of the strip.
        offsets = range(0, F32_BYTES * self.strip_columns, F32_BYTES * self.isa.lanes)
        decays, updates, outputs = [], [], []
        for offset in offsets:
            head = (column + offset // F32_BYTES) // heads.head_dim
            dt = fn.load(buffers["dt"] + F32_BYTES * (token * heads.num_heads + head), F32)
            a, d = (fn.load(buffers[name] + F32_BYTES * head, F32) for name in ("a", "d"))
            values = fn.load(x + offset, floats)
            decays.append((dt * a).exp())
            updates.append(values * dt)
            outputs.append(Variable(values * d))
        with fn.loop(heads.state_size) as i:
            row = state + i * (F32_BYTES * self.strip_columns)
            b_i, c_i = (fn.load(start + F32_BYTES * i, F32) for start in (b, c))
            for offset, decay, update, out in zip(offsets, decays, updates, outputs, strict=True):
                updated = fn.load(row + offset, floats) * decay + update * b_i
                fn.store(row + offset, updated)
                out.add(updated * c_i)
        for offset, out in zip(offsets, outputs, strict=True):
            result = out.get() if z is None else out.get() * silu(fn.load(z + offset, floats))
            fn.store(y + offset, result)
