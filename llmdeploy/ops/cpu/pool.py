"""Worker threads that spin between the kernels of a step and sleep between steps.

Each thread is dealt a run of neighbouring tasks, so that its memory reads stay sequential, and
steals from the others when done. The caller works too and never waits for a thread to start: a
worker that is asleep, or has lost its core, costs only its share of the speed.

Steps repeat, so a worker remembers which weights followed which, and fetches them while it waits.
"""

from __future__ import annotations

import ctypes
import os
import threading
from dataclasses import dataclass

from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.code import I8, I32, I64, LINE_BYTES, Function, Operand, Value, Variable
from llmdeploy.ops.cpu.isa import InstructionSet

MAX_THREADS = 256
_SPINS_BEFORE_YIELD = 256
_FETCHED_AHEAD, _FETCHED_AT_ONCE, _MEMORY_BITS = 512 << 10, 512, 13
_WAITS_BEFORE_SLEEP = 4000  # a millisecond or two, which bridges the host's work between steps

# The board is a row of 128-byte cells, so that no two share a prefetched pair of cache lines.
_CELL = 128
_LOCK, _DONE, _JOB, _SEATS = (_CELL * i for i in range(4))
_TASK, _CONTEXT, _THREADS = (_JOB + 8 * i for i in range(3))
_LEFT, _END, _ASLEEP, _ALARM = (8 * i for i in range(4))  # within a thread's seat


@dataclass(frozen=True)
class Pool(jit.Unit):
    def run(self, f: Function, task: str, context: Value, count: Operand, threads: Operand) -> None:
        """Emits a call of task(context, i) for every i below `count`."""
        f.call(self.symbol, f.address_of(task), context, count, threads)

    def start(self, threads: int) -> None:
        """Makes sure that there are workers for a job of so many threads."""
        work = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(jit.address(self, "_work"))
        with _starting:
            for seat in range(_seats.get(self, 1), threads):
                name = f"llmdeploy-kernels-{seat}"
                threading.Thread(None, work, name, (seat, *os.pipe()), daemon=True).start()
                _seats[self] = seat + 1

    def emit(self, module: ir.Module) -> None:
        kind = ir.ArrayType(I8, _SEATS + _CELL * MAX_THREADS)
        board = ir.GlobalVariable(module, kind, "board")
        board.initializer, board.align, board.linkage = kind(None), _CELL, "internal"
        self._emit_drain(Function(module, f"{self.symbol}_drain", 1))
        self._emit_run(Function(module, self.symbol, 4))
        self._emit_work(Function(module, f"{self.symbol}_work", 3))

    def _emit_drain(self, f: Function) -> None:
        """Runs tasks until none is left. A job cannot end while we hold one of its tasks.

        Returns what the first task did.
        """
        (me,), board, done = f.args, f.address_of("board"), f.variable(I64)
        threads, first = _read(board + _THREADS), f.variable(I64)
        with f.loop(threads) as offset:
            seat = board + _SEATS + (me + offset) % threads * _CELL
            with f.repeat_while(lambda: _read(seat + _LEFT) > 0):
                left = _update("sub", seat + _LEFT, 1)
                with f.when(left > 0):
                    task = f.load(seat + _END) - left
                    result = f.call_at(f.load(board + _TASK), f.load(board + _CONTEXT), task)
                    first.set((done.get() > 0).choose(first.get(), result))
                    done.add(1)
        with f.when(done.get() > 0):
            _update("add", board + _DONE, done.get())
        f.finish(first.get())

    def _emit_run(self, f: Function) -> None:
        (task, context, count, threads), board = f.args, f.address_of("board")
        threads = threads.at_most(count)
        with f.when(threads <= 1):
            with f.loop(count) as i:
                f.call_at(task, context, i)
            f.finish()
        with f.repeat_while(lambda: _update("xchg", board + _LOCK, 1) > 0):
            f.call("sched_yield", returns=I32)
        for cell, value in ((_DONE, 0), (_TASK, task), (_CONTEXT, context), (_THREADS, threads)):
            _write(board + cell, value)
        with f.loop(threads) as thread:
            seat = board + _SEATS + thread * _CELL
            end = count * (thread + 1) // threads
            f.store(seat + _END, end)
            _write(seat + _LEFT, end - count * thread // threads)
            with f.when(_read(seat + _ASLEEP) > 0):
                _write(seat + _ASLEEP, 0)
                f.call("write", f.load(seat + _ALARM), seat, 1)
        f.call(f"{self.symbol}_drain", 0)
        waits = f.variable(I64)
        with f.repeat_while(lambda: _read(board + _DONE) < count):
            _wait(f, self.isa, waits.get())
            waits.add(1)
        _write(board + _LOCK, 0)
        f.finish()

    def _emit_work(self, f: Function) -> None:
        me, bed, alarm = f.args
        seat, waits = f.address_of("board") + _SEATS + me * _CELL, f.variable(I64)
        f.store(seat + _ALARM, alarm)
        successors = f.call("calloc", 1 << _MEMORY_BITS, 8)
        latest, cursor, end = Variable(successors), f.variable(I64), f.variable(I64)
        with f.repeat_while(lambda: me > 0):
            with f.when(_read(seat + _LEFT) > 0):
                weights = f.call(f"{self.symbol}_drain", me)
                waits.set(f.integer(0))
                with f.when(weights.differs(0)):
                    f.store(latest.get(), weights)
                    latest.set(
                        successors + 8 * (weights * -0x61C8864680B583EB >> 64 - _MEMORY_BITS)
                    )
                    cursor.set(f.load(latest.get()))
                    end.set(cursor.get() + cursor.get().at_most(_FETCHED_AHEAD))
            with f.repeat_while(lambda: (cursor.get() < end.get()) & (_read(seat + _LEFT) <= 0)):
                for line in range(0, _FETCHED_AT_ONCE, LINE_BYTES):
                    f.prefetch(cursor.get() + line, soon=False)
                cursor.add(_FETCHED_AT_ONCE)
            _wait(f, self.isa, waits.get())
            waits.add(1)
            with f.when(waits.get() > _WAITS_BEFORE_SLEEP):
                # An alarm missed just here costs one job: the next one rings again.
                _write(seat + _ASLEEP, 1)
                f.call("read", bed, f.stack(1), 1)
                waits.set(f.integer(0))
        f.finish()


_starting = threading.Lock()
_seats: dict[Pool, int] = {}


def _wait(f: Function, isa: InstructionSet, waits: Value) -> None:
    isa.pause(f)
    with f.when(waits > _SPINS_BEFORE_YIELD):
        f.call("sched_yield", returns=I32)


def _read(address: Value) -> Value:
    f = address.f
    return Value(f, f.builder.load_atomic(f.pointer(address, I64), "acquire", 8))


def _write(address: Value, value: Operand) -> None:
    f = address.f
    f.builder.store_atomic(f.integer(value).ir, f.pointer(address, I64), "release", 8)


def _update(operation: str, address: Value, value: Operand) -> Value:
    f = address.f
    pointer = f.pointer(address, I64)
    return Value(f, f.builder.atomic_rmw(operation, pointer, f.integer(value).ir, "acq_rel"))
