"""The delta net's causal convolution, with SiLU and the L2 norms of its queries and keys.

Each task does all the channels of one token. A step of one token stays on the calling thread.
"""

from dataclasses import dataclass
from functools import reduce

from llmdeploy.ops.cpu.codegen import F32, F32_BYTES, Function, Value, vector
from llmdeploy.ops.cpu.handler import Buffers, Handler
from pallas_kernels.heads import DeltaHeads

SEQUENCE_FIELDS = 4  # in a row of `SequenceTable.table`


@dataclass(frozen=True)
class Convolution(Handler):
    """The kernel behind `Ops.convolve`."""

    heads: DeltaHeads
    kernel_size: int
    epsilon: float

    outputs = ("y",)

    def emit_body(self, fn: Function, buffers: Buffers) -> None:
        num_tokens = fn.load_int32(buffers["live"], 0)
        self.parallel_for(buffers, self._convolve_token, num_tokens, use_threads=num_tokens > 1)

    @property
    def _row_bytes(self) -> int:
        return F32_BYTES * self.heads.conv_dim

    def _convolve_token(self, fn: Function, buffers: Buffers, token: Value) -> None:
        heads = self.heads
        floats = vector(F32, self.isa.lanes)
        vector_bytes = F32_BYTES * self.isa.lanes
        head_bytes = F32_BYTES * heads.head_dim
        queries_end = heads.num_k_heads * head_bytes
        keys_end = 2 * queries_end
        inputs = self._input_rows(fn, buffers, token)
        y = buffers["y"] + token * self._row_bytes
        weight = buffers["weight"]
        with fn.loop(self._row_bytes, step=head_bytes) as head_start:
            squares = fn.variable(floats)
            with fn.loop(head_start + head_bytes, start=head_start, step=vector_bytes) as offset:
                x = self._convolve_channels(fn, inputs, weight, offset)
                x /= 1.0 + (x * -1.0).exp()  # SiLU
                squares.add(x * x)
                fn.store(y + offset, x)
            with fn.when(head_start < keys_end):
                length = (squares.get().sum() + self.epsilon).apply("sqrt")
                is_query = head_start < queries_end
                scale = is_query.select(fn.constant(F32, heads.head_dim**-0.5), 1.0) / length
                head_end = head_start + head_bytes
                with fn.loop(head_end, start=head_start, step=vector_bytes) as offset:
                    fn.store(y + offset, fn.load(y + offset, floats) * scale)

    def _input_rows(self, fn: Function, buffers: Buffers, token: Value) -> list[Value]:
        """The addresses of a token's inputs, oldest first. Those of earlier steps are history."""
        max_lag = self.kernel_size - 1
        sequence = fn.load_int32(buffers["token_sequences"], token)
        offset = token - fn.load_int32(buffers["sequences"], SEQUENCE_FIELDS * sequence)
        return [
            (offset >= lag).select(
                buffers["x"] + (token - lag) * self._row_bytes,
                buffers["history"]
                + (sequence * max_lag + offset + (max_lag - lag)) * self._row_bytes,
            )
            for lag in range(max_lag, -1, -1)
        ]

    def _convolve_channels(
        self, fn: Function, inputs: list[Value], weight: Value, offset: Value
    ) -> Value:
        """Convolves the vector of channels that starts `offset` bytes into each row."""
        floats = vector(F32, self.isa.lanes)
        num_weights = self.isa.lanes * self.kernel_size
        # A channel's weights lie together, so a shuffle picks those for one input.
        weights = fn.load(weight + offset * self.kernel_size, vector(F32, num_weights))
        terms = (
            fn.load(row + offset, floats) * weights.shuffle(range(i, num_weights, self.kernel_size))
            for i, row in enumerate(inputs)
        )
        return reduce(Value.__add__, terms)
