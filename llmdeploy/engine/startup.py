"""From a Plan to a running engine: load, compile every step, and run each once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

import jax
from jax.errors import JaxRuntimeError

from llmdeploy.engine.engine import Engine
from llmdeploy.engine.image_queue import ImageQueue
from llmdeploy.engine.speculation.networks import DraftModelDrafter, MtpDrafter
from llmdeploy.engine.speculation.ngram import Ngram
from llmdeploy.engine.speculation.speculator import Speculator
from llmdeploy.errors import LlmdeployError
from llmdeploy.plans.plan import Plan
from llmdeploy.progress import log, stage
from llmdeploy.quantize.convert import Stored, runnable
from llmdeploy.runner import backend
from llmdeploy.runner.batch import StateCopy
from llmdeploy.runner.cluster import ClusterPeers, Peers
from llmdeploy.runner.image_encoder import ImageEncoder
from llmdeploy.runner.kernel_check.first_start import KernelCheck
from llmdeploy.runner.loader import load_weights
from llmdeploy.runner.model_runner import ModelRunner
from llmdeploy.runner.sampler import Sampler
from llmdeploy.runner.sites import Devices, Sites
from llmdeploy.spec.machine import usable_threads


def start_engine(plan: Plan, devices: Devices, stored: Stored) -> Engine:
    peers = ClusterPeers(plan, 0) if plan.profile.cluster else Peers()
    with _starting(plan, devices) as pool:
        # The steps compile while the weights load.
        runner = ModelRunner(Sites(plan, devices), pool, peers)
        runners = [runner]
        if plan.draft:
            runners.append(ModelRunner(Sites(plan.draft, devices), pool, Peers()))
        drawing = Sampler(runner.sites, pool)
        encoder = ImageEncoder(plan.projector, devices, pool) if plan.projector else None
        with _checking_kernels(plan, runners, rank=0):
            if plan.draft:
                runners[1].set_weights(load_weights(runners[1].sites, runnable(plan.draft)))
            runner.set_weights(load_weights(runner.sites, stored))
        with stage("Compiling", 1) as advance:
            drafter = _drafter(plan, runners[-1], pool)
            compiling: list[Any] = [*runners, drawing]
            if isinstance(drafter, MtpDrafter | DraftModelDrafter):
                compiling.append(drafter)
            if encoder:
                compiling.append(encoder)
            _wait([job for each in compiling for job in each.jobs], advance)
        for shape in plan.capacity.steps:  # a first run loads code and builds graphs
            drawing(runner.forward(shape, []), [], None).block_until_ready()
        runner.copy(StateCopy())
        peers.heartbeat()
        return Engine(
            runners,
            drawing,
            Speculator(plan, drafter) if drafter else None,
            ImageQueue(encoder) if encoder else None,
        )


def _drafter(
    plan: Plan, runner: ModelRunner, pool: Executor
) -> Ngram | MtpDrafter | DraftModelDrafter | None:
    if plan.speculation in ("draft", "mtp"):
        return (DraftModelDrafter if plan.draft else MtpDrafter)(
            runner, plan.model.vocab_size, pool
        )
    return Ngram() if plan.speculation else None


def follow(plan: Plan, rank: int, on_ready: Callable[[], None]) -> None:
    """Runs this host's part of every step, until rank 0 stops."""
    devices = backend.open_devices(plan, rank)
    stored, peers = runnable(plan), ClusterPeers(plan, rank)
    with _starting(plan, devices) as pool:
        runner = ModelRunner(Sites(plan, devices), pool, Peers())
        with _checking_kernels(plan, [runner], rank):
            runner.set_weights(load_weights(runner.sites, stored))
        with stage("Compiling", 1) as advance:
            _wait(runner.jobs, advance)
    log.info("Following rank 0 as rank %d, on %s", rank, backend.describe(plan, devices))
    on_ready()
    peers.follow(runner)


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
def _checking_kernels(plan: Plan, runners: Sequence[ModelRunner], rank: int) -> Iterator[None]:
    """Prepares the check of the GPU kernels during the block, and makes it afterwards."""
    if plan.kernels.family not in ("pallas", "gemm"):
        yield
        return
    with closing(KernelCheck(plan, runners, rank)) as check:
        yield
        check.finish()


def _wait(jobs: Sequence[Future[jax.stages.Compiled]], advance: Callable[[float], None]) -> None:
    for job in jobs:
        job.result()
        advance(1 / len(jobs))
