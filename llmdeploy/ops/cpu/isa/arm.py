"""The primitives for NEON, with the dot product extension and with i8mm."""

from collections.abc import Iterable, Sequence
from itertools import product

from llmdeploy.ops.cpu.codegen import I8, I32, VOID, Function, Value, vector
from llmdeploy.ops.cpu.isa.portable import (
    QUAD_BYTES,
    DotAccumulator,
    InstructionSet,
    TokenAndVector,
)

_YIELD_HINT = 1


class _NeonDot(DotAccumulator):
    def add(self, weights: Value, activations: Value) -> None:
        operands = (self.sum, weights.view(I8), activations.view(I8))
        sdot = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        self.sum = weights.fn.call(sdot, *operands, returns=self.sum.type)


class Neon(InstructionSet):
    name = "neon-dot"
    lanes = 4
    accumulators = 8
    max_unsigned_weight = 127  # sdot reads both operands as signed
    dot_accumulator = _NeonDot

    def look_up_bytes(self, table: list[int], indices: Value) -> Value:
        fn = indices.fn
        indices = indices.view(I8)
        entries = fn.constant(indices.type, table)
        result = fn.call("llvm.aarch64.neon.tbl1.v16i8", entries, indices, returns=indices.type)
        return result.view(I32)

    def broadcast_quad(self, activations: Value, quad: int) -> Value:
        """One load serves four quads, because sdot can pick a lane of its operand."""
        load_index, lane = divmod(quad, self.lanes)
        address = activations + load_index * self.lanes * QUAD_BYTES
        return activations.fn.load(address, vector(I32, self.lanes)).shuffle([lane] * self.lanes)

    def pause(self, fn: Function) -> None:
        fn.call("llvm.aarch64.hint", fn.constant(I32, _YIELD_HINT), returns=VOID)


class NeonI8mm(Neon):
    """Adds smmla, which multiplies two tokens by two rows over eight columns."""

    name = "neon-i8mm"

    def int8_dots(
        self,
        weights: Iterable[Sequence[Value]],
        activations: Sequence[Value],
        initial_sums: Sequence[Value],
        *,
        max_weight: int,
        signed_weights: bool,
    ) -> dict[TokenAndVector, Value]:
        if len(activations) == 1:
            return super().int8_dots(
                weights,
                activations,
                initial_sums,
                max_weight=max_weight,
                signed_weights=signed_weights,
            )
        quads = list(weights)
        keys = list(product(range(0, len(activations), 2), range(len(quads[0]))))
        squares = {}
        for (token, v), first_row in product(keys, (0, 2)):
            squares[token, v, first_row] = _two_by_two_dots(
                [vectors[v] for vectors in quads],
                first_row,
                activations[token : token + 2],
                initial_sums[token : token + 2],
            )
        dots = {}
        for token, v in keys:  # each token's four rows are spread over two squares
            rows_0_1 = squares[token, v, 0]
            rows_2_3 = squares[token, v, 2]
            dots[token, v] = rows_0_1.shuffle([0, 1, 4, 5], rows_2_3)
            dots[token + 1, v] = rows_0_1.shuffle([2, 3, 6, 7], rows_2_3)
        return dots


def _two_by_two_dots(
    quads: Sequence[Value],
    first_row: int,
    activations: Sequence[Value],
    initial_sums: Sequence[Value],
) -> Value:
    """The dot products of two tokens with two rows of a vector, as four lanes [token, row]."""
    fn = activations[0].fn
    total = initial_sums[0].splat(2).shuffle(range(4), initial_sums[1].splat(2))
    for quad in range(0, len(quads), 2):
        first, second = (fn.load(x + QUAD_BYTES * quad, vector(I32, 2)) for x in activations)
        rows = quads[quad].shuffle([first_row + i for i in (0, 4, 1, 5)], quads[quad + 1])
        operands = (total, first.shuffle(range(4), second).view(I8), rows.view(I8))
        total = fn.call("llvm.aarch64.neon.smmla.v4i32.v16i8", *operands, returns=total.type)
    return total
