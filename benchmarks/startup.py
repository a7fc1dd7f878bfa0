"""Where a start's time goes: repacking, and with a model, lowering and compiling its steps.

    python -m benchmarks.startup [MODEL.gguf] [--absent PROFILE] [--set KEY=VALUE ...]

With a model, it times `apply` until it serves, first with an empty cache and then again. With
`--absent` it instead times each step for a card that this machine lacks, which needs the CUDA
plugin and ptxas.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np

import llmdeploy
from benchmarks.markdown import print_header, print_row
from llmdeploy.runner.lowering import load_lowered_step
from llmdeploy.runner.sites import Devices, Sites
from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.lanes import lanes
from pallas_kernels.layout import pack_rows, packed_shape
from tests.kit import processes

WEIGHT_TYPES = ("F16", "Q8_0", "Q6_K", "Q4_K", "Q4_0", "MXFP4", "IQ4_XS", "IQ2_XXS")
# Each chunk is about as large as the loader's, and together they are far larger than any cache.
NUM_CHUNKS = 64
CHUNK_ROWS = 512
NUM_COLUMNS = 4096


def repack_gbps(layout):
    """Returns the GB a second at which one thread repacks GGUF rows into the layout."""
    row_bytes = NUM_COLUMNS // layout.format.block * layout.format.nbytes
    rng = np.random.default_rng(0)
    gguf_chunks = rng.integers(0, 256, (NUM_CHUNKS, CHUNK_ROWS, row_bytes), np.uint8)
    packed_chunks = np.ones(packed_shape(layout, (NUM_CHUNKS, CHUNK_ROWS, NUM_COLUMNS)), np.int32)
    pack_rows(layout, gguf_chunks[0], packed_chunks[0])  # compiles
    start = time.thread_time()
    for gguf_chunk, packed_chunk in zip(gguf_chunks, packed_chunks, strict=True):
        pack_rows(layout, gguf_chunk, packed_chunk)
    return gguf_chunks.nbytes / (time.thread_time() - start) / 1e9


def cpu_time():
    """Returns the CPU seconds used so far, including those of the workers and of ptxas."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def cpu_seconds(function, *arguments):
    start = cpu_time()
    function(*arguments)
    return cpu_time() - start


def time_step(sites, shape):
    """Returns the CPU seconds of each phase, in the order of the table's columns."""
    # A start compiles the kernels side by side in a pool. This one only collects the jobs.
    kernel_jobs = []
    collecting_pool = SimpleNamespace(submit=lambda *job: kernel_jobs.append(job))
    lowering_seconds = cpu_seconds(load_lowered_step, sites, shape, collecting_pool)
    kernel_seconds = [cpu_seconds(*job) for job in kernel_jobs]

    start = cpu_time()
    staged = sites.prepare(load_lowered_step(sites, shape))  # this time it is read from the disk
    stages = [traced.lower() for _, traced in staged.traced.values()]
    reading_seconds = cpu_time() - start

    xla_seconds = sum(cpu_seconds(stage.compile) for stage in stages)
    slowest_kernel = max(kernel_seconds, default=0)
    return lowering_seconds, reading_seconds, sum(kernel_seconds), slowest_kernel, xla_seconds


def time_steps(recipe, profile, settings):
    from tests.kit.absent_gpu import AbsentGpu

    jax.config.update("jax_platforms", "cpu")
    plan = llmdeploy.plan(recipe | {"profile": profile}, settings)
    absent_gpu = AbsentGpu(plan.kernels.target, len(plan.profile.cards))
    del os.environ["MOSAIC_GPU_DUMP_PTXAS"]
    sites = Sites(plan, Devices(jax.devices()[0], absent_gpu.devices))
    print()
    print_header(
        "Step, tokens", "Worker, s", "Reading it, s", "Kernels, s", "The slowest, s", "XLA, s"
    )
    for shape in plan.capacity.steps:
        print_row(shape.tokens, *(f"{seconds:.2f}" for seconds in time_step(sites, shape)))


def time_starts(recipe, settings, folder):
    recipe_path = folder / "startup.yaml"
    recipe_path.write_text(json.dumps(recipe))
    for ordinal in ("First", "Second"):
        start = time.perf_counter()
        with processes.server(recipe_path, *processes.settings(*settings)) as server:
            print(f"\n{ordinal} start: {time.perf_counter() - start:.1f} s")
            print(*(line for line in server.log().splitlines() if " took " in line), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--absent", metavar="PROFILE")
    parser.add_argument("--set", nargs="*", default=[])
    args = parser.parse_args()
    print_header("Repacking, GB/s a thread", "For Pallas", "For the CPU and XLA")
    for type_name in WEIGHT_TYPES:
        layouts = fragments(FORMATS[type_name]), lanes(FORMATS[type_name])
        print_row(type_name, *(f"{repack_gbps(layout):.1f}" for layout in layouts))
    if not args.model:
        return
    recipe = {"model": {"source": str(args.model.resolve())}}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LLMDEPLOY_CACHE"] = folder
        if args.absent:
            time_steps(recipe, args.absent, args.set)
        else:
            time_starts(recipe, args.set, Path(folder))


if __name__ == "__main__":
    main()
