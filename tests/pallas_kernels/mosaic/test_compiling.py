"""Compiles real cubins at real models' shapes, without a GPU, and checks what ptxas made."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from functools import cache

import pytest

from llmdeploy.spec.machine import has_plugin
from tests.kit import published_shapes
from tests.kit.processes import ROOT, environment
from tests.kit.published_settings import PUBLISHED

pytestmark = [
    pytest.mark.gpu_kernels,
    pytest.mark.skipif(not has_plugin("cuda"), reason="needs JAX's CUDA plugin and ptxas"),
]
# For each architecture, a card and the sizes of step to compile. The first and last share kernels.
CARDS = {
    "sm_86": ("rtx-3090", [1, 2048]),
    "sm_90": ("h200", [1, 16, 2048]),
    "sm_120": ("rtx-5090", [16]),
}
SERVING = ["serving.parallel=16", "serving.context=8k"]
PATH = os.pathsep.join([f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin", os.environ["PATH"]])
HAS_NVDISASM = shutil.which("nvdisasm", path=PATH)
# Weight types that dequantize in different ways. The last four have one k-step in each record.
SAMPLE_TYPES = "(Q4_K|IQ4_XS|IQ2_XS|MXFP4|Q8_0|F16|F32)"
# By model and the tokens of a step.
MAX_LAUNCHES_PER_LAYER = {
    ("llama-3-8b", 1): 5,
    ("llama-3-8b", 16): 7,
    ("gpt-oss-20b", 1): 7,
    ("gpt-oss-20b", 16): 10,
}


@pytest.fixture(scope="module")
def reports(model_file, tmp_path_factory):
    """Gives a job's reports by name. A process can compile for only one architecture."""
    models = [model_file(name, 2) for name in ("llama-3-8b", "gpt-oss-20b")]
    jobs = {
        name: [card, *models, "--tokens", *tokens, "--set", *SERVING]
        for name, (card, tokens) in CARDS.items()
    }
    placement = "placement=[{regex: 'exps|token_embd', to: host}, {regex: 'blk.0.attn', to: cpu}]"
    jobs["placed"] = ["gh200-96g", models[1], "--tokens", 1, "--set", *SERVING, placement]
    jobs["split"] = ["h200", models[0], "--tokens", 1, "--cards", 2, "--set", "split=tensor"]
    jobs["deepseek"] = ["h200", model_file("deepseek-v3.1", 5), "--tokens", 1, "--set", *SERVING]
    jobs["qwen"] = ["h200", model_file("qwen3.6-27b", 4), "--tokens", 1, "--set", *SERVING]
    jobs["copies"] = ["h200", model_file("qwen3.6-27b", 8), "--cache-copies", "--set", *SERVING]
    jobs["kernels"] = ["h200", "--only", f"{SAMPLE_TYPES} (wgmma|gemm|.*dependent)|attention"]
    jobs["wgmma"] = ["h200", "--tokens", 2048, "--only", "^MXFP4 wgmma"]
    jobs["int8"] = ["rtx-4090", "--tokens", 2048, "--only", "(Q4_K|Q6_K|Q8_0|MXFP4) int8"]
    jobs["xla"] = ["h200", models[0], "--tokens", 1, 256, "--set", "kernels=xla"]
    folder = tmp_path_factory.mktemp("published")

    def published_job(architecture, name):
        path = published_shapes.write(name, folder / f"{name}.gguf")
        return [CARDS[architecture][0], path, "--tokens", 1, 2048, "--set", *SERVING]

    def run(arguments):
        command = [sys.executable, "-m", "tests.kit.compile_for_card", *map(str, arguments)]
        env = environment(PATH=PATH)
        if HAS_NVDISASM and arguments[0] == "h200":
            env["MOSAIC_GPU_DUMP_SASS_CTRL"] = "1"
        process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env)
        assert process.returncode == 0, process.stderr[-3000:]
        return list(map(json.loads, process.stdout.splitlines()))

    return cache(lambda name, model=None: run(published_job(name, model) if model else jobs[name]))


def assert_no_spills_or_warnings(report):
    assert report["cubins"] and not report["warnings"], report
    assert not any(cubin["spilled_bytes"] for cubin in report["cubins"]), report


def cubins(reports, kernel):
    return [cubin for report in reports for cubin in report["cubins"] if cubin["kernel"] == kernel]


@pytest.mark.parametrize("architecture", CARDS)
def test_each_step_is_one_graph_without_spills(reports, architecture):
    steps = {(report["name"], report["tokens"]): report for report in reports(architecture)}
    assert len(steps) == 2 * len(CARDS[architecture][1])
    for report in steps.values():
        assert_no_spills_or_warnings(report)
        assert report["top_level"] == ["kCommandBuffer"]
        assert report["updated_in_place"] >= report["planned"]["cache"]
        assert report["temporary_bytes"] <= report["planned"]["scratch"]
    for step in steps.keys() & MAX_LAUNCHES_PER_LAYER.keys():
        assert steps[step]["launches_per_layer"] <= MAX_LAUNCHES_PER_LAYER[step], step


