"""Starts the devices that a Plan names."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler

import jax

from llmdeploy.errors import MachineError
from llmdeploy.plans.plan import CPU, Kernels, Plan, cards_of
from llmdeploy.runner.cluster import join_cluster
from llmdeploy.runner.kernels import OLDEST_JAX_FOR_GPUS
from llmdeploy.runner.machine_check import (
    allocator_settings,
    check_machine,
    mismatch,
    not_installed,
)
from llmdeploy.runner.sites import Devices
from llmdeploy.storage import cache_dir


def open_devices(plan: Plan, rank: int = 0) -> Devices:
    check_machine(plan, rank)
    configure_jax()
    kernels, count = plan.kernels, len(plan.profile.cards) // plan.profile.hosts
    if kernels.on_gpu:
        _size_pools(plan, rank)
    elif kernels.backend == "emulated" and jax.config.values["jax_num_cpu_devices"] <= count:
        with suppress(RuntimeError):  # JAX has started already, and is checked below
            jax.config.update("jax_num_cpu_devices", 1 + count)
    if plan.profile.cluster:
        join_cluster(plan.profile.cluster, rank)
    cpu = start_platform("cpu", rank)[0]
    if kernels.backend == "cpu":
        return Devices(cpu)
    platform, first = (kernels.backend, 0) if kernels.on_gpu else ("cpu", 1)
    gpus = [
        d
        for host in range(plan.profile.hosts)
        for d in start_platform(platform, host)[first:][:count]
    ]
    if len(gpus) < len(plan.profile.cards):
        raise mismatch(plan, f"JAX sees {len(gpus)} GPUs, not {len(plan.profile.cards)}")
    return Devices(cpu, gpus)


def describe(plan: Plan, devices: Devices) -> str:
    def on_cpu(kernels: Kernels) -> str:
        own = f"{kernels.target} kernels on {kernels.threads} threads"
        return (
            f"cpu ({plan.profile.host.name}), {own if kernels.family == 'cpu' else 'xla kernels'}"
        )

    kernels = plan.kernels
    used = {n for site in plan.sites for n in cards_of(site, plan.profile)}
    if not used:
        return on_cpu(plan.cpu_kernels)
    cards = f"{len(used)} x " * (len(used) > 1) + devices.gpus[min(used)].device_kind
    text = f"{kernels.backend} ({cards}), {kernels.family} kernels for {kernels.target}"
    return f"{text}, and {on_cpu(plan.cpu_kernels)}" if CPU in plan.sites else text


def configure_jax() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Steps then run on the calling thread, which is one of the kernels' own.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def _size_pools(plan: Plan, rank: int) -> None:
    if jax.__version_info__ < OLDEST_JAX_FOR_GPUS:
        raise not_installed(plan)
    os.environ.update(allocator_settings(plan, rank, os.environ))


def start_platform(platform: str, rank: int) -> list[jax.Device]:
    with _plugin_complaints() as records:
        try:
            return [d for d in jax.devices(platform) if d.process_index == rank]
        except (RuntimeError, AssertionError) as error:  # JAX asserts if it sees no device file
            causes = [str(record.exc_info[1]) for record in records if record.exc_info]
            cause = "; ".join(causes) or str(error) or "it sees no device"
            raise MachineError(f"JAX's {platform} backend failed to start: {cause}") from None


@contextmanager
def _plugin_complaints() -> Iterator[list[logging.LogRecord]]:
    """JAX only logs why a plugin failed, and then reports that there is no such backend."""
    logger, handler = logging.getLogger("jax._src.xla_bridge"), BufferingHandler(1000)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
