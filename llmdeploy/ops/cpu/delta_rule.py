"""The gated delta net's recurrence, one token after another.

A head's state is a matrix [key features, value features], whose columns do not affect each other.
So it is cut into *strips* of columns. Each task takes one strip of one sequence through all that
sequence's tokens, while the strip stays in the L1 cache.
"""

from dataclasses import dataclass

from llmdeploy.ops.cpu.codegen import F32, F32_BYTES, Function, Value, Variable, vector
from llmdeploy.ops.cpu.convolution import SEQUENCE_FIELDS
from llmdeploy.ops.cpu.handler import Buffers, Handler
from llmdeploy.ops.cpu.sizes import HEAD_DIM_MULTIPLE
from pallas_kernels.heads import DeltaHeads

_VECTORS_PER_STRIP = 4


@dataclass(frozen=True)
class DeltaRule(Handler):
    """The kernel behind `Ops.delta_rule`. A slot is stored [strips, key features, columns]."""

    heads: DeltaHeads

    outputs = ("y", "states")

    @property
    def _strip_columns(self) -> int:
        preferred = _VECTORS_PER_STRIP * self.isa.lanes
        return preferred if self.heads.head_dim % preferred == 0 else HEAD_DIM_MULTIPLE

    @property
    def _strip_row_bytes(self) -> int:
        return F32_BYTES * self._strip_columns

    @property
    def _num_strips(self) -> int:
        """The strips of all the heads of one sequence."""
        return self.heads.num_v_heads * self.heads.head_dim // self._strip_columns

    def emit_body(self, fn: Function, buffers: Buffers) -> None:
        num_sequences = fn.load_int32(buffers["live"], 1)
        self.parallel_for(buffers, self._run_strip, num_sequences * self._num_strips)

    def _run_strip(self, fn: Function, buffers: Buffers, task: Value) -> None:
        num_strips = self._num_strips
        first_token, num_tokens, position, slot = (
            fn.load_int32(buffers["sequences"], task // num_strips * SEQUENCE_FIELDS + i)
            for i in range(SEQUENCE_FIELDS)
        )
        strip = task % num_strips
        head = strip * self._strip_columns // self.heads.head_dim
        strip_bytes = self.heads.head_dim * self._strip_row_bytes
        state = Variable(buffers["states"] + (slot * num_strips + strip) * strip_bytes)
        with fn.when(position.equals(0)):
            fn.call("memset", state.get(), 0, strip_bytes)
        with fn.loop(first_token + num_tokens, start=first_token) as token:
            if "kept" in buffers:  # draft tokens go on with a copy, and leave the stored state
                offset = token - first_token
                num_kept = fn.load_int32(buffers["kept"], task // num_strips)
                with fn.when(offset.equals(num_kept)):
                    state.set(fn.call("memcpy", fn.stack(strip_bytes), state.get(), strip_bytes))
            self._run_token(buffers, state.get(), token=token, head=head, strip=strip)

    def _run_token(
        self, buffers: Buffers, state: Value, *, token: Value, head: Value, strip: Value
    ) -> None:
        """Updates a strip of the state for one token, and stores that part of the output."""
        fn = token.fn
        heads = self.heads
        floats = vector(F32, self._strip_columns)
        row_bytes = self._strip_row_bytes
        head_bytes = F32_BYTES * heads.head_dim
        qkv = buffers["qkv"] + token * (F32_BYTES * heads.conv_dim)
        q_address, k_address = (
            qkv + (head % heads.num_k_heads + first_head) * head_bytes
            for first_head in (0, heads.num_k_heads)
        )
        v = fn.load(qkv + 2 * heads.num_k_heads * head_bytes + strip * row_bytes, floats)
        log_decay, beta = (
            fn.load(buffers[name] + (token * heads.num_v_heads + head) * F32_BYTES, F32)
            for name in ("log_decay", "beta")
        )
        predicted_v = fn.variable(floats)  # k @ state, before the decay
        out = fn.variable(floats)
        decay = log_decay.exp()
        with fn.loop(heads.head_dim) as i:
            row = fn.load(state + i * row_bytes, floats)
            predicted_v.add(row * fn.load(k_address + F32_BYTES * i, F32))
        correction = (v - predicted_v.get() * decay) * beta
        with fn.loop(heads.head_dim) as i:
            decayed = fn.load(state + i * row_bytes, floats) * decay
            updated = decayed + correction * fn.load(k_address + F32_BYTES * i, F32)
            fn.store(state + i * row_bytes, updated)
            out.add(updated * fn.load(q_address + F32_BYTES * i, F32))
        fn.store(buffers["y"] + (token * self._num_strips + strip) * row_bytes, out.get())