@pytest.mark.parametrize(("architecture", "expert_kernel"), [("sm_86", "mma"), ("sm_90", "wgmma")])
def test_prefill_takes_the_default_routes(reports, architecture, expert_kernel):
    steps = {report["name"]: report for report in reports(architecture) if report["tokens"] == 2048}
    assert cubins([steps["llama-3-8b"]], "dequantize")
    assert cubins([steps["gpt-oss-20b"]], expert_kernel)


def test_three_or_four_matvec_blocks_fit_an_sm(reports):
    registers = sorted(cubin["registers"] for cubin in cubins(reports("sm_90"), "matvec"))
    assert registers[len(registers) // 2] <= 128 and registers[-1] <= 168


def test_a_deepseek_layer_takes_16_launches(reports):
    (report,) = reports("deepseek")
    assert_no_spills_or_warnings(report)
    assert report["launches_per_layer"] <= 16


@pytest.mark.skipif(not HAS_NVDISASM, reason="needs nvdisasm")
@pytest.mark.parametrize("job", ["wgmma", "sm_90", "kernels"])
def test_no_register_is_written_under_a_running_wgmma(reports, job):
    kernels = cubins(reports(job), "wgmma")
    assert kernels and all(cubin["wgmmas"] and not cubin["hazards"] for cubin in kernels)


@pytest.mark.skipif(not HAS_NVDISASM, reason="needs nvdisasm")
def test_a_dependent_launch_reads_only_weights_before_its_wait(reports):
    dependent = [report for report in reports("kernels") if "dependent" in report["name"]]
    kernels = [cubin for report in dependent for cubin in report["cubins"]]
    assert len(kernels) > 10
    assert all(cubin["dependent_launch"] and not cubin["hazards"] for cubin in kernels)


@pytest.mark.skipif(not HAS_NVDISASM, reason="needs nvdisasm")
def test_kernels_that_update_a_state_make_no_constant_loads(reports):
    for kernel in ("delta_rule", "attention"):
        assert [cubin["constant_loads"] for cubin in cubins(reports("qwen"), kernel)] == [0]
    assert all(cubin["constant_loads"] for cubin in cubins(reports("qwen"), "matvec"))


@pytest.mark.parametrize("architecture", ["sm_86", "sm_90"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models_compile_without_spills(reports, request, architecture, name):
    if name in ("qwen3-next-80b", "minimax-m2") and architecture == "sm_86":
        request.applymarker(pytest.mark.xfail(reason="the experts' mma spills", strict=True))
    steps = reports(architecture, name)
    assert len(steps) == 2
    for report in steps:
        assert_no_spills_or_warnings(report)
        assert report["updated_in_place"] >= report["planned"]["cache"]
        assert report["temporary_bytes"] <= report["planned"]["scratch"]


def test_cache_copies_work_in_place(reports):
    assert len(reports("copies")) == 5
    assert all(report["temporary_bytes"] <= 64 << 20 for report in reports("copies"))


def test_the_int8_route_spills_little(reports):
    kernels = cubins(reports("int8"), "mma_int8")
    assert len(kernels) == 4 and max(cubin["spilled_bytes"] for cubin in kernels) <= 192


def test_hopper_steps_have_the_planned_scratch(reports):
    steps = {(report["name"], report["tokens"]): report for report in reports("sm_90")}
    for largest in (steps["llama-3-8b", 2048], steps["gpt-oss-20b", 2048]):
        assert largest["planned"]["scratch"] - largest["temporary_bytes"] < 100 << 20


def test_host_experts_are_read_in_place_beside_a_stage_on_the_cpu(reports):
    (report,) = reports("placed")
    assert_no_spills_or_warnings(report)
    assert report["pinned_bytes"] > 800 << 20
    assert max(report["copied_from_host"], default=0) < 1 << 20
    assert report["temporary_bytes"] < 10 << 20


def test_tensor_parallel_has_two_all_reduces_in_each_layer(reports):
    (report,) = reports("split")
    assert_no_spills_or_warnings(report)
    assert report["collectives"] == 4


def test_each_kind_of_type_and_head_size_compiles_without_spills(reports):
    assert len(reports("kernels")) > 20
    for report in reports("kernels"):
        assert_no_spills_or_warnings(report)


def test_plain_xla_keeps_its_temporaries_within_the_plan(reports):
    decode, prefill = reports("xla")
    # Decode may store the scales of the largest matrix, but never its weights.
    assert decode["temporary_bytes"] < 150 << 20
    assert prefill["temporary_bytes"] <= prefill["planned"]["scratch"]
