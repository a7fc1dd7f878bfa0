"""Detects this machine's processor, memory and GPUs, without importing JAX."""

import math
import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import psutil
from numpy._core._multiarray_umath import __cpu_features__

from llmdeploy.errors import MachineError
from llmdeploy.spec.profile import Backend, InstructionSetName, compute_capability

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_DRM = Path("/sys/class/drm")
_MIB = 1 << 20
_NVIDIA_SMI_TIMEOUT_SECONDS = 30
_OLDEST_CUDA_13_CAPABILITY = 75
# The fastest instruction set comes first. The features have numpy's names.
_REQUIRED_CPU_FEATURES: dict[InstructionSetName, tuple[str, ...]] = {
    "avx512-vnni": ("AVX512VNNI", "AVX512BW", "AVX512VL"),
    "avx2": ("AVX2", "FMA3", "F16C"),
    "neon-i8mm": ("ASIMDDP", "I8MM"),
    "neon-dot": ("ASIMDDP",),
    "portable": (),
}


@dataclass(frozen=True)
class DetectedGpu:
    """A GPU of this machine, as its driver reports it. Sizes are in bytes."""

    name: str
    backend: Backend
    architecture: str  # For example sm_90 or gfx942.
    memory: int | None  # It is None for a GPU that shares the host's memory.
    reserved: int = 0  # The driver keeps this much of the memory for itself.
    used: int = 0  # Other processes hold this much at this moment.
    id: str = ""  # nvidia-smi takes this as its --id.

    @property
    def total_bytes(self) -> int:
        """The size of the GPU's memory, or of the host's if it shares that."""
        return self.memory or memory_bytes()

    @property
    def allocatable(self) -> int:
        """The total that CUDA reports. XLA's memory fraction is a fraction of this."""
        return self.total_bytes - self.reserved

    @property
    def free(self) -> int:
        return self.allocatable - self.used


def processor_name() -> str:
    match = re.search(r"^model name\s*: (.+)$", _read_or_empty(Path("/proc/cpuinfo")), re.MULTILINE)
    return match[1] if match else platform.machine()


def instruction_sets() -> list[InstructionSetName]:
    """Lists the instruction sets that the CPU kernels can use here, the fastest first."""
    has_i8mm = " i8mm" in _read_or_empty(Path("/proc/cpuinfo"))  # numpy does not detect this one.
    features = __cpu_features__ | {"I8MM": has_i8mm}
    return [
        name
        for name, required in _REQUIRED_CPU_FEATURES.items()
        if all(features.get(feature) for feature in required)
    ]


def usable_threads() -> int:
    """Counts the logical processors within this process's affinity and its container's quota."""
    process = psutil.Process()
    has_affinity = hasattr(process, "cpu_affinity")  # macOS has none.
    count = len(process.cpu_affinity()) if has_affinity else (os.cpu_count() or 1)
    for limit in _cgroup_limits("cpu.max"):
        quota, period = limit.split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


def memory_bytes() -> int:
    """Returns the size of the host's memory, or the container's limit if that is lower."""
    limits = [int(limit) for limit in _cgroup_limits("memory.max")]
    return min([psutil.virtual_memory().total, *limits])


def _cgroup_limits(file_name: str) -> list[str]:
    """Reads a limit of this process's cgroup and of each parent, leaving out the unlimited ones."""
    match = re.search(r"^0::/(.*)$", _read_or_empty(Path("/proc/self/cgroup")), re.MULTILINE)
    group = Path(match[1] if match else "")
    limits = (_read_or_empty(_CGROUP_ROOT / path / file_name) for path in (group, *group.parents))
    return [limit for limit in limits if limit and not limit.startswith("max")]


def cards() -> list[DetectedGpu]:
    """Lists the visible GPUs, in the order in which JAX numbers them."""
    gpus = _nvidia_cards() or _amd_cards()
    if re.search(r" /dev/(nvidia|kfd)", _read_or_empty(Path("/proc/self/maps"))):
        # This process has opened the GPUs, and its own memory cannot be told from that of others.
        return [replace(card, used=0) for card in gpus]
    return gpus


