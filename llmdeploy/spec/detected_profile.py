"""Describes this machine as a profile. The built-in profiles `auto` and `cpu` come from here."""

import hashlib
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from typing import Any

import numpy as np
import psutil
lazy from filelock import FileLock  # It is slow to import, and needed just this once.

from llmdeploy.spec import machine
from llmdeploy.spec.profile import MAX_CORES
from llmdeploy.spec.syntax import read_toml
from llmdeploy.storage import atomic_write, builtin_dir, cache_dir

ProfileData = dict[str, Any]  # A profile as its TOML file would hold it.
_MIB = 1 << 20
_UNKNOWN_GPU_SPEEDS = {"bandwidth": "500 GB/s assumed", "matrix_16bit": "50 TFLOP/s assumed"}
# The bandwidth is measured on more memory than the processor's caches hold.
_MIN_BENCHMARK_BYTES = 256 * _MIB
_BENCHMARK_BYTES_PER_CORE = 32 * _MIB
_BENCHMARK_PASSES = 5


def detect_profile(*, with_gpus: bool) -> tuple[ProfileData, str | None]:
    """Returns this machine's profile, and a notice if it has a GPU that cannot be used."""
    data = {"description": "This machine", "host": _detect_host()}
    cards = machine.cards() if with_gpus else []
    if not cards:
        return data, None
    first = cards[0]
    if not machine.has_plugin(first.backend):
        advice = machine.install_advice(first.backend, first.architecture)
        return data, f"This runs on the CPU, not on the {first.name}. To use it, {advice}"

    # JAX compiles for one architecture.
    usable = list(takewhile(lambda card: card.architecture == first.architecture, cards))
    gpus = {str(index): _gpu_sections(card)["gpus"]["0"] for index, card in enumerate(usable)}
    notice = None
    if len(usable) < len(cards):
        notice = (
            f"Only the first {len(usable)} of {len(cards)} GPUs share an architecture and are used."
        )
    return data | _gpu_sections(first) | {"gpus": gpus}, notice


def _detect_host() -> ProfileData:
    name = machine.processor_name()
    physical_cores = psutil.cpu_count(logical=False) or MAX_CORES
    cores = min(machine.usable_threads(), physical_cores, MAX_CORES)
    return {
        "name": name,
        "cores": cores,
        "instruction_set": machine.instruction_sets()[0],
        "memory": f"{machine.memory_bytes() // _MIB} MiB measured",
        "bandwidth": f"{_cached_bandwidth_gbps(name, cores)} GB/s measured",
    }


def _gpu_sections(card: machine.DetectedGpu) -> ProfileData:
    """Returns the `gpus`, `link` and `tiles` of a profile with just this GPU."""
    sections: ProfileData = {
        "gpus": {"0": _UNKNOWN_GPU_SPEEDS},
        "link": {"kind": "separate" if card.memory else "shared"},
    }
    # Speeds and tile settings come from the built-in profile of the same GPU, if there is one.
    builtin = _find_builtin_profile(card)
    sections |= {key: builtin[key] for key in ("gpus", "link", "tiles") if key in builtin}
    detected = {
        "name": card.name,
        "backend": card.backend,
        "architecture": card.architecture,
        "memory": f"{card.total_bytes // _MIB} MiB measured",
    }
    return sections | {"gpus": {"0": sections["gpus"]["0"] | detected}}


def _find_builtin_profile(card: machine.DetectedGpu) -> ProfileData:
    """Returns the built-in profile of this model of GPU, or {} if there is none."""
    for path in sorted(builtin_dir("profiles").glob("*.toml")):
        data = read_toml(path).data
        gpu = data["gpus"]["0"]
        # An AMD GPU is known only by its architecture.
        name_matches = card.backend == "rocm" or re.search(rf"\b{gpu['name']}\b", card.name)
        if name_matches and gpu["architecture"] == card.architecture:
            return data
    return {}


def _cached_bandwidth_gbps(processor_name: str, cores: int) -> str:
    """Measures the memory bandwidth only once for each machine, so that plans are repeatable."""
    machine_key = f"{processor_name} {cores} {machine.memory_bytes()}"
    digest = hashlib.sha256(machine_key.encode()).hexdigest()[:16]
    path = cache_dir("machine") / f"bandwidth-{digest}"
    if not path.exists():
        with FileLock(f"{path}.lock"):
            if not path.exists():
                with atomic_write(path) as temporary_path:
                    temporary_path.write_text(f"{_measure_bandwidth(cores) / 1e9:.1f}")
    return path.read_text()


def _measure_bandwidth(cores: int) -> float:
    """Returns the bytes that all cores together read from memory in a second."""
    nbytes = max(_MIN_BENCHMARK_BYTES, cores * _BENCHMARK_BYTES_PER_CORE)
    nbytes = min(nbytes, machine.memory_bytes() // 16)
    floats_per_core = nbytes // np.dtype(np.float64).itemsize // cores
    best_seconds = math.inf
    with ThreadPoolExecutor(cores) as pool:
        arrays = list(pool.map(np.ones, [floats_per_core] * cores))
        for _ in range(_BENCHMARK_PASSES):
            start = time.perf_counter()
            list(pool.map(np.max, arrays))
            best_seconds = min(best_seconds, time.perf_counter() - start)
    return nbytes / best_seconds
