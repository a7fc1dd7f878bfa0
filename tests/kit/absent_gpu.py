"""Compiles for a CUDA card that is not there. Needs the CUDA plugin and ptxas, but no driver.

Mosaic keeps the first architecture that it compiled for, so a process can use only one. With
MOSAIC_GPU_DUMP_SASS_CTRL=1 and nvdisasm, reports also say what the machine code holds.
"""

import os
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
from jax._src import compiler
from jax._src.lib import xla_client
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import utils

from pallas_kernels.gpu_sizes import shared_memory
from tests.kit.sass import Sass

_TARGET_CONFIG = """
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 1536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared}
  shared_memory_per_core: {per_core} core_count: {processors} fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  memory_bandwidth: {bandwidth} l2_cache_size: {l2_cache} clock_rate_ghz: 1.9
  device_memory_size: 150000000000 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
}}
platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 20 }} device_description_str: "{name}"
"""


class AbsentGpu:
    """JAX devices for `count` such cards, which can be compiled for but run nothing."""

    def __init__(self, architecture, count=1, processors=128, bandwidth=1e12):
        """XLA weighs the multiprocessors against the bandwidth when it decides what to fuse."""
        major, minor = divmod(int(architecture.removeprefix("sm_")), 10)
        shared = shared_memory(architecture)
        features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
        target_config = _TARGET_CONFIG.format(
            name=architecture,
            major=major,
            minor=minor,
            features=features,
            shared=shared,
            processors=processors,
            l2_cache=50_000_000 if major >= 8 else 6 << 20,
            bandwidth=int(bandwidth),
            per_core=shared + 1024,
        )
        self._folder = tempfile.TemporaryDirectory()
        self._dumps = Path(os.environ.setdefault("MOSAIC_GPU_DUMP_TO", self._folder.name))
        os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
        # Mosaic assumes sm_90 when the default device is a CPU.
        mock.patch.object(utils, "_infer_arch", lambda: (major, minor)).start()
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=target_config, topology=f"1x1x{count}"
        )
        self.devices = topology.devices
        self.device = topology.devices[0]

    def spec(self, shape, dtype):
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=jax.sharding.make_single_device_sharding(self.device)
        )

    def retargeted(self, lowered, options):
        """Makes a program that was lowered with a stand-in CPU device compile for the card."""

        def compile_module(more_options):
            settings = compiler.get_compile_options(
                num_replicas=1, num_partitions=1, env_options_overrides=options | more_options
            )
            devices = xla_client.DeviceList((self.device,))
            executable = self.device.client.compile(lowered.compiler_ir(), devices, settings)
            return SimpleNamespace(
                as_text=executable.hlo_modules()[0].to_string,
                memory_analysis=executable.get_compiled_memory_stats,
            )

        return SimpleNamespace(compile=compile_module)

    def compile(self, lowered, **options):
        """Returns the executable, and a report on each Mosaic kernel that is newly compiled."""
        before = set(self._dumps.glob("*.ptxas"))
        compiled = lowered.compile(options)
        logs = sorted(set(self._dumps.glob("*.ptxas")) - before, key=os.path.getmtime)
        warnings = []
        for log in logs:
            warnings += re.findall(r"\(C75\d\d\).*", log.read_text())
        return compiled, {"cubins": list(map(_kernel_report, logs)), "warnings": warnings}


def _kernel_report(log):
    """Reads what ptxas logged about one kernel, and its disassembly if there is one."""
    pattern = r"entry function '(\w+?)_mosaic.*?(\d+) bytes spill stores.*?Used (\d+) reg"
    kernel, spilled, registers = re.search(pattern, log.read_text(), re.DOTALL).groups()
    report = {"kernel": kernel, "registers": int(registers), "spilled_bytes": int(spilled)}
    listing = log.with_suffix(".sass_ctrl")
    if listing.exists():
        sass = Sass(listing.read_text())
        report |= {
            "hazards": list(map(str, sass.wgmma_hazards() + sass.early_accesses())),
            "wgmmas": sass.count("HGMMA"),
            "dependent_launch": bool(sass.count("ACQBULK")),
            "constant_loads": sass.count("LDG.*CONSTANT"),
        }
    return report
