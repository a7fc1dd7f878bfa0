"""`llmdeploy profile probe`: measures this machine's bandwidths and matmul rates.

The CPU is timed with the kernels that will run on it.
"""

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
from llmdeploy.progress import progress_stage
from llmdeploy.runner.backend import configure_jax, start_platform
from llmdeploy.runner.loader import Arena
from llmdeploy.spec.profile import Host, Profile
from pallas_kernels.formats import FORMATS
from pallas_kernels.lanes import TILE_ROWS, lanes
from pallas_kernels.layout import packed_shape
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Linear
from pallas_kernels.random_blocks import random_blocks

_BUDGET_SECONDS = 1.0  # for each figure
_MIN_SAMPLES = 3
# The matrix for a bandwidth must be far larger than any cache.
_BANDWIDTH_BYTES = 1 << 30
_BANDWIDTH_BYTES_PER_CORE = 64 << 20
_ENOUGH_BANDWIDTH = 0.97  # of the best that any number of threads reaches
_CPU_MATMUL_TOKENS = 256
_CPU_MATMUL_ROWS_PER_CORE = 2048
_GPU_MATMUL_SIZE = 8192


def probe(profile: Profile) -> Profile:
    """Takes this machine's profile as it was detected, and measures the figures that it assumes."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    configure_jax()
    data: dict[str, Any] = profile.as_data() | {"description": profile.host.name}
    with progress_stage("Measuring", None):
        data["host"] |= measure_host(profile.host)
        if gpu := profile.gpu:
            devices = start_platform(gpu.backend, rank=0)[: len(profile.gpus)]
            for index, device in enumerate(devices):
                data["gpus"][str(index)] |= _measure_gpu(device)
            data["link"] |= _measure_links(devices)
            data["description"] += f" with {gpu.name}"
    return Profile.model_validate(data)


def seconds(call: Callable[[], Any], budget: float = _BUDGET_SECONDS) -> float:
    """Returns the median time of as many calls as fit in `budget` seconds, after one warm-up."""
    jax.block_until_ready(call())
    times: list[float] = []
    while len(times) < _MIN_SAMPLES or sum(times) < budget:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def random_matrix(type_name: str, rows: int, columns: int) -> Matrix:
    """Returns a matrix on the CPU, in huge pages as a model's weights are."""
    weight_format = FORMATS[type_name]
    layout = lanes(weight_format)
    num_blocks = TILE_ROWS * columns // weight_format.block
    blocks = random_blocks(weight_format, num_blocks, 0.02, np.random.default_rng(0))
    shape = packed_shape(layout, (rows, columns))
    words = Arena(4 * math.prod(shape), 1).take(shape)
    words[:] = Matrix.from_gguf(layout, blocks, (TILE_ROWS, columns)).words  # repeats one tile
    on_cpu = jax.device_put(words, jax.devices("cpu")[0], may_alias=True)
    return Matrix(on_cpu, layout, (rows, columns))


def matmul_seconds(
    ops: CpuOps, matrix: Matrix, num_tokens: int, budget: float = _BUDGET_SECONDS
) -> float:
    """Times the CPU's matmul of `num_tokens` tokens with the matrix."""
    x = np.random.default_rng(0).standard_normal((num_tokens, matrix.columns), np.float32)
    project = jax.jit(ops.project, compiler_options=ops.compiler_options)
    operands = jax.device_put((x, [Linear(matrix)], np.array([num_tokens])), jax.devices("cpu")[0])
    return seconds(partial(project, *operands), budget)


def measure_host(host: Host, budget: float = _BUDGET_SECONDS) -> dict[str, Any]:
    """Returns the measured figures of a profile's `host` table."""
    return _measure_cpu_bandwidth(host, budget) | {
        "matrix_int8": _measure_cpu_matmul(host, "Q8_0", budget),
        "matrix_float": _measure_cpu_matmul(host, "F32", budget),
    }


def _measure_cpu_bandwidth(host: Host, budget: float) -> dict[str, Any]:
    """Also finds the fewest threads that reach that bandwidth.

    Further threads only add to the cost of starting and joining each kernel.
    """
    matrix_bytes = max(_BANDWIDTH_BYTES, host.cores * _BANDWIDTH_BYTES_PER_CORE)
    matrix_bytes = min(matrix_bytes, int(host.memory.value) // 8)
    rows = matrix_bytes // PROBED_COLUMNS // TILE_ROWS * TILE_ROWS
    matrix = random_matrix("Q8_0", rows, PROBED_COLUMNS)
    bandwidths = {}
    for threads in sorted({max(1, host.cores * eighths // 8) for eighths in (2, 3, 4, 6, 8)}):
        ops = CpuOps(host.instruction_set, threads)
        bandwidths[threads] = matrix.words.nbytes / matmul_seconds(ops, matrix, 1, budget)
    enough = _ENOUGH_BANDWIDTH * max(bandwidths.values())
    threads = min(threads for threads, bandwidth in bandwidths.items() if bandwidth >= enough)
    return {
        "decode_threads": threads,
        "bandwidth": f"{bandwidths[threads] / 1e9:.1f} GB/s measured",
    }


def _measure_cpu_matmul(host: Host, type_name: str, budget: float) -> str:
    matrix = random_matrix(type_name, _CPU_MATMUL_ROWS_PER_CORE * host.cores, PROBED_COLUMNS)
    ops = CpuOps(host.instruction_set, host.cores)
    operations = 2 * _CPU_MATMUL_TOKENS * math.prod(matrix.shape)
    rate = operations / matmul_seconds(ops, matrix, _CPU_MATMUL_TOKENS, budget)
    return f"{rate / 1e9:.0f} GOP/s measured"


def _measure_gpu(device: jax.Device) -> dict[str, str]:
    vector = jnp.ones(_BANDWIDTH_BYTES // 4, jnp.float32, device=device)
    shape = (_GPU_MATMUL_SIZE, _GPU_MATMUL_SIZE)
    square = jax.device_put(jax.random.normal(jax.random.key(0), shape, jnp.float16), device)
    matmul = jax.jit(partial(jnp.dot, preferred_element_type=jnp.float32))
    bandwidth = _BANDWIDTH_BYTES / seconds(partial(jax.jit(jnp.sum), vector))
    flops = 2 * _GPU_MATMUL_SIZE**3 / seconds(partial(matmul, square, square))
    return {
        "bandwidth": f"{bandwidth / 1e9:.0f} GB/s measured",
        "matrix_16bit": f"{flops / 1e12:.1f} TFLOP/s measured",
    }


def _measure_links(devices: list[jax.Device]) -> dict[str, str]:
    """Times copies to the first GPU: from pinned host memory, and from a second GPU."""
    target = jax.sharding.make_single_device_sharding(devices[0], memory_kind="device")

    def bandwidth_from(device: jax.Device, memory_kind: str) -> str:
        source = jax.sharding.make_single_device_sharding(device, memory_kind=memory_kind)
        vector = jax.device_put(np.ones(_BANDWIDTH_BYTES // 4, np.float32), source)
        bandwidth = _BANDWIDTH_BYTES / seconds(partial(jax.device_put, vector, target))
        return f"{bandwidth / 1e9:.1f} GB/s measured"

    figures = {"bandwidth": bandwidth_from(devices[0], "pinned_host")}
    if len(devices) > 1:
        figures["peers"] = bandwidth_from(devices[1], "device")
    return figures
