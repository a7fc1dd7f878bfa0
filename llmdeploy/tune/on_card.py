"""What a worker with the card does: it checks a call, or times it.

Workers trace and compile at the same time, and take turns on the card.
"""

from __future__ import annotations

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
from llmdeploy.plans.plan import Kernels
from llmdeploy.runner.kernel_check.calls import Call, arrays_in, size_of
from llmdeploy.runner.kernel_check.outline import outline
from llmdeploy.runner.kernel_check.random_inputs import RandomInputs
from llmdeploy.runner.kernel_check.sequences import Sequences
from llmdeploy.runner.kernel_check.shrinking import with_state_for
from llmdeploy.runner.kernel_check.trials import (
    TOLERANCE,
    put_on,
    relative_error,
    shapes_on,
    trials_of,
)
from llmdeploy.runner.kernels import ops_for
from llmdeploy.storage import cache_dir
from llmdeploy.tune.work import work_of
from pallas_kernels.gpu_sizes import DECODE_TOKENS

_BYTES_PAST_L2 = 192 << 20
_DECODE_LINKS, _PREFILL_LINKS = 32, 4  # calls in a chain
_ROUNDS, _RUNS = 5, 4  # the best round counts, since a compiler may be using the card too
_LONGEST_TURN = 30  # seconds on a card, after which the kernel is taken to hang


@dataclass(frozen=True)
class Timing:
    program: str  # a digest, by which settings that change nothing are known
    seconds: float | None  # None if the program had been timed already


def check_call(kernels: Kernels, call: Call) -> str | None:
    """What is wrong with its result, if anything."""
    device = _device(kernels)
    for trial in trials_of(kernels, call):
        compiled = trial.compile(device)
        with _card_alone(kernels):
            if problem := trial.problem(compiled, device):
                return problem
    return None


def time_call(kernels: Kernels, call: Call, known_programs: Collection[str]) -> Timing:
    chain, device = Chain(kernels, call), _device(kernels)
    lowered = chain.traced(device).lower()
    text = f"{lowered.as_text()} {outline(kernels, call).launches}"
    program = hashlib.sha256(text.encode()).hexdigest()
    if program in known_programs:
        return Timing(program, None)
    compiled, inputs = lowered.compile(), chain.inputs()
    rounds, runs = (_ROUNDS, _RUNS) if kernels.on_gpu else (1, 1)
    with _card_alone(kernels):
        shared, copies = put_on(device, inputs)
        shared, copies = _arrays_of_each(shared), list(map(arrays_in, copies))
        results, states = compiled(shared, copies)
        first, best = np.array(results[0], np.float32)[: chain.live], math.inf
        for _ in range(rounds):
            jax.block_until_ready(results)
            start = time.perf_counter()
            for _ in range(runs):  # the host queues one while the card runs another
                results, states = compiled(shared, states or copies)
            jax.block_until_ready(results)
            best = min(best, time.perf_counter() - start)
        last = np.array(results[0], np.float32)[: chain.live]
    if call.state_name != "states" and not relative_error(last, first) <= TOLERANCE:
        raise LlmdeployError("its result changes from run to run")
    return Timing(program, best / runs / chain.links)


class Chain:
    """A call many times over in one graph, each waiting for the one before, as in a step.

    The links take turns with copies of the largest argument, so that L2 does not hold it.
    """

    def __init__(self, kernels: Kernels, call: Call) -> None:
        self._ops, self.live = ops_for(kernels), call.tokens
        if call.state_name:
            sequences = Sequences.timed(call)
            call, self.live = with_state_for(call, sequences), sum(sequences.counts)
        self.call, arguments = call, call.arguments
        self.links = _DECODE_LINKS if call.tokens <= DECODE_TOKENS else _PREFILL_LINKS
        self.links = self.links if kernels.on_gpu else 2
        if "routing" in arguments:  # experts are too large to copy, so each link chooses others
            self.copied, self._copies = "routing", self.links
        else:
            others = sorted(arguments.keys() - {call.input_name})
            largest = max(others, key=lambda name: size_of(arguments[name]))
            self.copied = call.state_name or largest
            self._copies = min(self.links, math.ceil(_BYTES_PAST_L2 / work_of(call).bytes))

    def inputs(self) -> tuple[dict[str, Any], list[Any]]:
        """The arguments that all links share, and the copies."""
        random = RandomInputs(self.call, timed=True)
        shared = random.constant | random.of_step(0)
        copies = [shared.pop(self.copied)] * self._copies
        if self.copied == "routing":
            rng = np.random.default_rng(0)
            copies = [replace(x, scores=rng.permuted(x.scores, axis=1)) for x in copies]
        return shared, copies

    def traced(self, device: jax.Device) -> Any:
        """It takes the arrays of `inputs`. It returns each link's result, and a state's copies."""
        call = self.call
        link = jax.jit(lambda arrays: jax.tree.leaves(call(self._ops, arrays)))

        def run(shared: dict[str, Any], copies: list[Any]) -> tuple[list[Any], list[Any]]:
            x, results = shared[call.input_name], list[Any]()
            for i in range(self.links):
                if results:
                    x, results[-1] = jax.lax.optimization_barrier((x, results[-1]))
                own = {call.input_name: x, self.copied: copies[i % len(copies)]}
                result, *state = link(jax.tree.leaves(shared | own))
                results.append(result)
                if state:
                    copies[i % len(copies)] = state
            return results, copies if call.state_name else []

        shared = _arrays_of_each(shapes_on(device, call.arguments))
        copies = [shared.pop(self.copied)] * self._copies
        donated = (1,) if call.state_name else ()
        jitted = jax.jit(run, donate_argnums=donated, compiler_options=self._ops.compiler_options)
        return jitted.trace(shared, copies)


def _arrays_of_each(arguments: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: arrays_in(value) for name, value in arguments.items()}


def _device(kernels: Kernels) -> jax.Device:
    return jax.devices(kernels.backend if kernels.on_gpu else "cpu")[0]


@contextmanager
def _card_alone(kernels: Kernels) -> Iterator[None]:
    """If a kernel hangs, this process ends, which frees the card for the others."""
    with FileLock(cache_dir("checks") / "card.lock").acquire(poll_interval=0.005):
        if kernels.on_gpu:
            faulthandler.dump_traceback_later(_LONGEST_TURN, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
