"""The gemm kernels, compiled at real models' shapes for a Turing GPU, without one."""

import json
import subprocess
import sys

import pytest

from llmdeploy.spec.machine import has_plugin
from tests.kit.processes import ROOT, environment

pytestmark = [
    pytest.mark.gpu_kernels,
    pytest.mark.skipif(not has_plugin("cuda"), reason="needs JAX's CUDA plugin and ptxas"),
]


@pytest.fixture(scope="module")
def reports(model_file):
    """Compiles in a new process, since each can compile for only one architecture."""
    models = [model_file(name, 2) for name in ("llama-3-8b", "gpt-oss-20b")]
    command = [sys.executable, "-m", "tests.kit.gemm_on_card", "rtx-2080-ti", *models]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment())
    assert process.returncode == 0, process.stderr[-3000:]
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.fixture(scope="module")
def steps(reports):
    return {(report["name"], report["tokens"]): report for report in reports if "planned" in report}


def test_matvec_fuses_the_dequantization_of_every_type(reports):
    products = [report for report in reports if "planned" not in report]
    assert len(products) > 40
    for report in products:
        # Partial sums are a few floats for each row. One for each group would be 1/8 of a byte.
        assert report["temporary_bytes"] <= report["weights"] / 16, report
        assert report["launches"] <= 6 and not report["gemms"], report


def test_each_step_is_one_command_buffer_within_the_planned_scratch(steps):
    assert len(steps) == 4
    for (_, tokens), report in steps.items():
        assert report["top_level"] == ["kCommandBuffer"]
        assert report["updated_in_place"] >= report["planned"]["cache"]
        spare = report["planned"]["scratch"] - report["temporary_bytes"]
        assert spare >= 0 and (tokens == 1 or spare < 200 << 20)


@pytest.mark.parametrize(("name", "launches"), [("llama-3-8b", 46), ("gpt-oss-20b", 62)])
def test_decode_stores_no_dequantized_weights(steps, name, launches):
    report = steps[name, 1]
    assert report["temporary_bytes"] < 32 << 20  # attention's chunks, and cuBLAS's workspace
    assert report["launches"] <= launches  # for two layers, beside those within attention


@pytest.mark.parametrize("name", ["llama-3-8b", "gpt-oss-20b"])
def test_prefill_gives_cublas_float16_and_takes_float32(steps, name):
    gemms = steps[name, 2048]["gemms"]
    assert len(gemms) >= 2 * 9  # seven matrices and attention's two products, in each layer
    assert {tuple(types) for types in gemms} == {("f16", "f16", "f32")}
