"""Starts the device that a Plan names, or says why this machine is not the profile's."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import jax

from llmdeploy.errors import MachineError
from llmdeploy.planner.plan import GPU, HOST, Plan, format_bytes
from llmdeploy.spec import machine
from llmdeploy.storage import cache_dir

_OLDEST_JAX_FOR_GPUS = (0, 11, 2)


def open_device(plan: Plan) -> jax.Device:
    if not plan.fits:
        raise MachineError(f"{plan.name} does not fit: {plan.shortfall()}")
    if (needed := plan.memory[HOST].total) > (present := machine.memory_bytes()):
        raise _mismatch(
            plan, f"it has {format_bytes(present)} of memory for {format_bytes(needed)}"
        )
    _configure_jax()
    return _open_cpu(plan) if plan.kernels.backend == "cpu" else _open_gpu(plan)


def describe(plan: Plan, device: jax.Device) -> str:
    kernels = plan.kernels
    if kernels.backend != "cpu":
        how = f"{kernels.family} kernels for {kernels.target}"
        return f"{kernels.backend} ({device.device_kind}), {how}"
    how = (
        f"{kernels.target} kernels on {kernels.threads} threads"
        if kernels.family == "cpu"
        else "xla kernels"
    )
    return f"cpu ({plan.profile.host.name}), {how}"


def _configure_jax() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Steps then run on the calling thread, which is one of the kernels' own.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def _mismatch(plan: Plan, reason: str) -> MachineError:
    return MachineError(f"this machine is not the profile '{plan.profile.name}': {reason}")


def _open_cpu(plan: Plan) -> jax.Device:
    kernels = plan.kernels
    if kernels.family == "cpu":
        if kernels.target not in machine.instruction_sets():
            raise _mismatch(plan, f"its processor lacks {kernels.target}")
        if kernels.threads > (usable := machine.usable_threads()):
            raise _mismatch(plan, f"it has {usable} usable cores, not {kernels.threads}")
    try:
        return jax.devices("cpu")[0]
    except RuntimeError as error:
        raise MachineError(f"JAX's CPU backend failed to start: {error}") from None


def _open_gpu(plan: Plan) -> jax.Device:
    kernels, pool, card = plan.kernels, plan.memory[GPU], machine.first_card()
    wanted = f"{plan.profile.gpus[0].name} ({kernels.target})"
    if card is None or card.architecture != kernels.target:
        found = f"{card.name} ({card.architecture})" if card else "no GPU"
        raise _mismatch(plan, f"it has {found}, not {wanted}. `--set profile=auto` plans for it")
    memory = card.memory or machine.memory_bytes()
    if pool.total > memory:
        raise _mismatch(plan, f"its GPU has {format_bytes(memory)} for {format_bytes(pool.total)}")
    if not machine.has_plugin(kernels.backend) or jax.__version_info__ < _OLDEST_JAX_FOR_GPUS:
        advice = machine.install_advice(kernels.backend, kernels.target)
        raise MachineError(f"{kernels.backend} support is not installed. Install it {advice}")
    # JAX would take three quarters of the card, whatever the Plan needs.
    share = (pool.total - pool.reserve // 2) / memory
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", f"{share:.4f}")
    with _plugin_complaints() as records:
        try:
            return jax.devices(kernels.backend)[0]
        except (RuntimeError, AssertionError) as error:  # JAX asserts if it sees no device file
            causes = [str(record.exc_info[1]) for record in records if record.exc_info]
            cause = "; ".join(causes) or str(error) or "it sees no device"
            raise MachineError(f"the {kernels.backend} plugin failed to start: {cause}") from None


@contextmanager
def _plugin_complaints() -> Iterator[list[logging.LogRecord]]:
    """JAX only logs why a plugin failed, and then reports that there is no such backend."""
    logger, handler = logging.getLogger("jax._src.xla_bridge"), BufferingHandler(1000)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
