"""The delta net's causal convolution, with its activation and the norms of queries and keys."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from llmdeploy.ops.cpu.code import F32, Function, Value, vector
from llmdeploy.ops.cpu.handler import Buffers, Handler
from pallas_kernels.heads import DeltaHeads


@dataclass(frozen=True)
class Convolution(Handler):
    heads: DeltaHeads
    taps: int
    epsilon: float

    outputs = ("y",)

    def run(self, f: Function, buffers: Buffers) -> None:
        tokens = f.index(buffers["live"], 0)
        self.parallel(buffers, self._mix_token, tokens, tokens > 1)

    def _mix_token(self, f: Function, buffers: Buffers, token: Value) -> None:
        heads, n, lags = self.heads, self.isa.lanes, self.taps - 1
        floats, row_bytes, head_bytes = vector(F32, n), 4 * heads.conv_dim, 4 * heads.head_dim
        owner = f.index(buffers["owner"], token)
        offset = token - f.index(buffers["runs"], 4 * owner)
        rows = [
            (offset >= lag).choose(
                buffers["x"] + (token - lag) * row_bytes,
                buffers["recent"] + (owner * lags + offset + (lags - lag)) * row_bytes,
            )
            for lag in range(lags, -1, -1)
        ]
        y, weights = buffers["y"] + token * row_bytes, buffers["taps"]
        with f.loop(row_bytes, step=head_bytes) as head:
            squares = f.variable(floats)
            with f.loop(head + head_bytes, start=head, step=4 * n) as at:
                taps = f.load(weights + at * self.taps, vector(F32, n * self.taps))
                terms = (
                    f.load(row + at, floats) * taps.shuffle(range(i, n * self.taps, self.taps))
                    for i, row in enumerate(rows)
                )
                mixed = reduce(Value.__add__, terms)
                mixed /= 1.0 + (mixed * -1.0).exp()
                squares.add(mixed * mixed)
                f.store(y + at, mixed)
            with f.when(head < 2 * heads.num_k_heads * head_bytes):
                length = (squares.get().sum() + self.epsilon).apply("sqrt")
                query = head < heads.num_k_heads * head_bytes
                scale = query.choose(f.constant(F32, heads.head_dim**-0.5), 1.0) / length
                with f.loop(head + head_bytes, start=head, step=4 * n) as at:
                    f.store(y + at, f.load(y + at, floats) * scale)
