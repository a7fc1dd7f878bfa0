"""The machine code behind `BitMoves`: one table-driven loop, compiled for this processor.

It works on 16 records at once, one in each vector lane. It transposes their words into vectors,
builds each output word from rotated and masked input words, and transposes the results back.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import llvmlite.binding as llvm
from llvmlite import ir

LANES = 16
_I32, _I64, _POINTER = ir.IntType(32), ir.IntType(64), ir.PointerType()
_VECTOR = ir.VectorType(_I32, LANES)
_ARGUMENTS = {
    "source": _POINTER,
    "record_starts": _POINTER,  # int64 [records]: byte offsets into the source
    "records": _I64,
    "chunk_starts": _POINTER,  # int64 [chunks]: where in a record each 16 input words begin
    "chunks": _I64,
    "moves": _POINTER,  # uint32 [moves, 3]: input word, left rotation, mask
    "outputs": _POINTER,  # uint32 [words padded to 16, 3]: first move, end of moves, flipped bits
    "words": _I64,
    "out": _POINTER,  # uint32 [records, words]
}
_compiling = threading.Lock()


def move_bits(**arguments: int) -> None:
    """Takes addresses and counts, and releases the GIL. It reads whole chunks of 64 bytes."""
    with _compiling:
        function = _compiled()
    function(*(arguments[name] for name in _ARGUMENTS))


@cache
def _compiled() -> Callable[..., None]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
    )
    module = llvm.parse_assembly(str(_Emitter().module))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    address = engine.get_function_address("move_bits")
    engine.detach()  # the code lives as long as the process
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(_ARGUMENTS))
    return signature(address)


class _Emitter:
    def __init__(self) -> None:
        self.module = ir.Module()
        function = self._function("move_bits", ir.VoidType(), *_ARGUMENTS.values())
        self.args = dict(zip(_ARGUMENTS, function.args, strict=True))
        self.b = b = ir.IRBuilder(function.append_basic_block())
        self.inputs = b.alloca(_VECTOR, b.mul(self.args["chunks"], _I64(LANES)))
        self.results = b.alloca(_VECTOR, _I64(LANES))
        last = b.sub(self.args["records"], _I64(1))
        with self._loop(_I64(0), self.args["records"], step=LANES) as first:
            # Lanes past the end repeat the last record.
            numbers = [b.add(first, _I64(lane)) for lane in range(LANES)]
            records = [b.select(b.icmp_signed("<", n, last), n, last) for n in numbers]
            self._read(records)
            with self._loop(_I64(0), self.args["words"], step=LANES) as word:
                with self._loop(_I64(0), _I64(LANES)) as i:
                    b.store(self._output_word(b.add(word, i)), b.gep(self.results, [i]))
                self._write(records, word)
        b.ret_void()

    def _read(self, records: list[ir.Value]) -> None:
        b = self.b
        starts = [b.load(self._at("record_starts", _I64, n), typ=_I64) for n in records]
        with self._loop(_I64(0), self.args["chunks"]) as chunk:
            offset = b.load(self._at("chunk_starts", _I64, chunk), typ=_I64)
            places = [self._at("source", ir.IntType(8), b.add(s, offset)) for s in starts]
            vectors = self._transposed([b.load(p, typ=_VECTOR, align=1) for p in places])
            for i, vector in enumerate(vectors):
                b.store(vector, b.gep(self.inputs, [b.add(b.mul(chunk, _I64(LANES)), _I64(i))]))

    def _output_word(self, word: ir.Value) -> ir.Value:
        b = self.b
        rotate = self._function("llvm.fshl.v16i32", _VECTOR, _VECTOR, _VECTOR, _VECTOR)
        first, end, flipped = self._row("outputs", word)
        initial, before = self._splat(flipped), b.block
        with self._loop(b.zext(first, _I64), b.zext(end, _I64)) as move:
            so_far = b.phi(_VECTOR)
            origin, rotation, mask = self._row("moves", move)
            value = b.load(b.gep(self.inputs, [b.zext(origin, _I64)]))
            rotated = b.call(rotate, [value, value, self._splat(rotation)])
            result = b.xor(so_far, b.and_(rotated, self._splat(mask)))
            so_far.add_incoming(initial, before)
            so_far.add_incoming(result, b.block)
        return result

    def _write(self, records: list[ir.Value], word: ir.Value) -> None:
        b, words = self.b, self.args["words"]
        left = self._splat(b.trunc(b.sub(words, word), _I32))
        wanted = b.icmp_signed("<", _VECTOR(list(range(LANES))), left)
        store = self._function(
            "llvm.masked.store.v16i32.p0", ir.VoidType(), _VECTOR, _POINTER, _I32, wanted.type
        )
        vectors = [b.load(b.gep(self.results, [_I64(i)])) for i in range(LANES)]
        for record, vector in zip(records, self._transposed(vectors), strict=True):
            place = self._at("out", _I32, b.add(b.mul(record, words), word))
            b.call(store, [vector, place, _I32(4), wanted])

    def _transposed(self, vectors: list[ir.Value]) -> list[ir.Value]:
        """Four rounds of interleaving the first eight vectors with the last eight."""
        half = LANES // 2
        orders = [
            _VECTOR([start + i // 2 + i % 2 * LANES for i in range(LANES)]) for start in (0, half)
        ]
        for _ in range(4):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [self.b.shuffle_vector(x, y, order) for x, y in pairs for order in orders]
        return vectors

    @contextmanager
    def _loop(self, start: ir.Value, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
        """The body runs at least once."""
        b = self.b
        before, body = b.block, b.append_basic_block()
        b.branch(body)
        b.position_at_end(body)
        index = b.phi(_I64)
        yield index
        following, after = b.add(index, _I64(step)), b.append_basic_block()
        index.add_incoming(start, before)
        index.add_incoming(following, b.block)
        b.cbranch(b.icmp_signed("<", following, stop), body, after)
        b.position_at_end(after)

    def _at(self, array: str, element: ir.Type, index: ir.Value) -> ir.Value:
        return self.b.gep(self.args[array], [index], source_etype=element)

    def _row(self, table: str, row: ir.Value) -> list[ir.Value]:
        first = self.b.mul(row, _I64(3))
        places = [self._at(table, _I32, self.b.add(first, _I64(i))) for i in range(3)]
        return [self.b.load(place, typ=_I32) for place in places]

    def _splat(self, value: ir.Value) -> ir.Value:
        one = self.b.insert_element(_VECTOR(None), value, _I32(0))
        return self.b.shuffle_vector(one, one, _VECTOR(None))

    def _function(self, name: str, result: ir.Type, *arguments: ir.Type) -> ir.Function:
        return ir.Function(self.module, ir.FunctionType(result, arguments), name)
