"""A rehearsal of `python -m benchmarks.gpu` on the emulated profile."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import llmdeploy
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


def run_benchmark(folder, *options, **variables):
    model = micro_models.write("tiny-llama", folder / "micro.gguf")
    command = [sys.executable, "-m", "benchmarks.gpu", "--profile=emulated", f"--out={folder}/out"]
    command += ["--models", model, "--cases=1,1,0,1", *options]
    environment = processes.environment(**variables)
    done = subprocess.run(command, cwd=processes.ROOT, env=environment, capture_output=True)
    assert done.returncode < 2, done.stderr
    return done, json.loads((folder / "out/results.json").read_text())


def test_a_run_goes_on_after_a_crash(tmp_path):
    llama_bench = shutil.which("llama-bench", path=os.environ.get("LLAMA_CPP_BIN"))
    options = ["--only", "check", "routes", "cases", "peer"]
    if llama_bench:
        options.append(f"--llama-cpp={os.path.dirname(llama_bench)}")
    done, tables = run_benchmark(tmp_path, *options, **environment_with(CRASH, tmp_path))
    assert done.returncode == 1 and len(tables["Failures"]) == 2  # its check and its timing
    for name, row in tables["Routes of micro"].items():
        if name.endswith("attention with dependent launch"):
            assert row["check"] == "WRONG" and "139" in tables["Failures"][name]["problem"]
        else:
            assert row["check"] == "right" and row["us"] > 0 and 0 < row["% of limit"] < 100
    for variant in ("default", "tuned", "gemm"):
        row = tables["Cases"][f"micro, 1 x 1 at 0, {variant}"]
        assert row["decode"] > 0 and row["predicted decode"] > 0
        assert ("x llama.cpp" in row) == bool(llama_bench)
    assert 0 < tables["Models"]["micro, tuned"]["logits, % from gemm's"] < 1
    recipe = {"model": {"source": tmp_path / "micro.gguf"}, "profile": tmp_path / "out/tuned.toml"}
    assert "sm_90/Q8_0/1" in llmdeploy.plan(recipe).profile.tiles
    assert b"micro, 1 x 1 at 0, tuned" in done.stdout


def test_a_run_without_time_says_what_it_left_out(tmp_path):
    done, tables = run_benchmark(tmp_path, "--seconds=0")
    assert done.returncode == 0
    assert {row["outcome"] for row in tables["Stages"].values()} == {"out of time"}
