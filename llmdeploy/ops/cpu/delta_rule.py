"""The gated delta net's recurrence. A head's state is a matrix [key features, value features]."""

from dataclasses import dataclass

from llmdeploy.ops.cpu.codegen import F32, F32_BYTES, Value, vector
from llmdeploy.ops.cpu.handler import Buffers
from llmdeploy.ops.cpu.recurrence import VECTORS_PER_STRIP, Recurrence
from llmdeploy.ops.cpu.sizes import HEAD_DIM_MULTIPLE
from pallas_kernels.heads import DeltaHeads


@dataclass(frozen=True)
class DeltaRule(Recurrence):
    """The kernel behind `Ops.delta_rule`. A strip lies within one head."""

    heads: DeltaHeads

    @property
    def state_rows(self) -> int:
        return self.heads.head_dim

    @property
    def output_size(self) -> int:
        return self.heads.num_v_heads * self.heads.head_dim

    @property
    def strip_columns(self) -> int:
        preferred = VECTORS_PER_STRIP * self.isa.lanes
        return preferred if self.heads.head_dim % preferred == 0 else HEAD_DIM_MULTIPLE

    def run_token(self, buffers: Buffers, state: Value, *, token: Value, column: Value) -> None:
        fn = token.fn
        heads = self.heads
        head = column // heads.head_dim
        floats = vector(F32, self.strip_columns)
        row_bytes = F32_BYTES * self.strip_columns
        head_bytes = F32_BYTES * heads.head_dim
        qkv = buffers["qkv"] + token * (F32_BYTES * heads.conv_dim)
        q_address, k_address = (
            qkv + (heads.key_head(head) + first_head) * head_bytes
            for first_head in (0, heads.num_k_heads)
        )
        v = fn.load(qkv + 2 * heads.num_k_heads * head_bytes + F32_BYTES * column, floats)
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
        fn.store(buffers["y"] + F32_BYTES * (token * self.output_size + column), out.get())
