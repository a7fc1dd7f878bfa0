"""What this machine has, found without JAX."""

from __future__ import annotations

import hashlib
import math
import os
import platform
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy._core._multiarray_umath import __cpu_features__

from llmdeploy.errors import MachineError
from llmdeploy.spec.profile import Backend, InstructionSetName
from llmdeploy.spec.syntax import read_toml
from llmdeploy.storage import builtin_dir, cache_dir, replacing

_CGROUP = Path("/sys/fs/cgroup")
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_DRM = Path("/sys/class/drm")
_NEEDS: dict[InstructionSetName, tuple[str, ...]] = {
    "avx512-vnni": ("AVX512VNNI", "AVX512BW", "AVX512VL"),
    "avx2": ("AVX2", "FMA3", "F16C"),
    "neon-i8mm": ("ASIMDDP", "I8MM"),
    "neon-dot": ("ASIMDDP",),
    "portable": (),
}


@dataclass(frozen=True)
class Card:
    name: str
    backend: Backend
    architecture: str
    memory: int | None  # None: it shares the host's
    reserved: int = 0  # of that, by the driver for itself
    used: int = 0  # by other processes, at this moment
    id: str = ""  # as nvidia-smi knows it

    @property
    def bytes(self) -> int:
        return self.memory or memory_bytes()

    @property
    def allocatable(self) -> int:
        """The total that CUDA reports, and that XLA takes its fraction of."""
        return self.bytes - self.reserved

    @property
    def free(self) -> int:
        return self.allocatable - self.used


def instruction_sets() -> list[InstructionSetName]:
    """From the fastest down."""
    features = __cpu_features__ | {"I8MM": " i8mm" in _read(Path("/proc/cpuinfo"))}
    return [name for name, needs in _NEEDS.items() if all(map(features.get, needs))]


def usable_threads() -> int:
    """Logical processors within this process's affinity and its container's quota."""
    process = psutil.Process()
    count = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    for quota, period in (line.split() for line in _cgroup_limits("cpu.max")):
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


def memory_bytes() -> int:
    return min(psutil.virtual_memory().total, *map(int, _cgroup_limits("memory.max")), 2**62)


def _cgroup_limits(name: str) -> list[str]:
    own = re.search(r"^0::/(.*)$", _read(Path("/proc/self/cgroup")), re.MULTILINE)
    group = Path(own[1] if own else "")
    limits = (_read(_CGROUP / folder / name) for folder in (group, *group.parents))
    return [limit for limit in limits if limit and not limit.startswith("max")]


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""


def cards() -> list[Card]:
    """The visible GPUs, in the order in which JAX numbers them."""
    found = _nvidia_cards() or _amd_cards()
    if re.search(r" /dev/(nvidia|kfd)", _read(Path("/proc/self/maps"))):
        # This process has opened them, and its own pool cannot be told from others' memory.
        return [replace(card, used=0) for card in found]
    return found


def _nvidia_cards() -> list[Card]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not shutil.which("nvidia-smi") or visible is not None and visible.strip() in ("", "-1"):
        return []
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # the order of nvidia-smi
    ids = [each.strip() for each in visible.split(",")] if visible else []
    query = "--query-gpu=name,compute_cap,memory.total,memory.used,memory.free"
    answers = [_ask_nvidia(query, f"--id={each}") for each in ids] or [_ask_nvidia(query)]
    answer = "\n".join(answers)
    if not (rows := re.findall(r"^(.+), (\d+)\.(\d), (.+)$", answer, re.MULTILINE)):
        if not has_plugin("cuda"):
            return []
        raise MachineError(
            f"CUDA support is installed, but nvidia-smi finds no working GPU: {answer:.200}\n"
            "Repair the driver, or run on the CPU with --set profile=cpu"
        )
    found = []
    for number, (name, major, minor, figures) in enumerate(rows):
        sizes = [int(size) << 20 for size in re.findall(r"\d+", figures)]  # or "[N/A]"
        card = Card(name, "cuda", f"sm_{major}{minor}", sizes[0] if sizes else None)
        if len(sizes) == 3:
            total, used, free = sizes
            card = replace(card, reserved=max(0, total - used - free), used=used)
        found.append(replace(card, id=ids[number] if len(ids) == len(rows) else str(number)))
    return found


def memory_by_process(card: Card) -> dict[int, int]:
    """The bytes that each pid holds, as far as the driver tells."""
    if card.backend != "cuda":
        return {}
    answer = _ask_nvidia("--query-compute-apps=pid,used_memory", f"--id={card.id}")
    rows = re.findall(r"^(\d+), (\d+)$", answer, re.MULTILINE)
    return {int(pid): int(size) << 20 for pid, size in rows}


def driver_version(backend: str) -> str:
    if backend == "cuda":
        return _ask_nvidia("--query-gpu=driver_version")
    # The driver that comes with Linux has no version of its own.
    return f"{_read(Path('/sys/module/amdgpu/version'))} {platform.release()}"


