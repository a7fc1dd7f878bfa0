"""Measures this machine for a profile. The CPU is timed with the kernels that will run on it."""

from __future__ import annotations

import math
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from llmdeploy.ops.cpu.ops import CpuOps
from llmdeploy.planner.rates import PROBED_COLUMNS
from llmdeploy.progress import stage
from llmdeploy.runner.backend import configure_jax, start_platform
from llmdeploy.runner.loader import Arena
from llmdeploy.spec.profile import Host, Profile
from pallas_kernels.formats import FORMATS
from pallas_kernels.lanes import TILE_ROWS, lanes
from pallas_kernels.layout import packed_shape
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Linear
from pallas_kernels.random_blocks import random_blocks

_TOKENS, _SECONDS = 256, 1.0
_GPU_BYTES, _GPU_SIDE = 1 << 30, 8192


def probe(profile: Profile) -> Profile:
    """`profile` is this machine's as it was found, with figures that are partly assumed."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    configure_jax()
    data: dict[str, Any] = profile.as_data() | {"description": profile.host.name}
    with stage("Measuring", None):
        data["host"] |= measure_host(profile.host)
        if gpu := profile.gpu:
            devices = start_platform(gpu.backend, 0)[: len(profile.gpus)]
            for number, device in enumerate(devices):
                data["gpus"][str(number)] |= _gpu(device)
            data["link"] |= _links(devices)
            data["description"] += f" with {gpu.name}"
    return Profile.model_validate(data)


def seconds(call: Callable[[], Any], budget: float = _SECONDS) -> float:
    """The median of as many calls as fit the budget."""
    jax.block_until_ready(call())
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def random_matrix(type_name: str, rows: int, columns: int) -> Matrix:
    """On the CPU, in huge pages as a model's weights are."""
    layout, fmt = lanes(FORMATS[type_name]), FORMATS[type_name]
    raw = random_blocks(fmt, TILE_ROWS * columns // fmt.block, 0.02, np.random.default_rng(0))
    shape = packed_shape(layout, (rows, columns))
    words = Arena(4 * math.prod(shape), 1).take(shape)
    words[:] = Matrix.from_gguf(layout, raw, (TILE_ROWS, columns)).words
    return Matrix(
        jax.device_put(words, jax.devices("cpu")[0], may_alias=True), layout, (rows, columns)
    )


def product_seconds(ops: CpuOps, matrix: Matrix, tokens: int, budget: float = _SECONDS) -> float:
    x = np.random.default_rng(0).standard_normal((tokens, matrix.columns), np.float32)
    project = jax.jit(ops.project, compiler_options=ops.compiler_options)
    operands = jax.device_put((x, [Linear(matrix)], np.array([tokens])), jax.devices("cpu")[0])
    return seconds(partial(project, *operands), budget)


def measure_host(host: Host, budget: float = _SECONDS) -> dict[str, Any]:
    ops = partial(CpuOps, host.instruction_set)
    nbytes = min(max(1 << 30, host.cores << 26), host.memory.value // 8)  # far past any cache
    large = random_matrix(
        "Q8_0", int(nbytes) // PROBED_COLUMNS // TILE_ROWS * TILE_ROWS, PROBED_COLUMNS
    )
    counts = {max(1, host.cores * eighths // 8) for eighths in (2, 3, 4, 6, 8)}
    rates = {
        n: large.words.nbytes / product_seconds(ops(n), large, 1, budget) for n in sorted(counts)
    }
    # Further threads only add to the cost of starting and joining each kernel.
    threads = next(n for n, rate in rates.items() if rate >= 0.97 * max(rates.values()))
    figures = {"decode_threads": threads, "bandwidth": f"{rates[threads] / 1e9:.1f} GB/s measured"}
    for name, kind in (("matrix_int8", "Q8_0"), ("matrix_float", "F32")):
        matrix = random_matrix(kind, 2048 * host.cores, PROBED_COLUMNS)
        rate = (
            2
            * _TOKENS
            * math.prod(matrix.shape)
            / product_seconds(ops(host.cores), matrix, _TOKENS, budget)
        )
        figures[name] = f"{rate / 1e9:.0f} GOP/s measured"
    return figures


def _gpu(device: jax.Device) -> dict[str, str]:
    words = jnp.ones(_GPU_BYTES // 4, jnp.float32, device=device)
    square = jax.device_put(
        jax.random.normal(jax.random.key(0), (_GPU_SIDE,) * 2, jnp.float16), device
    )
    reading = seconds(partial(jax.jit(jnp.sum), words))
    multiplying = seconds(
        partial(jax.jit(partial(jnp.dot, preferred_element_type=jnp.float32)), square, square)
    )
    return {
        "bandwidth": f"{_GPU_BYTES / reading / 1e9:.0f} GB/s measured",
        "matrix_16bit": f"{2 * _GPU_SIDE**3 / multiplying / 1e12:.1f} TFLOP/s measured",
    }


def _links(devices: list[jax.Device]) -> dict[str, str]:
    def rate(source: jax.Device, kind: str) -> str:
        held, target = (
            jax.sharding.make_single_device_sharding(device, memory_kind=own)
            for device, own in ((source, kind), (devices[0], "device"))
        )
        words = jax.device_put(np.ones(_GPU_BYTES // 4, np.float32), held)
        copying = seconds(partial(jax.device_put, words, target))
        return f"{_GPU_BYTES / copying / 1e9:.1f} GB/s measured"

    return {"bandwidth": rate(devices[0], "pinned_host")} | (
        {"peers": rate(devices[1], "device")} if devices[1:] else {}
    )
