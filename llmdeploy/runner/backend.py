"""Configures JAX, and starts the devices that a Plan names."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from typing import Any

import jax

from llmdeploy.errors import MachineError
from llmdeploy.plans.plan import Plan
from llmdeploy.plans.sites import CPU, cards_of
from llmdeploy.runner.cluster import join_cluster
from llmdeploy.runner.machine_check import (
    allocator_settings,
    check_machine,
    wrong_machine_error,
)
from llmdeploy.runner.sites import Devices
from llmdeploy.storage import cache_dir

_jax_config: Any = jax.config  # its options are attributes that a type checker cannot see


def open_devices(plan: Plan, rank: int = 0) -> Devices:
    """Checks that this machine can run the plan as host `rank`, and starts JAX's backends."""
    check_machine(plan, rank)
    configure_jax()
    kernels = plan.kernels
    num_gpus = len(plan.profile.cards)
    gpus_per_host = num_gpus // plan.profile.num_hosts
    if kernels.on_gpu:
        os.environ.update(allocator_settings(plan, rank, os.environ))
    elif kernels.backend == "emulated":
        _request_cpu_devices(1 + gpus_per_host)
    if plan.profile.cluster:
        join_cluster(plan.profile.cluster, rank)

    cpu = start_platform("cpu", rank)[0]
    if kernels.backend == "cpu":
        return Devices(cpu)
    gpus: list[jax.Device] = []
    for host in range(plan.profile.num_hosts):
        if kernels.on_gpu:
            host_gpus = start_platform(kernels.backend, host)
        else:  # emulated GPUs are the CPU devices after the first
            host_gpus = start_platform("cpu", host)[1:]
        gpus += host_gpus[:gpus_per_host]
    if len(gpus) < num_gpus:
        raise wrong_machine_error(plan, f"JAX sees {len(gpus)} GPUs, not {num_gpus}")
    return Devices(cpu, gpus)


def describe_devices(plan: Plan, devices: Devices) -> str:
    """Names the hardware and the kernels that run the plan, for messages."""
    used_gpus = {index for site in plan.sites for index in cards_of(site, plan.profile)}
    if not used_gpus:
        return _describe_cpu(plan)
    cards = devices.gpus[min(used_gpus)].device_kind
    if len(used_gpus) > 1:
        cards = f"{len(used_gpus)} x {cards}"
    kernels = plan.kernels
    text = f"{kernels.backend} ({cards}), {kernels.family} kernels for {kernels.target}"
    if CPU in plan.sites:
        text += f", and {_describe_cpu(plan)}"
    return text


def _describe_cpu(plan: Plan) -> str:
    kernels = plan.cpu_kernels
    processor = f"cpu ({plan.profile.host.name})"
    if kernels.family == "cpu":
        return f"{processor}, {kernels.target} kernels on {kernels.threads} threads"
    return f"{processor}, xla kernels"


def configure_jax() -> None:
    """Sets the options that every process of llmdeploy needs. A user's own cache folder stays."""
    if _jax_config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A step then runs on the calling thread, which the CPU kernels count as one of their threads.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def _request_cpu_devices(count: int) -> None:
    if _jax_config.jax_num_cpu_devices < count:
        # This fails if JAX has already started. The caller counts the devices afterwards.
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def start_platform(platform: str, rank: int) -> list[jax.Device]:
    """Starts one of JAX's backends, and returns the devices that host `rank` has on it."""
    with _captured_jax_log() as records:
        try:
            return [device for device in jax.devices(platform) if device.process_index == rank]
        except (RuntimeError, AssertionError) as error:  # JAX asserts if it sees no device file
            # JAX only logs why a plugin failed, and then reports that there is no such backend.
            causes = [str(record.exc_info[1]) for record in records if record.exc_info]
            cause = "; ".join(causes) or str(error) or "it sees no device"
            raise MachineError(f"JAX's {platform} backend failed to start: {cause}") from None


@contextmanager
def _captured_jax_log() -> Iterator[list[logging.LogRecord]]:
    logger = logging.getLogger("jax")
    handler = BufferingHandler(capacity=1000)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
