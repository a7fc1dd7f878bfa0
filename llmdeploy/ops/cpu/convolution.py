"""The causal convolution of recurrent layers, with its bias, its SiLU or gates, and its norms.

It runs two parallel loops. In the first, each task does all the channels of one token. In the
second, each writes the new state of one sequence. A loop of one task stays on the calling thread.
"""

from dataclasses import dataclass
from functools import reduce

from llmdeploy.ops.cpu.codegen import F32, F32_BYTES, Function, Value, vector
from llmdeploy.ops.cpu.handler import Buffers, Handler
from llmdeploy.ops.cpu.recurrence import load_sequence, silu
from pallas_kernels.conv_form import ConvForm
from pallas_kernels.heads import DeltaHeads


@dataclass(frozen=True)
class Convolution(Handler):
    """The kernel behind `Ops.convolve`."""

    form: ConvForm
    columns: int  # of x
    channels: int
    kernel_size: int
    state_length: int  # the inputs that a slot keeps

    outputs = ("y", "states")

    @property
    def row_bytes(self) -> int:
        """Of y and of the states."""
        return F32_BYTES * self.channels

    def emit_body(self, fn: Function, buffers: Buffers) -> None:
        for i, emit_task in enumerate((self._convolve_token, self._store_state)):
            count = fn.load_int32(buffers["live"], i)
            self.parallel_for(buffers, emit_task, count, use_threads=count > 1)

    def _convolve_token(self, fn: Function, buffers: Buffers, token: Value) -> None:
        lanes = self.isa.lanes
        floats = vector(F32, lanes)
        sequence = fn.load_int32(buffers["token_sequences"], token)
        index = token - load_sequence(buffers, sequence).first_token
        lags = reversed(range(self.kernel_size))
        inputs = [_Input(self, buffers, sequence, index - lag) for lag in lags]
        num_weights = lanes * self.kernel_size
        weight = buffers["weight"]
        bias = buffers["bias"] if "bias" in buffers else None
        gate_column = token * self.columns + self.form.output_gate_column(self.channels)
        gate = buffers["x"] + F32_BYTES * gate_column
        y = buffers["y"] + token * self.row_bytes
        with fn.loop(self.row_bytes, step=F32_BYTES * lanes) as offset:
            # A channel's weights lie together, so a shuffle picks those for one input.
            weights = fn.load(weight + offset * self.kernel_size, vector(F32, num_weights))
            terms = (
                row.load(offset) * weights.shuffle(range(i, num_weights, self.kernel_size))
                for i, row in enumerate(inputs)
            )
            total = reduce(Value.__add__, terms)
            if bias is not None:
                total += fn.load(bias + offset, floats)
            result = total * fn.load(gate + offset, floats) if self.form.gated else silu(total)
            fn.store(y + offset, result)
        if self.form.normed_heads:
            self._norm_queries_and_keys(y, self.form.normed_heads)

    def _norm_queries_and_keys(self, y: Value, heads: DeltaHeads) -> None:
        fn = y.fn
        floats = vector(F32, self.isa.lanes)
        vector_bytes = F32_BYTES * self.isa.lanes
        head_bytes = F32_BYTES * heads.head_dim
        with fn.loop(2 * heads.num_k_heads) as head:
            start = y + head * head_bytes
            squares = fn.variable(floats)
            with fn.loop(head_bytes, step=vector_bytes) as offset:
                x = fn.load(start + offset, floats)
                squares.add(x * x)
            length = (squares.get().sum() + self.form.epsilon).apply("sqrt")
            is_query = head < heads.num_k_heads
            scale = is_query.select(fn.constant(F32, heads.head_dim**-0.5), 1.0) / length
            with fn.loop(head_bytes, step=vector_bytes) as offset:
                fn.store(start + offset, fn.load(start + offset, floats) * scale)

    def _store_state(self, fn: Function, buffers: Buffers, sequence: Value) -> None:
        _, num_tokens, _, slot = load_sequence(buffers, sequence)
        indices = [
            (num_tokens + i).at_least(1 - self.kernel_size) for i in range(-self.state_length, 0)
        ]
        latest = [_Input(self, buffers, sequence, index) for index in indices]
        state = buffers["states"] + slot * (self.state_length * self.row_bytes)
        with fn.loop(self.row_bytes, step=F32_BYTES * self.isa.lanes) as offset:
            # Some of these come from the state, so all are loaded before any is stored.
            for i, values in enumerate([row.load(offset) for row in latest]):
                fn.store(state + i * self.row_bytes + offset, values)


class _Input:
    """The convolution's input at a token of a sequence. A negative index reaches into its state."""

    def __init__(self, conv: Convolution, buffers: Buffers, sequence: Value, index: Value) -> None:
        fn = index.fn
        first_token, _, position, slot = load_sequence(buffers, sequence)
        # The inputs of rejected draft tokens are at the end of the state, and are passed over.
        state_end = (slot + 1) * conv.state_length - fn.load_int32(buffers["rejected"], sequence)
        in_state = buffers["states"] + (state_end + index) * conv.row_bytes
        in_step = buffers["x"] + (first_token + index) * (F32_BYTES * conv.columns)
        self._floats = vector(F32, conv.isa.lanes)
        self._is_in_step = index >= 0
        self._exists = self._is_in_step | (position > 0)  # a new sequence starts from zeros
        self._factors = [
            self._is_in_step.select(in_step + F32_BYTES * column, in_state)
            for column in conv.form.input_columns(conv.channels)
        ]

    def load(self, offset: Value) -> Value:
        """The vector of channels that starts `offset` bytes into the row."""
        value, *others = (offset.fn.load(row + offset, self._floats) for row in self._factors)
        for factor in others:  # the state holds products already
            value = self._is_in_step.select(value * factor, value)
        return self._exists.select(value, 0.0)
