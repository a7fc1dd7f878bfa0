"""A rehearsal of `python -m benchmarks.gpu` on the emulated profile."""

import json
import os
import shutil
import subprocess
import sys

import jax
import pytest

import llmdeploy
from benchmarks.gpu.timeline import gpu_events, kernel_table
from tests.kit import micro_models, processes
from tests.kit.planted_faults import environment_with

pytestmark = pytest.mark.gpu_kernels

CRASH = """
from pallas_kernels.mosaic.emulator import Emulated
attention = ops.attention
def crashing(target, *rest):
    if isinstance(target.threads, Emulated) and target.tile.dependent_launch:
        os._exit(139)
    return attention(target, *rest)
ops.attention = crashing
"""


def rehearse(folder, *options, **variables):
    model = micro_models.write("tiny-llama", folder / "micro.gguf")
    command = [sys.executable, "-m", "benchmarks.gpu", "--profile=emulated", f"--out={folder}/out"]
    command += ["--models", model, "--cases=1,1,0,1", *options]
    environment = processes.environment(**variables)
    done = subprocess.run(command, cwd=processes.ROOT, env=environment, capture_output=True)
    assert done.returncode < 2, done.stderr
    return done, json.loads((folder / "out/results.json").read_text())


def test_a_run_goes_on_after_a_crash(tmp_path):
    peer = shutil.which("llama-bench", path=os.environ.get("LLAMA_CPP_BIN"))
    options = ["--only", "check", "routes", "cases", "peer"]
    options += [f"--llama-cpp={os.path.dirname(peer)}"] if peer else []
    done, tables = rehearse(tmp_path, *options, **environment_with(CRASH, tmp_path))
    assert done.returncode == 1 and len(tables["Failures"]) == 2  # its check and its timing
    for name, row in tables["Routes of micro"].items():
        if name.endswith("attention with dependent launch"):
            assert row["check"] == "WRONG" and "139" in tables["Failures"][name]["problem"]
        else:
            assert row["check"] == "right" and row["us"] > 0 and 0 < row["% of limit"] < 100
    for variant in ("default", "tuned", "gemm"):
        row = tables["Cases"][f"micro, 1 x 1 at 0, {variant}"]
        assert row["decode"] > 0 and row["predicted decode"] > 0
        assert ("x llama.cpp" in row) == bool(peer)
    assert 0 < tables["Models"]["micro, tuned"]["logits, % from gemm's"] < 1
    recipe = {"model": {"source": tmp_path / "micro.gguf"}, "profile": tmp_path / "out/tuned.toml"}
    assert "sm_90/Q8_0/1" in llmdeploy.plan(recipe).profile.tiles
    assert b"micro, 1 x 1 at 0, tuned" in done.stdout


def test_a_run_without_time_says_what_it_left_out(tmp_path):
    done, tables = rehearse(tmp_path, "--seconds=0")
    assert done.returncode == 0
    assert {row["outcome"] for row in tables["Stages"].values()} == {"out of time"}


def test_a_timeline_is_matched_with_the_step(model_file):
    model = {"source": model_file("llama-3-8b", 1), "weights": "random"}
    plan = llmdeploy.plan({"model": model, "profile": "h100"})
    names = ["loop_fusion_3", "matvec_mosaic_gpu_kernel", "attention_mosaic_gpu_kernel"]
    # Each event's name, start and duration in microseconds. The last starts early.
    kernels = [(0, 0, 2), (1, 3, 5), (2, 8, 5), (1, 13, 5), (1, 18, 30), (1, 48, 20), (1, 60, 158)]
    events = " ".join(
        f"events {{ metadata_id: {name + 1} offset_ps: {start}000000 duration_ps: {us}000000 }}"
        for name, start, us in [(name, start + 1, us) for name, start, us in kernels]
    )
    metadata = " ".join(
        f'event_metadata {{ key: {i} value {{ id: {i} name: "{name}" }} }}'
        for i, name in enumerate(names, 1)
    )
    text = f'planes {{ name: "/device:GPU:0" lines {{ name: "Stream #7" {events} }} {metadata} }}'
    data = jax.profiler.ProfileData.from_text_proto(text)
    table = kernel_table(plan, plan.capacity.steps[0], gpu_events(data))
    head = table["matvec, 1 in project(Q6_K 128256x4096) for 1 token"]
    assert len(table) == 7 and head["us each"] == pytest.approx(150)
    assert head["GB/s"] == pytest.approx(128256 * 4096 * 210 / 256 / 150e3)
    assert head["% of limit"] == pytest.approx(100 * head["GB/s"] / 3350)
    assert sum(row["idle us before"] for row in table.values()) == pytest.approx(1)
