"""Where a start's time goes: repacking, and with a model, lowering and compiling its steps.

    python -m benchmarks.startup [MODEL.gguf] [--absent PROFILE] [--set KEY=VALUE ...]

With a model, it times `apply` until it serves, twice from an empty cache. With `--absent` it times
each step for a card that this machine lacks instead, which needs the CUDA plugin and ptxas.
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
from llmdeploy.runner.lowering import lowered_step
from llmdeploy.runner.sites import Devices, Sites
from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.lanes import lanes
from pallas_kernels.layout import pack_rows, packed_shape
from tests.kit import processes

TYPES = ("F16", "Q8_0", "Q6_K", "Q4_K", "Q4_0", "MXFP4", "IQ4_XS", "IQ2_XXS")
COLUMNS, PIECE_ROWS, PIECES = 4096, 512, 64


def repack_rate(layout):
    """GB a second of one thread, in pieces of about the loader's size and far past any cache."""
    fmt = layout.format
    shape = (PIECES, PIECE_ROWS, COLUMNS // fmt.block * fmt.nbytes)
    raw = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    words = np.ones(packed_shape(layout, (PIECES, PIECE_ROWS, COLUMNS)), np.int32)
    pack_rows(layout, raw[0], words[0])  # compiles
    start = time.thread_time()
    for rows, out in zip(raw, words, strict=True):
        pack_rows(layout, rows, out)
    return raw.nbytes / (time.thread_time() - start) / 1e9


def cpu_seconds(function, *arguments):
    """Its result and its time, with that of the workers and of ptxas."""
    start = sum(os.times()[:4])
    result = function(*arguments)
    return result, sum(os.times()[:4]) - start


def time_steps(recipe, profile, settings):
    from tests.kit.absent_gpu import AbsentGpu

    jax.config.update("jax_platforms", "cpu")
    plan = llmdeploy.plan(recipe | {"profile": profile}, settings)
    card = AbsentGpu(plan.kernels.target, len(plan.profile.cards))
    del os.environ["MOSAIC_GPU_DUMP_PTXAS"]
    sites = Sites(plan, Devices(jax.devices()[0], card.devices))

    def reload(shape):
        staged = sites.staged(lowered_step(sites, shape))
        return [traced.lower() for _, traced in staged.traced.values()]

    def lower(shape):
        """Returns a job for each kernel. A start runs those side by side."""
        jobs = []
        lowered_step(sites, shape, SimpleNamespace(submit=lambda *job: jobs.append(job)))
        return jobs

    print("\n| Step, tokens | Worker, s | Reading it, s | Kernels, s | The slowest, s | XLA, s |")
    print("|---|---|---|---|---|---|")
    for shape in plan.capacity.steps:
        jobs, lowering = cpu_seconds(lower, shape)
        each = [cpu_seconds(*job)[1] for job in jobs]
        stages, reading = cpu_seconds(reload, shape)
        rest = sum(cpu_seconds(stage.compile)[1] for stage in stages)
        figures = (lowering, reading, sum(each), max(each, default=0), rest)
        print(f"| {shape.tokens} | {' | '.join(f'{x:.2f}' for x in figures)} |", flush=True)


def time_starts(recipe, settings, folder):
    (path := folder / "startup.yaml").write_text(json.dumps(recipe))
    for name in ("First", "Second"):
        start = time.perf_counter()
        with processes.server(path, *processes.settings(*settings)) as server:
            print(f"\n{name} start: {time.perf_counter() - start:.1f} s")
            print(*(line for line in server.log().splitlines() if " took " in line), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--absent", metavar="PROFILE")
    parser.add_argument("--set", nargs="*", default=[])
    args = parser.parse_args()
    print("| Repacking, GB/s a thread | For Pallas | For the CPU and XLA |\n|---|---|---|")
    for name in TYPES:
        rates = (f"{repack_rate(layout(FORMATS[name])):.1f}" for layout in (fragments, lanes))
        print(f"| {name} | {' | '.join(rates)} |", flush=True)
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