def _ask_nvidia(*arguments: str) -> str:
    command = ["nvidia-smi", *arguments, "--format=csv,noheader,nounits"]
    try:
        run = subprocess.run(command, capture_output=True, text=True, timeout=30)
    except subprocess.TimeoutExpired:
        return "no answer in 30 s"
    return run.stdout.strip() or run.stderr.strip()


def _amd_cards() -> list[Card]:
    found = []
    for node in sorted(_AMD_NODES.glob("*")):
        version = re.search(r"gfx_target_version (\d+)(\d\d)(\d\d)", _read(node / "properties"))
        size = re.search(r"size_in_bytes (\d+)", _read(node / "mem_banks/0/properties"))
        if version and size:
            architecture = f"gfx{version[1]}{int(version[2]):x}{int(version[3]):x}"
            minor = re.search(r"drm_render_minor (\d+)", _read(node / "properties"))
            used = _read(_DRM / f"renderD{minor[1]}/device/mem_info_vram_used") if minor else ""
            name = f"AMD {architecture}"
            found.append(Card(name, "rocm", architecture, int(size[1]), used=int(used or 0)))
    return found


def has_plugin(backend: str) -> bool:
    names = (dist.name or "" for dist in metadata.distributions())
    return any(re.fullmatch(rf"jax.{backend}\d+.pjrt", name) for name in names)


def install_advice(backend: str, architecture: str) -> str:
    extra = "rocm" if backend == "rocm" else "cuda13" if int(architecture[3:]) >= 75 else "cuda12"
    return f"with Python 3.12 or later, in llmdeploy's folder: pip install '.[{extra}]'"


def processor_name() -> str:
    model = re.search(r"^model name\s*: (.+)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return model[1] if model else platform.machine()


def describe(with_gpu: bool) -> tuple[dict[str, Any], str | None]:
    """This machine as the data of a profile, and a notice if it has a GPU that we cannot use."""
    name = processor_name()
    cores = min(usable_threads(), psutil.cpu_count(logical=False) or 256, 256)
    host = {
        "name": name,
        "cores": cores,
        "instruction_set": instruction_sets()[0],
        "memory": f"{memory_bytes() >> 20} MiB measured",
        "bandwidth": f"{_remembered_bandwidth(name, cores)} GB/s measured",
    }
    data = {"description": "This machine", "host": host}
    if not with_gpu or not (found := cards()):
        return data, None
    card = found[0]
    if not has_plugin(card.backend):
        advice = install_advice(card.backend, card.architecture)
        return data, f"This runs on the CPU, not on the {card.name}. To use it, {advice}"
    alike = list(takewhile(lambda other: other.architecture == card.architecture, found))
    gpus = {str(i): _card_profile(each)["gpus"]["0"] for i, each in enumerate(alike)}
    notice = f"Only the first {len(alike)} of {len(found)} GPUs share an architecture and are used."
    return data | _card_profile(card) | {"gpus": gpus}, notice if alike != found else None


def _card_profile(card: Card) -> dict[str, Any]:
    """Speeds come from the built-in profile of the same card, if there is one."""
    guess = {"bandwidth": "500 GB/s assumed", "matrix_16bit": "50 TFLOP/s assumed"}
    found: dict[str, Any] = {
        "gpus": {"0": guess},
        "link": {"kind": "separate" if card.memory else "shared"},
    }
    for path in sorted(builtin_dir("profiles").glob("*.toml")):
        data = read_toml(path).data
        gpu = data["gpus"]["0"]
        named = card.backend == "rocm" or re.search(rf"\b{gpu['name']}\b", card.name)
        if named and gpu["architecture"] == card.architecture:
            found |= {key: data[key] for key in ("gpus", "link", "tiles") if key in data}
            break
    own = {"name": card.name, "backend": card.backend, "architecture": card.architecture}
    return found | {
        "gpus": {"0": found["gpus"]["0"] | own | {"memory": f"{card.bytes >> 20} MiB measured"}}
    }


def _remembered_bandwidth(name: str, cores: int) -> str:
    """Measured once for each machine, so that plans are repeatable."""
    key = hashlib.sha256(f"{name} {cores} {memory_bytes()}".encode()).hexdigest()[:16]
    if not (path := cache_dir("machine") / f"bandwidth-{key}").exists():
        from filelock import FileLock  # slow to import, and needed just this once

        with FileLock(f"{path}.lock"):
            if not path.exists():
                with replacing(path) as partial:
                    partial.write_text(f"{_read_bandwidth(cores) / 1e9:.1f}")
    return path.read_text()


def _read_bandwidth(cores: int) -> float:
    size = min(max(256 << 20, cores << 25), memory_bytes() // 16)
    with ThreadPoolExecutor(cores) as pool:
        parts, best = list(pool.map(np.ones, [size // 8 // cores] * cores)), math.inf
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            best = min(best, time.perf_counter() - start)
    return size / best
