"""The primitives for AVX2, and for AVX-512 with VNNI."""

from functools import reduce

from llvmlite import ir

from llmdeploy.ops.cpu.codegen import I8, I16, I32, I32_BYTES, VOID, Function, Value, vector
from llmdeploy.ops.cpu.isa.portable import DotAccumulator, InstructionSet, host_target
from llmdeploy.ops.cpu.sizes import MAX_LANES

_INT8_MAX = 127
_INT16_MAX = 32767


class _Avx2Dot(DotAccumulator):
    """Adds the results of vpmaddubsw in 16-bit lanes for as long as those cannot overflow."""

    _pending: tuple[Value, ...] = ()  # int16 vectors that are not yet part of `sum`

    def add(self, weights: Value, activations: Value) -> None:
        fn = weights.fn
        w = weights.view(I8)
        x = activations.view(I8)
        if self.signed_weights:  # the instruction needs them unsigned, so x takes their signs
            magnitudes = fn.call("llvm.x86.avx2.psign.b", w, w, returns=w.type)
            x = fn.call("llvm.x86.avx2.psign.b", x, w, returns=w.type)
            w = magnitudes
        self._pending += (fn.call("llvm.x86.avx2.pmadd.ub.sw", w, x, returns=vector(I16, 16)),)
        max_pair_sum = 2 * _INT8_MAX * self.max_weight
        if (len(self._pending) + 1) * max_pair_sum > _INT16_MAX:
            self._widen_pending()

    def total(self) -> Value:
        if self._pending:
            self._widen_pending()
        return self.sum

    def _widen_pending(self) -> None:
        fn = self.sum.fn
        pairs = reduce(Value.__add__, self._pending)
        ones = fn.constant(pairs.type, 1)
        self.sum += fn.call("llvm.x86.avx2.pmadd.wd", pairs, ones, returns=self.sum.type)
        self._pending = ()


class Avx2(InstructionSet):
    name = "avx2"
    accumulators = 8
    max_unsigned_weight = 127  # with larger ones, vpmaddubsw could saturate
    dot_accumulator: type[DotAccumulator] = _Avx2Dot
    _byte_shuffle = "llvm.x86.avx2.pshuf.b"

    def target(self) -> tuple[str, str]:
        return "x86-64-v3", ""

    def look_up_bytes(self, table: list[int], indices: Value) -> Value:
        fn = indices.fn
        indices = indices.view(I8)
        entries = fn.constant(indices.type, table * (self.lanes // 4))  # a copy in each 128 bits
        return fn.call(self._byte_shuffle, entries, indices, returns=indices.type).view(I32)

    def int16_dot(self, total: Value, weights: Value, activations: Value) -> Value:
        operands = (weights.view(I16), activations.view(I16))
        return total + total.fn.call("llvm.x86.avx2.pmadd.wd", *operands, returns=total.type)

    def pause(self, fn: Function) -> None:
        fn.call("llvm.x86.sse2.pause", returns=VOID)


class _VnniDot(DotAccumulator):
    def add(self, weights: Value, activations: Value) -> None:
        operands = (self.sum, weights.view(I8), activations.view(I8))
        self.sum = weights.fn.call("llvm.x86.avx512.vpdpbusd.512", *operands, returns=self.sum.type)


class Avx512Vnni(Avx2):
    name = "avx512-vnni"
    lanes = MAX_LANES
    accumulators = 12
    max_unsigned_weight = 255
    dot_accumulator = _VnniDot
    _byte_shuffle = "llvm.x86.avx512.pshuf.b.512"

    def target(self) -> tuple[str, str]:
        return host_target()

    def gather(self, table: Value, indices: Value) -> Value:
        fn = table.fn
        fallback = fn.constant(indices.type, 0)
        base = Value(fn, fn.pointer(table))
        all_lanes = fn.constant(vector(ir.IntType(1), self.lanes), 1)
        operands = (fallback, base, indices, all_lanes, fn.constant(I32, I32_BYTES))
        return fn.call("llvm.x86.avx512.mask.gather.dpi.512", *operands, returns=indices.type)

    def int16_dot(self, total: Value, weights: Value, activations: Value) -> Value:
        operands = (total, weights.view(I16), activations.view(I16))
        return total.fn.call("llvm.x86.avx512.vpdpwssd.512", *operands, returns=total.type)
