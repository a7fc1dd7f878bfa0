"""The jobs of a worker that has the card: to check a call, or to time it.

Workers trace and compile at the same time, and take turns on the card.
"""

import faulthandler
import hashlib
import math
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from filelock import FileLock

from llmdeploy.errors import LlmdeployError
from llmdeploy.plans.model_plan import Kernels
from llmdeploy.runner.kernel_check.call_summary import summarize
from llmdeploy.runner.kernel_check.op_call import OpCall, arrays_in, total_bytes
from llmdeploy.runner.kernel_check.random_inputs import RandomInputs
from llmdeploy.runner.kernel_check.shrinking import with_state_for
from llmdeploy.runner.kernel_check.synthetic_batch import SyntheticBatch
from llmdeploy.runner.kernel_check.trials import (
    TOLERANCE,
    make_trials,
    put_on,
    relative_error,
    specs_on,
)
from llmdeploy.runner.kernels import ops_for
from llmdeploy.storage import cache_dir
from llmdeploy.tune.roofline import minimum_work
from pallas_kernels.gpu_sizes import DECODE_TOKENS

_L2_FLUSH_BYTES = 192 << 20  # more than any card's L2 cache holds
# How often a chain repeats its call.
_DECODE_CHAIN_LENGTH = 32
_PREFILL_CHAIN_LENGTH = 4
_EMULATED_CHAIN_LENGTH = 2
_ROUNDS = 5  # the best one counts, because another worker's compiler may be using the card too
_RUNS_PER_ROUND = 4
_HANG_SECONDS = 30  # a worker that has the card for longer is taken to hang


@dataclass(frozen=True)
class Timing:
    program_digest: str  # it is equal for settings that lower to the same program
    seconds: float | None  # of one call; None if that program had been timed already


def check_call(kernels: Kernels, call: OpCall) -> str | None:
    """Returns what is wrong with the call's result, if anything is."""
    device = _device(kernels)
    for trial in make_trials(kernels, call):
        compiled = trial.compile(device)
        with _exclusive_gpu(kernels):
            if problem := trial.find_problem(compiled, device):
                return problem
    return None


def time_call(kernels: Kernels, call: OpCall, timed_programs: Collection[str]) -> Timing:
    """Times the call, unless the digest of its program is among `timed_programs`."""
    chain = CallChain(kernels, call)
    device = _device(kernels)
    lowered = chain.trace(device).lower()
    program = f"{lowered.as_text()} {summarize(kernels, call).launches}"
    digest = hashlib.sha256(program.encode()).hexdigest()
    if digest in timed_programs:
        return Timing(digest, seconds=None)

    compiled = lowered.compile()
    inputs = chain.make_inputs()
    rounds = _ROUNDS if kernels.on_gpu else 1
    runs = _RUNS_PER_ROUND if kernels.on_gpu else 1
    best_seconds = math.inf
    with _exclusive_gpu(kernels):
        shared, copies = put_on(device, inputs)
        shared = _arrays_by_argument(shared)
        copies = [arrays_in(copy) for copy in copies]
        results, states = compiled(shared, copies)
        first_result = np.array(results[0], np.float32)[: chain.num_live_tokens]
        for _ in range(rounds):
            jax.block_until_ready(results)
            start = time.perf_counter()
            for _ in range(runs):  # the host queues one run while the card is busy with another
                results, states = compiled(shared, states or copies)
            jax.block_until_ready(results)
            best_seconds = min(best_seconds, time.perf_counter() - start)
        last_result = np.array(results[0], np.float32)[: chain.num_live_tokens]

    # Only a recurrent state gives each run another input. The test is false for NaN too.
    is_repeatable = call.state_name != "states"
    if is_repeatable and not relative_error(last_result, first_result) <= TOLERANCE:
        raise LlmdeployError("its result changes from run to run")
    return Timing(digest, seconds=best_seconds / runs / chain.length)


class CallChain:
    """Repeats a call in one program, each time waiting for the one before, as in a step.

    The repeats rotate through copies of the largest argument, so that it does not stay in L2.
    """

    def __init__(self, kernels: Kernels, call: OpCall) -> None:
        self._ops = ops_for(kernels)
        self.num_live_tokens = call.num_tokens
        if call.state_name:
            batch = SyntheticBatch.for_timing(call)
            call = with_state_for(call, batch)
            self.num_live_tokens = batch.num_tokens
        self.call = call

        if not kernels.on_gpu:
            self.length = _EMULATED_CHAIN_LENGTH
        elif call.num_tokens <= DECODE_TOKENS:
            self.length = _DECODE_CHAIN_LENGTH
        else:
            self.length = _PREFILL_CHAIN_LENGTH

        arguments = call.arguments
        if "routing" in arguments:  # experts are too large to copy, so each repeat chooses others
            self.copied_name = "routing"
            self._num_copies = self.length
        else:
            candidates = sorted(arguments.keys() - {call.input_name})
            largest = max(candidates, key=lambda name: total_bytes(arguments[name]))
            self.copied_name = call.state_name or largest
            copies_to_flush = math.ceil(_L2_FLUSH_BYTES / minimum_work(call).bytes)
            self._num_copies = min(self.length, copies_to_flush)

    def make_inputs(self) -> tuple[dict[str, Any], list[Any]]:
        """Returns the arguments that all repeats share, and the copies of the other one."""
        inputs = RandomInputs(self.call, for_timing=True)
        shared = inputs.initial_arguments | inputs.step_arguments(0)
        copies = [shared.pop(self.copied_name)] * self._num_copies
        if self.copied_name == "routing":
            rng = np.random.default_rng(0)
            copies = [replace(copy, scores=rng.permuted(copy.scores, axis=1)) for copy in copies]
        return shared, copies

    def trace(self, device: jax.Device) -> Any:
        """Traces the program, which takes the arrays of `make_inputs`.

        It returns each repeat's result, and the updated copies if they are a cache or a state.
        """
        call = self.call
        run_once = jax.jit(lambda arrays: jax.tree.leaves(call(self._ops, arrays)))

        def run(shared: dict[str, Any], copies: list[Any]) -> tuple[list[Any], list[Any]]:
            x = shared[call.input_name]
            results: list[Any] = []
            for repeat in range(self.length):
                if results:  # the barrier makes this input depend on the result before
                    x, results[-1] = jax.lax.optimization_barrier((x, results[-1]))
                copy_index = repeat % len(copies)
                arguments = shared | {call.input_name: x, self.copied_name: copies[copy_index]}
                result, *state = run_once(jax.tree.leaves(arguments))
                results.append(result)
                if state:
                    copies[copy_index] = state
            return results, copies if call.state_name else []

        shared = _arrays_by_argument(specs_on(device, call.arguments))
        copies = [shared.pop(self.copied_name)] * self._num_copies
        donated = (1,) if call.state_name else ()
        jitted = jax.jit(run, donate_argnums=donated, compiler_options=self._ops.compiler_options)
        return jitted.trace(shared, copies)


def _arrays_by_argument(arguments: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: arrays_in(argument) for name, argument in arguments.items()}


def _device(kernels: Kernels) -> jax.Device:
    return jax.devices(kernels.backend if kernels.on_gpu else "cpu")[0]


@contextmanager
def _exclusive_gpu(kernels: Kernels) -> Iterator[None]:
    """Keeps other workers off the card. If a kernel hangs, this process ends, which frees it."""
    with FileLock(cache_dir("checks") / "card.lock").acquire(poll_interval=0.005):
        if kernels.on_gpu:
            faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
