"""The thread pool: workers that spin between the kernels of a step, and sleep between steps.

A *job* is one parallel loop, and a *task* is one turn of it. Each thread gets a range of
neighbouring tasks, so that its memory reads stay sequential, and steals from the others when it is
done. The caller works too, as thread 0.

The barrier at a job's end counts finished tasks, not threads. So the caller never waits for a
worker to start, and one that is asleep or has lost its core costs only its share of the speed.

Steps repeat, so a worker remembers which weights followed which, and prefetches them as it waits.
"""

import ctypes
import os
import threading
from dataclasses import dataclass

from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.codegen import I8, I32, I64, I64_BYTES, Function, Operand, Value, Variable
from llmdeploy.ops.cpu.isa import InstructionSet
from llmdeploy.ops.cpu.sizes import LINE_BYTES

MAX_THREADS = 256
_SPINS_BEFORE_YIELD = 256
_SPINS_BEFORE_SLEEP = 4000  # a millisecond or two, which bridges the host's work between steps

_PREFETCH_BYTES = 512 << 10  # of the next job's weights, at most
_PREFETCH_BYTES_PER_POLL = 512  # between two looks for a new job
_SUCCESSOR_TABLE_BITS = 13
_FIBONACCI_HASH = -0x61C8864680B583EB  # 2^64 over the golden ratio, as an int64

# The threads share one global array of int64 fields. Fields that different threads write lie in
# different cells, so that no two share a pair of cache lines, which processors fetch together.
_STATE = "pool_state"
_CELL_BYTES = 2 * LINE_BYTES
_LOCK = 0  # is held by the caller whose job is running
_TASKS_DONE = _CELL_BYTES
_TASK_FUNCTION = 2 * _CELL_BYTES
_TASK_CONTEXT = _TASK_FUNCTION + I64_BYTES
_NUM_THREADS = _TASK_FUNCTION + 2 * I64_BYTES
_QUEUES = 3 * _CELL_BYTES  # from here on, each thread has a cell with the next four fields
_TASKS_LEFT = 0  # its tasks run from _END_TASK - _TASKS_LEFT up to _END_TASK
_END_TASK = I64_BYTES
_IS_ASLEEP = 2 * I64_BYTES
_WAKE_FD = 3 * I64_BYTES  # the end of a pipe to write to, which wakes the thread

_start_lock = threading.Lock()
_threads_started: dict[ThreadPool, int] = {}  # the caller's thread included


