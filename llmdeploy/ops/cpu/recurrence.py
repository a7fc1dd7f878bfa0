"""What the recurrences share: they take a state through a sequence's tokens, one after another.

A head's state is a matrix whose columns do not affect each other. So the heads' states, side by
side, are cut into *strips* of columns. Each task takes one strip of one sequence through all that
sequence's tokens, while the strip stays in the L1 cache.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from llmdeploy.ops.cpu.codegen import F32_BYTES, Function, Value, Variable
from llmdeploy.ops.cpu.handler import Buffers, Handler

VECTORS_PER_STRIP = 4  # their sums are independent, which hides the latency of an addition


class SequenceRow(NamedTuple):
    """A row of `SequenceTable.table`."""

    first_token: Value
    num_tokens: Value
    position: Value
    slot: Value


def load_sequence(buffers: Buffers, sequence: Value) -> SequenceRow:
    count = len(SequenceRow._fields)
    table = buffers["sequences"]
    return SequenceRow(*(sequence.fn.load_int32(table, sequence * count + i) for i in range(count)))


def silu(x: Value) -> Value:
    return x / (1.0 + (x * -1.0).exp())


@dataclass(frozen=True)
class Recurrence(Handler):
    """A slot is stored [strips, state rows, strip columns]."""

    outputs = ("y", "states")

    @property
    @abstractmethod
    def state_rows(self) -> int: ...

    @property
    @abstractmethod
    def output_size(self) -> int:
        """The columns of all the heads' states, each of which gives one output feature."""

    @property
    @abstractmethod
    def strip_columns(self) -> int: ...

    @abstractmethod
    def run_token(self, buffers: Buffers, state: Value, *, token: Value, column: Value) -> None:
        """Updates the strip that starts at `column` for a token, and stores that part of y."""

    @property
    def _num_strips(self) -> int:
        return self.output_size // self.strip_columns

    def emit_body(self, fn: Function, buffers: Buffers) -> None:
        num_sequences = fn.load_int32(buffers["live"], 1)
        self.parallel_for(buffers, self._run_strip, num_sequences * self._num_strips)

    def _run_strip(self, fn: Function, buffers: Buffers, task: Value) -> None:
        sequence = task // self._num_strips
        strip = task % self._num_strips
        first_token, num_tokens, position, slot = load_sequence(buffers, sequence)
        strip_bytes = F32_BYTES * self.state_rows * self.strip_columns
        state = Variable(buffers["states"] + (slot * self._num_strips + strip) * strip_bytes)
        with fn.when(position.equals(0)):
            fn.call("memset", state.get(), 0, strip_bytes)
        with fn.loop(first_token + num_tokens, start=first_token) as token:
            if "kept" in buffers:  # draft tokens go on with a copy, and leave the stored state
                num_kept = fn.load_int32(buffers["kept"], sequence)
                with fn.when((token - first_token).equals(num_kept)):
                    state.set(fn.call("memcpy", fn.stack(strip_bytes), state.get(), strip_bytes))
            self.run_token(buffers, state.get(), token=token, column=strip * self.strip_columns)
