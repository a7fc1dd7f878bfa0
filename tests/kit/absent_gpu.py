"""Compiles for a CUDA card that is not there. Needs the CUDA plugin and ptxas, but no driver.

Mosaic keeps the first architecture that it compiled for, so a process can have only one.
"""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from jax.experimental import topologies
from jax.experimental.mosaic.gpu import utils

from pallas_kernels.tiles import shared_memory

_CARD = """
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 1536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared}
  shared_memory_per_core: {per_core} core_count: 128 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  memory_bandwidth: 1000000000000 l2_cache_size: 50000000 clock_rate_ghz: 1.9
  device_memory_size: 150000000000 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
}}
platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 20 }} device_description_str: "{name}"
"""


@dataclass(frozen=True)
class Cubin:
    kernel: str
    registers: int
    spilled_bytes: int
    notes: str


class AbsentGpu:
    def __init__(self, architecture):
        major, minor = divmod(int(architecture.removeprefix("sm_")), 10)
        shared = shared_memory(architecture)
        features = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
        card = _CARD.format(
            name=architecture, major=major, minor=minor, features=features, shared=shared, per_core=shared + 1024
        )
        self._temporary = tempfile.TemporaryDirectory()
        self.dumps = Path(os.environ.setdefault("MOSAIC_GPU_DUMP_TO", self._temporary.name))
        os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
        # Mosaic assumes sm_90 when the default device is a CPU.
        mock.patch.object(utils, "_infer_arch", lambda: (major, minor)).start()
        topology = topologies.get_topology_desc(platform="cuda", target_config=card, topology="1x1x1")
        self.device = topology.devices[0]

    def new_cubins(self):
        """What ptxas said of each Mosaic kernel compiled since the last call."""
        cubins = []
        for path in sorted(self.dumps.glob("*.ptxas"), key=os.path.getmtime):
            log = path.read_text()
            path.unlink()
            name = re.search(r"entry function '(\w+)'", log)[1]
            registers = int(re.search(r"Used (\d+) registers", log)[1])
            spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
            cubins.append(Cubin(name, registers, spilled, " ".join(re.findall(r"\(C75\d\d\).*", log))))
        return cubins
