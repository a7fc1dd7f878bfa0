"""The primitives that the kernels are built from, in vector code that any processor runs.

In the dot products, each 32-bit lane belongs to one row of weights, and holds a *quad*: that row's
bytes for four neighbouring columns.
"""

from collections.abc import Iterable, Sequence
from functools import cache

import llvmlite.binding as llvm

from llmdeploy.ops.cpu.codegen import I8, I16, I32, I32_BYTES, I64, Function, Value

QUAD_BYTES = 4
# Names one accumulator of the microkernel: the index of a token, and that of a vector of rows.
TokenAndVector = tuple[int, int]


@cache
def host_target() -> tuple[str, str]:
    """LLVM's name for this machine's processor, and its features."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


class DotAccumulator:
    """Sums the products of weight bytes and signed activation bytes, a quad to each int32 lane."""

    def __init__(self, initial: Value, max_weight: int, signed_weights: bool) -> None:
        self.sum = initial
        self.max_weight = max_weight  # the largest magnitude of a weight byte
        self.signed_weights = signed_weights

    def add(self, weights: Value, activations: Value) -> None:
        w = weights.view(I16)
        x = activations.view(I16)
        even_products = ((w << 8) >> 8) * (x << 8).shift_right_signed(8)
        odd_products = (w >> 8) * x.shift_right_signed(8)
        for pairs in (even_products.view(I32), odd_products.view(I32)):
            self.sum += (pairs << 16).shift_right_signed(16)
            self.sum += pairs.shift_right_signed(16)

    def total(self) -> Value:
        return self.sum


class InstructionSet:
    """The portable version, which LLVM lowers for whatever processor this machine has."""

    name = "portable"
    lanes = 8  # 32-bit lanes in a vector
    accumulators = 4  # vectors of sums that the microkernel keeps in registers
    max_unsigned_weight = 255  # levels with a wider range go to the dot product as signed bytes
    dot_accumulator: type[DotAccumulator] = DotAccumulator

    def __repr__(self) -> str:
        return self.name

    def target(self) -> tuple[str, str]:
        """The processor and the features that LLVM compiles for."""
        return host_target()

    def look_up_bytes(self, table: list[int], indices: Value) -> Value:
        """Replaces each byte with its entry in a table of 16 bytes."""
        fn = indices.fn
        indices = indices.view(I8)
        candidates = [fn.constant(indices.type, entry) for entry in table]
        for bit in range(4):  # each bit of the index halves the candidates
            is_set = (indices & (1 << bit)).not_equals(0)
            pairs = zip(candidates[::2], candidates[1::2], strict=True)
            candidates = [is_set.select(odd, even) for even, odd in pairs]
        return candidates[0].view(I32)

    def gather(self, table: Value, indices: Value) -> Value:
        """Loads table[index] for each lane, from the int32 array at the address `table`."""
        fn = table.fn
        result = indices.ir
        for lane in range(self.lanes):
            entry = fn.load(table + I32_BYTES * indices.lane(lane).to(I64), I32)
            result = fn.builder.insert_element(result, entry.ir, I32(lane))
        return Value(fn, result)

    def int8_dots(
        self,
        weights: Iterable[Sequence[Value]],
        activations: Sequence[Value],
        initial_sums: Sequence[Value],
        *,
        max_weight: int,
        signed_weights: bool,
    ) -> dict[TokenAndVector, Value]:
        """Returns the int32 dot product of each token with each vector of weight rows.

        `weights` yields the vectors for one quad after another. For each token, `activations` has
        the address of its int8 values, and `initial_sums` a scalar that its sums start from.
        """
        dots: dict[TokenAndVector, DotAccumulator] = {}
        for quad, weight_vectors in enumerate(weights):
            for token, address in enumerate(activations):
                activation_quad = self.broadcast_quad(address, quad)
                for v, weight_vector in enumerate(weight_vectors):
                    initial = initial_sums[token].splat(self.lanes)  # LLVM drops the unused ones
                    if (token, v) not in dots:
                        dots[token, v] = self.dot_accumulator(initial, max_weight, signed_weights)
                    dots[token, v].add(weight_vector, activation_quad)
        return {key: dot.total() for key, dot in dots.items()}

    def broadcast_quad(self, activations: Value, quad: int) -> Value:
        """Loads one quad of the int8 values at an address into every lane."""
        return activations.fn.load(activations + QUAD_BYTES * quad, I32).splat(self.lanes)

    def int16_dot(self, total: Value, weights: Value, activations: Value) -> Value:
        """Adds two int16 products to each lane. `sizes.py` lists the sets that have this."""
        raise NotImplementedError

    def pause(self, fn: Function) -> None:
        """Tells the processor that this loop is a spin-wait."""
