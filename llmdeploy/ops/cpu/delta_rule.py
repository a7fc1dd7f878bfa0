"""The gated delta rule. A task takes some columns of one state, which stay in the L1 cache."""

from __future__ import annotations

from dataclasses import dataclass

from llmdeploy.ops.cpu.code import F32, Function, Value, Variable, vector
from llmdeploy.ops.cpu.handler import Buffers, Handler
from pallas_kernels.heads import DeltaHeads


@dataclass(frozen=True)
class DeltaRule(Handler):
    """A head's state is stored [strip, key feature, the strip's value features]."""

    heads: DeltaHeads

    outputs = ("y", "states")

    @property
    def _strip(self) -> int:
        return 4 * self.isa.lanes if self.heads.head_dim % (4 * self.isa.lanes) == 0 else 16

    @property
    def _strips(self) -> int:
        return self.heads.num_v_heads * self.heads.head_dim // self._strip

    def run(self, f: Function, buffers: Buffers) -> None:
        self.parallel(buffers, self._advance, f.index(buffers["live"], 1) * self._strips, None)

    def _advance(self, f: Function, buffers: Buffers, task: Value) -> None:
        heads, floats, row_bytes = self.heads, vector(F32, self._strip), 4 * self._strip
        first, count, position, slot = (
            f.index(buffers["runs"], task // self._strips * 4 + i) for i in range(4)
        )
        strip = task % self._strips
        head = strip * self._strip // heads.head_dim
        nbytes = heads.head_dim * row_bytes
        place = Variable(buffers["states"] + (slot * self._strips + strip) * nbytes)
        with f.when(position.equals(0)):
            f.call("memset", place.get(), 0, nbytes)
        with f.loop(first + count, start=first) as token:
            if "kept" in buffers:
                with f.when((token - first).equals(f.index(buffers["kept"], task // self._strips))):
                    place.set(f.call("memcpy", f.stack(nbytes), place.get(), nbytes))
            state = place.get()
            row = buffers["qkv"] + token * (4 * heads.conv_dim)
            q, k = (
                row + (head % heads.num_k_heads + n) * (4 * heads.head_dim)
                for n in (0, heads.num_k_heads)
            )
            v = f.load(row + 8 * heads.num_k_heads * heads.head_dim + strip * row_bytes, floats)
            log_decay, beta = (
                f.load(buffers[n] + (token * heads.num_v_heads + head) * 4, F32)
                for n in ("log_decay", "beta")
            )
            recalled, out, decay = f.variable(floats), f.variable(floats), log_decay.exp()
            with f.loop(heads.head_dim) as i:
                recalled.add(f.load(state + i * row_bytes, floats) * f.load(k + 4 * i, F32))
            correction = (v - recalled.get() * decay) * beta
            with f.loop(heads.head_dim) as i:
                faded = f.load(state + i * row_bytes, floats) * decay
                updated = faded + correction * f.load(k + 4 * i, F32)
                f.store(state + i * row_bytes, updated)
                out.add(updated * f.load(q + 4 * i, F32))
            f.store(buffers["y"] + (token * self._strips + strip) * row_bytes, out.get())
