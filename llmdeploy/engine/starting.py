"""From a Plan to a running engine: load, compile every step, and run each once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

import jax
from jax.errors import JaxRuntimeError

from llmdeploy.checkpoint.convert import Stored, runnable
from llmdeploy.engine import backend
from llmdeploy.engine.check.first_start import KernelCheck
from llmdeploy.engine.cluster import ClusterPeers, Peers
from llmdeploy.engine.drawing import Drawing
from llmdeploy.engine.engine import Engine
from llmdeploy.engine.pages import Copy
from llmdeploy.engine.program import Program
from llmdeploy.engine.seeing import Seeing
from llmdeploy.engine.sites import Devices, Sites
from llmdeploy.engine.weights import load_weights
from llmdeploy.errors import LlmdeployError
from llmdeploy.planner.plan import Plan
from llmdeploy.progress import log, stage
from llmdeploy.serve.listening import announce_ready
from llmdeploy.spec.machine import usable_threads
from llmdeploy.speculation.networks import OwnLayer, SmallModel
from llmdeploy.speculation.ngram import Ngram
from llmdeploy.speculation.speculator import Speculator
from llmdeploy.vision.encoder import Encoder


def start_engine(plan: Plan, devices: Devices, stored: Stored) -> Engine:
    peers = ClusterPeers(plan, 0) if plan.profile.cluster else Peers()
    with _starting(plan, devices) as pool:
        # The steps compile while the weights load.
        program = Program(Sites(plan, devices), pool, peers)
        programs = [program]
        if plan.draft:
            programs.append(Program(Sites(plan.draft, devices), pool, Peers()))
        drawing = Drawing(program.sites, pool)
        encoder = Encoder(plan.projector, devices, pool) if plan.projector else None
        with _checking_kernels(plan, programs, rank=0):
            if plan.draft:
                programs[1].set_weights(load_weights(programs[1].sites, runnable(plan.draft)))
            program.set_weights(load_weights(program.sites, stored))
        with stage("Compiling", 1) as advance:
            drafter = _drafter(plan, programs[-1], pool)
            compiling: list[Any] = [*programs, drawing]
            if isinstance(drafter, OwnLayer | SmallModel):
                compiling.append(drafter)
            if encoder:
                compiling.append(encoder)
            _wait([job for each in compiling for job in each.jobs], advance)
        for shape in plan.capacity.steps:  # a first run loads code and builds graphs
            drawing(program.forward(shape, []), [], None).block_until_ready()
        program.copy(Copy())
        peers.reassure()
        return Engine(
            programs,
            drawing,
            Speculator(plan, drafter) if drafter else None,
            Seeing(encoder) if encoder else None,
        )


def _drafter(plan: Plan, program: Program, pool: Executor) -> Ngram | OwnLayer | SmallModel | None:
    if plan.speculation in ("draft", "mtp"):
        return (SmallModel if plan.draft else OwnLayer)(program, plan.model.vocabulary, pool)
    return Ngram() if plan.speculation else None


def follow(plan: Plan, rank: int) -> None:
    """Runs this host's part of every step, until rank 0 stops."""
    devices = backend.open_devices(plan, rank)
    stored, peers = runnable(plan), ClusterPeers(plan, rank)
    with _starting(plan, devices) as pool:
        program = Program(Sites(plan, devices), pool, Peers())
        with _checking_kernels(plan, [program], rank):
            program.set_weights(load_weights(program.sites, stored))
        with stage("Compiling", 1) as advance:
            _wait(program.jobs, advance)
    log.info("Following rank 0 as rank %d, on %s", rank, backend.describe(plan, devices))
    announce_ready("")
    peers.follow(program)


@contextmanager
def _starting(plan: Plan, devices: Devices) -> Iterator[Executor]:
    """GPU steps are slow to compile. On the CPU, the memory of several at once matters more."""
    threads = usable_threads() if plan.kernels.on_gpu else 1
    pool = ThreadPoolExecutor(threads, "llmdeploy-compiler")
    try:
        yield pool
    except JaxRuntimeError as error:  # above all, a card that something else has filled
        raise LlmdeployError(
            f"cannot start on {backend.describe(plan, devices)}: {error}"
        ) from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for the compiler


@contextmanager
def _checking_kernels(plan: Plan, programs: Sequence[Program], rank: int) -> Iterator[None]:
    """Prepares the check of the GPU kernels during the block, and makes it afterwards."""
    if plan.kernels.family not in ("pallas", "gemm"):
        yield
        return
    with closing(KernelCheck(plan, programs, rank)) as check:
        yield
        check.finish()


def _wait(jobs: Sequence[Future[jax.stages.Compiled]], advance: Callable[[float], None]) -> None:
    for job in jobs:
        job.result()
        advance(1 / len(jobs))