@dataclass(frozen=True)
class ThreadPool(jit.Unit):
    def emit_job(
        self,
        fn: Function,
        task_symbol: str,
        *,
        context: Value,
        num_tasks: Operand,
        num_threads: Operand,
    ) -> None:
        """Emits a call that runs the function `task_symbol(context, i)` for each task i."""
        fn.call(self.symbol, fn.address_of(task_symbol), context, num_tasks, num_threads)

    def start_workers(self, num_threads: int) -> None:
        """Makes sure that there are enough workers for a job of so many threads."""
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)
        worker_loop = signature(jit.address(self, "_worker"))
        with _start_lock:
            for thread in range(_threads_started.get(self, 1), num_threads):
                threading.Thread(
                    target=worker_loop,
                    name=f"llmdeploy-kernels-{thread}",
                    args=(thread, *os.pipe()),
                    daemon=True,
                ).start()
                _threads_started[self] = thread + 1

    def emit(self, module: ir.Module) -> None:
        state_type = ir.ArrayType(I8, _QUEUES + _CELL_BYTES * MAX_THREADS)
        state = ir.GlobalVariable(module, state_type, _STATE)
        state.initializer = state_type(None)
        state.align = _CELL_BYTES
        state.linkage = "internal"
        self._emit_run_tasks(Function(module, self._run_tasks_symbol, arity=1))
        self._emit_run_job(Function(module, self.symbol, arity=4))
        self._emit_worker(Function(module, f"{self.symbol}_worker", arity=3))

    @property
    def _run_tasks_symbol(self) -> str:
        return f"{self.symbol}_run_tasks"

    def _emit_run_tasks(self, fn: Function) -> None:
        """Runs a thread's own tasks, then steals until none is left. Returns the first's result.

        A job cannot end while a thread holds one of its tasks, so the job's fields are safe to read
        once a task is claimed.
        """
        (thread,) = fn.args
        state = fn.address_of(_STATE)
        num_done = fn.variable(I64)
        num_threads = _atomic_load(state + _NUM_THREADS)
        first_result = fn.variable(I64)
        with fn.loop(num_threads) as distance:
            queue = state + _QUEUES + (thread + distance) % num_threads * _CELL_BYTES
            with fn.loop_while(lambda: _atomic_load(queue + _TASKS_LEFT) > 0):
                tasks_left = _atomic_update("sub", queue + _TASKS_LEFT, 1)
                with fn.when(tasks_left > 0):  # otherwise another thread was quicker
                    task = fn.load(queue + _END_TASK) - tasks_left
                    task_function = fn.load(state + _TASK_FUNCTION)
                    result = fn.call_indirect(task_function, fn.load(state + _TASK_CONTEXT), task)
                    first_result.set((num_done.get() > 0).select(first_result.get(), result))
                    num_done.add(1)
        with fn.when(num_done.get() > 0):
            _atomic_update("add", state + _TASKS_DONE, num_done.get())
        fn.finish(first_result.get())

    def _emit_run_job(self, fn: Function) -> None:
        """The caller's part: hands out the tasks, works on them, and waits until all are done."""
        task_function, context, num_tasks, num_threads = fn.args
        state = fn.address_of(_STATE)
        num_threads = num_threads.at_most(num_tasks)
        with fn.when(num_threads <= 1):
            with fn.loop(num_tasks) as task:
                fn.call_indirect(task_function, context, task)
            fn.finish()
        with fn.loop_while(lambda: _atomic_update("xchg", state + _LOCK, 1) > 0):
            fn.call("sched_yield", returns=I32)
        _atomic_store(state + _TASKS_DONE, 0)
        _atomic_store(state + _TASK_FUNCTION, task_function)
        _atomic_store(state + _TASK_CONTEXT, context)
        _atomic_store(state + _NUM_THREADS, num_threads)
        with fn.loop(num_threads) as thread:
            queue = state + _QUEUES + thread * _CELL_BYTES
            end_task = num_tasks * (thread + 1) // num_threads
            fn.store(queue + _END_TASK, end_task)
            _atomic_store(queue + _TASKS_LEFT, end_task - num_tasks * thread // num_threads)
            with fn.when(_atomic_load(queue + _IS_ASLEEP) > 0):
                _atomic_store(queue + _IS_ASLEEP, 0)
                fn.call("write", fn.load(queue + _WAKE_FD), queue, 1)  # any byte will do
        fn.call(self._run_tasks_symbol, 0)
        spins = fn.variable(I64)
        with fn.loop_while(lambda: _atomic_load(state + _TASKS_DONE) < num_tasks):
            _spin_once(fn, self.isa, spins.get())
            spins.add(1)
        _atomic_store(state + _LOCK, 0)
        fn.finish()

    def _emit_worker(self, fn: Function) -> None:
        """A worker's endless loop: it runs tasks, prefetches, spins, and at last sleeps."""
        thread, sleep_fd, wake_fd = fn.args
        queue = fn.address_of(_STATE) + _QUEUES + thread * _CELL_BYTES
        spins = fn.variable(I64)
        fn.store(queue + _WAKE_FD, wake_fd)
        prefetcher = _Prefetcher(fn)
        with fn.loop_while(lambda: thread > 0):  # always true
            with fn.when(_atomic_load(queue + _TASKS_LEFT) > 0):
                weights = fn.call(self._run_tasks_symbol, thread)
                spins.set(fn.integer(0))
                with fn.when(weights.not_equals(0)):
                    prefetcher.predict_after(weights)
            prefetcher.prefetch_while_idle(queue)
            _spin_once(fn, self.isa, spins.get())
            spins.add(1)
            with fn.when(spins.get() > _SPINS_BEFORE_SLEEP):
                # A job that starts just here does not wake this worker, but the next one does.
                _atomic_store(queue + _IS_ASLEEP, 1)
                fn.call("read", sleep_fd, fn.stack(1), 1)
                spins.set(fn.integer(0))
        fn.finish()


class _Prefetcher:
    """A worker's hash table from the address of some weights to that of the next ones it read."""

    def __init__(self, fn: Function) -> None:
        self._fn = fn
        self._successors = fn.call("calloc", 1 << _SUCCESSOR_TABLE_BITS, I64_BYTES)
        self._latest_entry = Variable(self._successors)
        self._cursor = fn.variable(I64)
        self._end = fn.variable(I64)

    def predict_after(self, weights: Value) -> None:
        """Records that these weights were just read, and aims at what followed them last time."""
        fn = self._fn
        fn.store(self._latest_entry.get(), weights)
        index = (weights * _FIBONACCI_HASH) >> (64 - _SUCCESSOR_TABLE_BITS)
        self._latest_entry.set(self._successors + I64_BYTES * index)
        self._cursor.set(fn.load(self._latest_entry.get()))
        # An empty entry holds 0, which makes the range empty.
        self._end.set(self._cursor.get() + self._cursor.get().at_most(_PREFETCH_BYTES))

    def prefetch_while_idle(self, queue: Value) -> None:
        def should_continue() -> Value:
            has_more = self._cursor.get() < self._end.get()
            return has_more & (_atomic_load(queue + _TASKS_LEFT) <= 0)

        with self._fn.loop_while(should_continue):
            for line in range(0, _PREFETCH_BYTES_PER_POLL, LINE_BYTES):
                self._fn.prefetch(self._cursor.get() + line, into_l1=False)
            self._cursor.add(_PREFETCH_BYTES_PER_POLL)


def _spin_once(fn: Function, isa: InstructionSet, spins: Value) -> None:
    isa.pause(fn)
    with fn.when(spins > _SPINS_BEFORE_YIELD):
        fn.call("sched_yield", returns=I32)


def _atomic_load(address: Value) -> Value:
    fn = address.fn
    return Value(fn, fn.builder.load_atomic(fn.pointer(address, I64), "acquire", align=I64_BYTES))


def _atomic_store(address: Value, value: Operand) -> None:
    fn = address.fn
    pointer = fn.pointer(address, I64)
    fn.builder.store_atomic(fn.integer(value).ir, pointer, "release", align=I64_BYTES)


def _atomic_update(operation: str, address: Value, value: Operand) -> Value:
    """Applies one of LLVM's `atomicrmw` operations, and returns what the field held before."""
    fn = address.fn
    pointer = fn.pointer(address, I64)
    return Value(fn, fn.builder.atomic_rmw(operation, pointer, fn.integer(value).ir, "acq_rel"))
