"""Real cubins for cards that are not there, at the real models' shapes."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmdeploy.spec.machine import has_plugin
from tests.kit.processes import ROOT, environment

pytestmark = pytest.mark.skipif(not has_plugin("cuda"), reason="needs JAX's CUDA plugin and ptxas")
CARDS = {"sm_86": "rtx-3090", "sm_90": "h200", "sm_120": "rtx-5090"}
SERVING = ["serving.parallel=16", "serving.context=8k"]


@pytest.fixture(scope="module")
def reports(model_file):
    """One process for each job, since a process can compile for only one architecture."""
    models = [model_file(name, 2) for name in ("llama-3-8b", "gpt-oss-20b")]
    jobs = {
        name: [card, *models, "--tokens", 1, 16, 2048, "--set", *SERVING]
        for name, card in CARDS.items()
    }
    experts = "placement=[{regex: 'exps|token_embd', to: host}, {regex: 'blk.0.attn', to: cpu}]"
    jobs["placed"] = ["gh200-96g", models[1], "--tokens", 1, "--set", *SERVING, experts]
    jobs["split"] = ["h200", models[0], "--tokens", 1, "--cards", 2, "--set", "split=tensor"]
    jobs["kernels"] = ["h200"]
    jobs["xla"] = ["h200", models[0], "--tokens", 1, 256, "--set", "kernels=xla"]

    def run(arguments):
        command = [sys.executable, "-m", "tests.kit.compile_for_card", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment())
        assert done.returncode == 0, done.stderr[-3000:]
        return list(map(json.loads, done.stdout.splitlines()))

    with ThreadPoolExecutor(2) as pool:
        futures = {name: pool.submit(run, arguments) for name, arguments in jobs.items()}
        yield lambda name: futures[name].result()


def assert_clean(report):
    assert report["cubins"] and not report["warnings"], report
    assert not any(cubin["spilled_bytes"] for cubin in report["cubins"]), report


@pytest.mark.parametrize("architecture", CARDS)
def test_each_step_is_one_graph_without_spills(reports, architecture):
    steps = {(report["name"], report["tokens"]): report for report in reports(architecture)}
    assert len(steps) == 6
    for report in steps.values():
        assert_clean(report)
        assert report["top_level"] == ["kCommandBuffer"]
        assert report["updated_in_place"] >= report["planned"]["cache"]
        assert report["temporary_bytes"] <= report["planned"]["scratch"]
    assert steps["llama-3-8b", 1]["launches_per_layer"] == 7
    used = {cubin["kernel"] for cubin in steps["llama-3-8b", 2048]["cubins"]}
    assert ("wgmma" if architecture == "sm_90" else "mma") in used


def test_hopper_steps_have_the_planned_scratch(reports):
    steps = {(report["name"], report["tokens"]): report for report in reports("sm_90")}
    for largest in (steps["llama-3-8b", 2048], steps["gpt-oss-20b", 2048]):
        assert largest["planned"]["scratch"] - largest["temporary_bytes"] < 100 << 20


def test_host_experts_are_read_in_place_beside_a_stage_on_the_cpu(reports):
    (report,) = reports("placed")
    assert_clean(report)
    assert (
        report["pinned_bytes"] > 800 << 20 and max(report["copied_from_host"], default=0) < 1 << 20
    )
    assert report["temporary_bytes"] < 10 << 20


def test_a_tensor_split_sums_twice_in_each_layer(reports):
    (report,) = reports("split")
    assert_clean(report)
    assert report["collectives"] == 4


def test_every_type_and_head_size_compiles_without_spills(reports):
    assert len(reports("kernels")) > 30
    for report in reports("kernels"):
        assert_clean(report)


def test_plain_xla_keeps_its_temporaries_within_the_plan(reports):
    decode, prefill = reports("xla")
    assert (
        decode["temporary_bytes"] < 150 << 20
    )  # the scales of the largest matrix, never its weights
    assert prefill["temporary_bytes"] <= prefill["planned"]["scratch"]
