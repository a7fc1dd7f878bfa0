"""Steps that workers lower, as on a GPU, are those that this process would trace itself."""

import pickle
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import llmdeploy
from llmdeploy import storage
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.runner import lowering, model_runner
from llmdeploy.runner.sites import Devices, Sites
from tests.kit import processes
from tests.kit.logits import generate_greedy, random_tokens, recipe
from tests.kit.reference import Reference

CASES = {
    "cpu, pinned and two gpus": {
        "placement": [
            {"regex": "blk.0.*down_exps", "to": "cpu"},
            {"regex": "up_exps", "to": "host"},
            {"regex": r"blk\.1\.", "to": "gpu:1"},
        ]
    },
    "tensor parallel": {"split": "tensor"},
}


# A second start runs in a new process, which has linked no CPU kernel yet.
SECOND_START = """
import pickle, sys, llmdeploy
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.runner import lowering, model_runner
from tests.kit.logits import greedy_ids, random_tokens
ModelPlan.lowers_in_workers = True
model_runner.trace_step = lowering._lower_in_worker = None
with open(sys.argv[1], "rb") as file, llmdeploy.load(pickle.load(file)) as llm:
    print(greedy_ids(llm, random_tokens(20), 3))
"""


def job_for(plan, shape=0):
    return lowering.LoweringJob(plan, plan.capacity.steps[shape], local_gpus=(0,))


@pytest.mark.parametrize("keys", CASES.values(), ids=CASES)
def test_lowered_steps_are_right_and_a_second_start_traces_none(
    model_file, monkeypatch, tmp_path, keys
):
    path = model_file("tiny-qwen3moe")
    keys = recipe(path, "cpu", context=64, parallel=1) | keys | {"profile": "emulated"}
    plan = llmdeploy.plan(keys)
    steps = plan.capacity.steps[0], plan.capacity.steps[-1]  # each step costs a process
    plan = plan.model_copy(update={"capacity": plan.capacity.model_copy(update={"steps": steps})})
    monkeypatch.setattr(ModelPlan, "lowers_in_workers", True)
    monkeypatch.setattr(model_runner, "trace_step", None)
    with llmdeploy.load(plan) as llm:
        request = generate_greedy(llm, random_tokens(20), 3)
        for pool, actual in llm.memory().items():
            assert actual["scratch"] <= plan.memory[pool].scratch
    expected = Reference(path).logits(request.tokens)[19:-1]
    assert np.abs(np.stack(request.logits) - expected).max() < 2e-3
    saved = tmp_path / "plan.pickle"
    saved.write_bytes(pickle.dumps(plan))
    command = [sys.executable, "-c", SECOND_START, saved]
    done = subprocess.run(command, capture_output=True, text=True, env=processes.environment())
    assert done.stdout.strip() == str(request.tokens[20:]), done.stderr


@pytest.mark.quick
def test_whatever_changes_a_step_changes_its_key(tiny, monkeypatch):
    def plan(*settings):
        return llmdeploy.plan({"model": {"source": tiny}, "profile": "h100"}, settings)

    job = job_for(plan())
    assert job.cache_path({}) == job_for(plan("serving.port=1")).cache_path({"HOME": "elsewhere"})
    tuned = "profile.tiles={sm_90/Q4_K/1: {columns: 512}}"
    changes = ["serving.parallel=2", "quantization.kv_cache=f32", "profile=rtx-4090", tuned]
    paths = [job.cache_path({}), job_for(plan(), shape=1).cache_path({})]
    paths += [job_for(plan(change)).cache_path({}) for change in changes]
    paths += [
        job.cache_path({name: "1"}) for name in ("XLA_FLAGS", "JAX_ENABLE_X64", "MOSAIC_GPU_X")
    ]
    assert f"jax {jax.__version__}" in lowering.package_versions()
    for name in ("package_versions", "source_digest"):
        monkeypatch.setattr(lowering, name, lambda: "changed")
        paths.append(job.cache_path({}))
    assert len(set(paths)) == len(paths)


@pytest.mark.quick
def test_the_source_digest_covers_code_and_tile_tables(tmp_path, monkeypatch):
    for package in ("llmdeploy", "pallas_kernels"):
        shutil.copytree(processes.ROOT / package, tmp_path / package)
    monkeypatch.setattr(storage, "_PACKAGE", tmp_path / "llmdeploy")
    digests = [storage.source_digest.__wrapped__()]
    for name in ("llmdeploy/errors.py", "pallas_kernels/gate.py", "pallas_kernels/tiles.toml"):
        (tmp_path / name).write_text("changed")
        digests.append(storage.source_digest.__wrapped__())
    assert len(set(digests)) == 4


def test_a_worker_that_fails_says_why(tiny):
    plan = llmdeploy.plan({"model": {"source": tiny}, "profile": "emulated"})
    sites = Sites(plan.model_copy(update={"tensors": {}}), Devices(jax.devices()[0]))
    with pytest.raises(llmdeploy.LlmdeployError, match="(?s)1 tokens failed.*IndexError"):
        lowering.load_lowered_step(sites, plan.capacity.steps[0])


@pytest.mark.quick
def test_a_worker_lowers_for_rocm(tiny):
    plan = llmdeploy.plan({"model": {"source": tiny}, "profile": "mi300x"})
    sites = Sites(plan, Devices(jax.devices()[0], jax.devices()[1:2]))
    staged = sites.prepare(lowering.load_lowered_step(sites, plan.capacity.steps[0]))
    ((_, traced),) = staged.traced.values()
    assert "call_exported" in traced.lower(lowering_platforms=("rocm",)).as_text()
    with pytest.raises(ValueError, match="exported for platforms"):
        traced.lower(lowering_platforms=("cpu",))