def _nvidia_cards() -> list[DetectedGpu]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    all_hidden = visible is not None and visible.strip() in ("", "-1")
    if all_hidden or not shutil.which("nvidia-smi"):
        return []
    # This makes CUDA number the GPUs as nvidia-smi does.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    query = "--query-gpu=name,compute_cap,memory.total,memory.used,memory.free"
    if visible:
        ids = [gpu_id.strip() for gpu_id in visible.split(",")]
        output = "\n".join(_run_nvidia_smi(query, f"--id={gpu_id}") for gpu_id in ids)
    else:
        ids = []
        output = _run_nvidia_smi(query)
    rows = re.findall(r"^(.+), (\d+)\.(\d), (.+)$", output, re.MULTILINE)
    if not rows and has_plugin("cuda"):
        raise MachineError(
            f"CUDA support is installed, but nvidia-smi finds no working GPU: {output:.200}\n"
            "Repair the driver, or run on the CPU with --set profile=cpu"
        )
    gpus = []
    for index, (name, major, minor, memory_columns) in enumerate(rows):
        # A GPU that shares the host's memory has "[N/A]" in place of the sizes.
        sizes = [int(size) * _MIB for size in re.findall(r"\d+", memory_columns)]
        card = DetectedGpu(
            name=name,
            backend="cuda",
            architecture=f"sm_{major}{minor}",
            memory=sizes[0] if sizes else None,
            id=ids[index] if len(ids) == len(rows) else str(index),
        )
        if len(sizes) == 3:
            total, used, free = sizes
            card = replace(card, reserved=max(0, total - used - free), used=used)
        gpus.append(card)
    return gpus


def _amd_cards() -> list[DetectedGpu]:
    gpus = []
    for node in sorted(_AMD_NODES.glob("*")):
        properties = _read_or_empty(node / "properties")
        version = re.search(r"gfx_target_version (\d+)(\d\d)(\d\d)", properties)
        size = re.search(r"size_in_bytes (\d+)", _read_or_empty(node / "mem_banks/0/properties"))
        if not version or not size:
            continue  # The node is a CPU.
        architecture = f"gfx{version[1]}{int(version[2]):x}{int(version[3]):x}"
        used = ""
        if render_minor := re.search(r"drm_render_minor (\d+)", properties):
            used = _read_or_empty(_DRM / f"renderD{render_minor[1]}/device/mem_info_vram_used")
        gpus.append(
            DetectedGpu(
                name=f"AMD {architecture}",
                backend="rocm",
                architecture=architecture,
                memory=int(size[1]),
                used=int(used or 0),
            )
        )
    return gpus


def memory_by_process(card: DetectedGpu) -> dict[int, int]:
    """Returns the bytes that each pid holds on a GPU, as far as the driver reports them."""
    if card.backend != "cuda":
        return {}
    output = _run_nvidia_smi("--query-compute-apps=pid,used_memory", f"--id={card.id}")
    rows = re.findall(r"^(\d+), (\d+)$", output, re.MULTILINE)
    return {int(pid): int(size) * _MIB for pid, size in rows}


def driver_version(backend: str) -> str:
    if backend == "cuda":
        return _run_nvidia_smi("--query-gpu=driver_version")
    # The AMD driver that comes with Linux has no version of its own, so the kernel's is added.
    return f"{_read_or_empty(Path('/sys/module/amdgpu/version'))} {platform.release()}"


def has_plugin(backend: str) -> bool:
    """Tells whether JAX's plugin for "cuda" or "rocm" is installed."""
    names = (distribution.name or "" for distribution in metadata.distributions())
    return any(re.fullmatch(rf"jax.{backend}\d+.pjrt", name) for name in names)


def install_advice(backend: str, architecture: str) -> str:
    """Returns the end of a message, which says how to install JAX's plugin for such a GPU."""
    if backend == "rocm":
        extra = "rocm"
    elif compute_capability(architecture) >= _OLDEST_CUDA_13_CAPABILITY:
        extra = "cuda13"
    else:
        extra = "cuda12"
    return f"in llmdeploy's folder: pip install '.[{extra}]'"


def _run_nvidia_smi(*arguments: str) -> str:
    """Returns a query's rows as CSV, or else the reason why there are none."""
    command = ["nvidia-smi", *arguments, "--format=csv,noheader,nounits"]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=_NVIDIA_SMI_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_NVIDIA_SMI_TIMEOUT_SECONDS} s"
    return result.stdout.strip() or result.stderr.strip()


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
