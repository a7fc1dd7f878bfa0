"""The machine code behind `BitMoves`: one table-driven loop, compiled for this processor.

It works on 16 records at once, one in each vector lane. It transposes their words into vectors,
builds each output word from rotated and masked input words, and transposes the results back.
A call runs on the caller's thread and releases the GIL, so several threads can repack at once.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import llvmlite.binding as llvm
from llvmlite import ir

LANES = 16
_I8 = ir.IntType(8)
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_POINTER = ir.PointerType()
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
_TABLE_COLUMNS = 3  # of `moves` and of `outputs`
_compile_lock = threading.Lock()


def move_bits(**arguments: int) -> None:
    """Runs the loop on the addresses and counts in `_ARGUMENTS`. It reads whole 64-byte chunks."""
    with _compile_lock:
        function = _compile()
    function(*(arguments[name] for name in _ARGUMENTS))


@cache
def _compile() -> Callable[..., None]:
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
    """Builds the LLVM module that defines `move_bits`."""

    def __init__(self) -> None:
        self.module = ir.Module()
        function = self._declare("move_bits", ir.VoidType(), *_ARGUMENTS.values())
        self._args = dict(zip(_ARGUMENTS, function.args, strict=True))
        self._builder = builder = ir.IRBuilder(function.append_basic_block())
        self._input_words = builder.alloca(_VECTOR, builder.mul(self._args["chunks"], _I64(LANES)))
        self._output_words = builder.alloca(_VECTOR, _I64(LANES))
        last = builder.sub(self._args["records"], _I64(1))
        with self._loop(_I64(0), self._args["records"], step=LANES) as first_record:
            # Lanes past the end repeat the last record.
            indices = [builder.add(first_record, _I64(lane)) for lane in range(LANES)]
            records = [builder.select(builder.icmp_signed("<", i, last), i, last) for i in indices]
            self._read_input_words(records)
            with self._loop(_I64(0), self._args["words"], step=LANES) as first_word:
                with self._loop(_I64(0), _I64(LANES)) as i:
                    word = self._build_output_word(builder.add(first_word, i))
                    builder.store(word, builder.gep(self._output_words, [i]))
                self._write_output_words(records, first_word)
        builder.ret_void()

    def _read_input_words(self, records: list[ir.Value]) -> None:
        """Fills `_input_words` so that vector i holds word i of each of the 16 records."""
        builder = self._builder
        starts = [builder.load(self._element("record_starts", _I64, i), typ=_I64) for i in records]
        with self._loop(_I64(0), self._args["chunks"]) as chunk:
            offset = builder.load(self._element("chunk_starts", _I64, chunk), typ=_I64)
            pointers = [self._element("source", _I8, builder.add(x, offset)) for x in starts]
            chunks = [builder.load(pointer, typ=_VECTOR, align=1) for pointer in pointers]
            for i, vector in enumerate(self._transpose(chunks)):
                index = builder.add(builder.mul(chunk, _I64(LANES)), _I64(i))
                builder.store(vector, builder.gep(self._input_words, [index]))

    def _build_output_word(self, word: ir.Value) -> ir.Value:
        """The XOR of a word's moves and its flipped bits, for each of the 16 records."""
        builder = self._builder
        funnel_shift = self._declare("llvm.fshl.v16i32", _VECTOR, _VECTOR, _VECTOR, _VECTOR)
        first_move, end_move, flipped = self._load_row("outputs", word)
        initial = self._splat(flipped)
        entry_block = builder.block
        with self._loop(builder.zext(first_move, _I64), builder.zext(end_move, _I64)) as move:
            partial = builder.phi(_VECTOR)
            input_word, rotation, mask = self._load_row("moves", move)
            value = builder.load(builder.gep(self._input_words, [builder.zext(input_word, _I64)]))
            rotated = builder.call(funnel_shift, [value, value, self._splat(rotation)])
            result = builder.xor(partial, builder.and_(rotated, self._splat(mask)))
            partial.add_incoming(initial, entry_block)
            partial.add_incoming(result, builder.block)
        return result

    def _write_output_words(self, records: list[ir.Value], first_word: ir.Value) -> None:
        """Stores up to 16 words of each record, and none past the record's end."""
        builder = self._builder
        words = self._args["words"]
        remaining = self._splat(builder.trunc(builder.sub(words, first_word), _I32))
        mask = builder.icmp_signed("<", _VECTOR(list(range(LANES))), remaining)
        masked_store = self._declare(
            "llvm.masked.store.v16i32.p0", ir.VoidType(), _VECTOR, _POINTER, _I32, mask.type
        )
        vectors = [builder.load(builder.gep(self._output_words, [_I64(i)])) for i in range(LANES)]
        alignment = _I32(4)
        for record, vector in zip(records, self._transpose(vectors), strict=True):
            index = builder.add(builder.mul(record, words), first_word)
            builder.call(masked_store, [vector, self._element("out", _I32, index), alignment, mask])

    def _transpose(self, vectors: list[ir.Value]) -> list[ir.Value]:
        """Four rounds of interleaving the first eight vectors with the last eight transpose 16."""
        half = LANES // 2
        shuffles = [
            _VECTOR([start + i // 2 + i % 2 * LANES for i in range(LANES)]) for start in (0, half)
        ]
        for _ in range(4):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [
                self._builder.shuffle_vector(first, second, shuffle)
                for first, second in pairs
                for shuffle in shuffles
            ]
        return vectors

    @contextmanager
    def _loop(self, start: ir.Value, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
        """Emits a counted loop whose body runs at least once."""
        builder = self._builder
        entry_block = builder.block
        body = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        index = builder.phi(_I64)
        yield index
        next_index = builder.add(index, _I64(step))
        exit_block = builder.append_basic_block()
        index.add_incoming(start, entry_block)
        index.add_incoming(next_index, builder.block)
        builder.cbranch(builder.icmp_signed("<", next_index, stop), body, exit_block)
        builder.position_at_end(exit_block)

    def _element(self, array: str, element_type: ir.Type, index: ir.Value) -> ir.Value:
        """A pointer to an element of the argument named `array`."""
        return self._builder.gep(self._args[array], [index], source_etype=element_type)

    def _load_row(self, table: str, row: ir.Value) -> list[ir.Value]:
        builder = self._builder
        first = builder.mul(row, _I64(_TABLE_COLUMNS))
        pointers = [
            self._element(table, _I32, builder.add(first, _I64(i))) for i in range(_TABLE_COLUMNS)
        ]
        return [builder.load(pointer, typ=_I32) for pointer in pointers]

    def _splat(self, value: ir.Value) -> ir.Value:
        in_first_lane = self._builder.insert_element(_VECTOR(None), value, _I32(0))
        return self._builder.shuffle_vector(in_first_lane, in_first_lane, _VECTOR(None))

    def _declare(self, name: str, result: ir.Type, *arguments: ir.Type) -> ir.Function:
        return ir.Function(self.module, ir.FunctionType(result, arguments), name)
