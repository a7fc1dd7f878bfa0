"""The step for an AMD card lowers without that card."""

import re

import jax

import llmdeploy
from llmdeploy.runner.model_runner import stage_step
from llmdeploy.runner.sites import Devices, Sites


def test_the_gemm_step_lowers_for_rocm_without_custom_kernels(model_file):
    model = {"source": model_file("gpt-oss-20b", layers=2)}
    plan = llmdeploy.plan({"model": model, "profile": "mi300x"})
    assert plan.kernels.family == "gemm"
    cpu, *gpus = jax.devices()
    sites = Sites(plan, Devices(cpu, gpus))
    for shape in plan.capacity.steps:
        ((_, traced),) = stage_step(sites, shape).traced.values()
        text = traced.lower(lowering_platforms=("rocm",)).as_text()
        assert set(re.findall(r"custom_call @(\w+)", text)) <= {"LayoutConstraint"}
