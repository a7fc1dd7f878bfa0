"""Starts a Plan on its devices: loads the weights, compiles every step, and runs each once."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass

import jax
from jax.errors import JaxRuntimeError

from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import LlmdeployError
from llmdeploy.plans.plan import Plan
from llmdeploy.progress import log, progress_stage
from llmdeploy.quantize.convert import GgufToLoad, prepare_gguf
from llmdeploy.runner import backend
from llmdeploy.runner.cache_copy import CacheCopy, CopyKind
from llmdeploy.runner.cluster import ClusterPeers, Peers
from llmdeploy.runner.draft_sampler import DraftSampler
from llmdeploy.runner.image_encoder import ImageEncoder
from llmdeploy.runner.kernel_check.startup_check import KernelCheck
from llmdeploy.runner.loader import load_weights
from llmdeploy.runner.model_runner import ModelRunner
from llmdeploy.runner.sampler import Sampler
from llmdeploy.runner.sampling_metadata import SamplingMetadata, empty_settings
from llmdeploy.runner.sites import Devices, Sites
from llmdeploy.spec.machine import usable_threads


@dataclass(frozen=True, kw_only=True)
class OpenedModel:
    """A plan whose devices have started and whose GGUF file is ready. Nothing is loaded yet."""

    plan: Plan
    devices: Devices
    stored: GgufToLoad  # None for random weights

    def header(self) -> Header:
        return self.stored[1] if self.stored else self.plan.source.header()

    def describe_backend(self) -> str:
        return backend.describe_devices(self.plan, self.devices)


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """Everything on the devices that the engine drives."""

    plan: Plan
    devices: Devices
    runner: ModelRunner
    sampler: Sampler | None  # None for a model that pools
    draft_runner: ModelRunner | None  # for speculation with a draft model
    draft_sampler: DraftSampler | None  # for speculation with a draft model or an MTP layer
    image_encoder: ImageEncoder | None

    @property
    def runners(self) -> list[ModelRunner]:
        return [self.runner, self.draft_runner] if self.draft_runner else [self.runner]


def open_model(plan: Plan, rank: int = 0) -> OpenedModel:
    """Checks the machine first, since the model may then have to be fetched and quantized."""
    devices = backend.open_devices(plan, rank)
    return OpenedModel(plan=plan, devices=devices, stored=prepare_gguf(plan))


def load_model(opened: OpenedModel) -> LoadedModel:
    """Loads the model on rank 0. The other hosts of a cluster call `follow` instead."""
    plan, devices = opened.plan, opened.devices
    peers = ClusterPeers(plan, 0) if plan.profile.cluster else Peers()
    with _compiler_pool(opened) as pool:
        # Each of these starts compiling in the pool, which goes on while the weights load.
        runner = ModelRunner(Sites(plan, devices), pool, peers)
        draft_runner = None
        if plan.draft:
            draft_runner = ModelRunner(Sites(plan.draft, devices), pool, Peers())
        sampler = None if plan.model.pooling_head else Sampler(runner.sites, pool)
        image_encoder = ImageEncoder(plan.projector, devices, pool) if plan.projector else None

        runners = [runner, draft_runner] if draft_runner else [runner]
        with _kernel_check(plan, runners, rank=0):
            if draft_runner:
                draft_stored = prepare_gguf(draft_runner.plan)
                draft_runner.set_weights(load_weights(draft_runner.sites, draft_stored))
            runner.set_weights(load_weights(runner.sites, opened.stored))

        with progress_stage("Compiling", 1) as advance:
            draft_sampler = None
            if draft_runner:
                draft_sampler = DraftSampler(draft_runner, pool, mtp=False)
            elif plan.speculation == "mtp":
                draft_sampler = DraftSampler(runner, pool, mtp=True)
            parts = (runner, draft_runner, sampler, draft_sampler, image_encoder)
            _wait_for([job for part in parts if part for job in part.jobs], advance)

        _warm_up(runner, sampler)
        peers.heartbeat()
    return LoadedModel(
        plan=plan,
        devices=devices,
        runner=runner,
        sampler=sampler,
        draft_runner=draft_runner,
        draft_sampler=draft_sampler,
        image_encoder=image_encoder,
    )


def follow(plan: Plan, rank: int, on_ready: Callable[[], None]) -> None:
    """Runs this host's part of every step, until rank 0 stops."""
    opened = open_model(plan, rank)
    peers = ClusterPeers(plan, rank)
    with _compiler_pool(opened) as pool:
        runner = ModelRunner(Sites(plan, opened.devices), pool, Peers())
        with _kernel_check(plan, [runner], rank):
            runner.set_weights(load_weights(runner.sites, opened.stored))
        with progress_stage("Compiling", 1) as advance:
            _wait_for(runner.jobs, advance)
    log.info("Following rank 0 as rank %d, on %s", rank, opened.describe_backend())
    on_ready()
    peers.follow(runner)


@contextmanager
def _compiler_pool(opened: OpenedModel) -> Iterator[Executor]:
    """Provides the threads that compile, and reports a device's failure as our own error."""
    # GPU steps are slow to compile. On the CPU, the memory of several compilers matters more.
    num_threads = usable_threads() if opened.plan.kernels.on_gpu else 1
    pool = ThreadPoolExecutor(num_threads, "llmdeploy-compiler")
    try:
        yield pool
    except JaxRuntimeError as error:  # most often, another program has filled the GPU
        raise LlmdeployError(f"cannot start on {opened.describe_backend()}: {error}") from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for the compiler


@contextmanager
def _kernel_check(plan: Plan, runners: Sequence[ModelRunner], rank: int) -> Iterator[None]:
    """Prepares the check of the GPU kernels while the block runs, and runs the check after it."""
    if plan.kernels.family not in ("pallas", "gemm"):
        yield
        return
    with closing(KernelCheck(plan, runners, rank)) as check:
        yield
        check.finish()


def _wait_for(
    jobs: Sequence[Future[jax.stages.Compiled]], advance: Callable[[float], None]
) -> None:
    for job in jobs:
        job.result()
        advance(1 / len(jobs))


def _warm_up(runner: ModelRunner, sampler: Sampler | None) -> None:
    """Runs every step on an empty batch, since a first run loads code and builds CUDA graphs."""
    for shape in runner.plan.capacity.steps:
        result = runner.forward(shape, [])
        if sampler:
            result = sampler(result, SamplingMetadata(settings=empty_settings(len(result))))
        result.block_until_ready()
    runner.copy(CacheCopy(CopyKind.PAGE, sources=[0], targets=[0]))
