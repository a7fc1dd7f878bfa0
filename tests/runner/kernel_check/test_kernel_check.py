"""The check that a first start makes, with the kernels in the emulator."""

import json
import re
import shlex
from dataclasses import replace

import jax
import pytest

import llmdeploy
from llmdeploy.runner.kernel_check import passed
from llmdeploy.runner.kernel_check.calls import size_of, step_calls
from llmdeploy.runner.kernel_check.outline import outline, with_tiles
from llmdeploy.runner.kernel_check.shrinking import small_versions
from llmdeploy.runner.kernel_check.trials import trials_of
from llmdeploy.tune.command import calls_of
from llmdeploy.tune.search import on_route
from pallas_kernels.tiles import Tile
from tests.kit import micro_models, processes
from tests.kit.planted_faults import environment_with

pytestmark = pytest.mark.gpu_kernels

WRONG_WITHOUT_INT8 = """
matmul = ops.matmul
ops.matmul = lambda target, *rest: matmul(target, *rest) * (1 if target.tile.int8 else 1.05)
"""
WRONG_IN_PREFILL = """
to_operand = project.to_operand
project.to_operand = lambda x, dtype: to_operand(x.at[:, -1].set(0), dtype)
"""


@pytest.fixture
def recipe(tmp_path):
    model = {"source": str(micro_models.write("tiny-llama", tmp_path / "micro.gguf", ff=576))}
    settings = {"profile": "emulated", "kernels": "pallas"}
    serving = {"context": 64, "parallel": 1}
    (path := tmp_path / "micro.yaml").write_text(
        json.dumps({"model": model, "serving": serving} | settings)
    )
    return path


def test_a_wrong_kernel_stops_the_start_and_the_advice_avoids_it(recipe, tmp_path):
    variables = environment_with(WRONG_WITHOUT_INT8, tmp_path)
    done = processes.run("apply", recipe, "--set=serving.mode=chat", stdin=b"hi", **variables)
    assert done.returncode == 1, done.stderr
    assert re.search(r"wgmma .*in feed_forward\(Q8_0 .* tokens differs from the ref", done.stderr)
    assert "for 1 token" not in done.stderr
    advice = shlex.split(done.stderr.partition("Use them with:")[2])
    assert advice[0] == "--set" and "int8: true" in advice[1]
    # Looking for that advice has checked everything that it uses.
    with processes.server(recipe, *advice, env=processes.environment(**variables)) as server:
        body = {"prompt": list(range(100, 120)), "max_tokens": 1}
        assert processes.raw(server, "POST", "/v1/completions", body)[0] == 200
        assert "Checking the kernels" not in server.log()


def test_a_wrong_gemm_kernel_leaves_the_reference_kernels(recipe, tmp_path):
    variables = environment_with(WRONG_IN_PREFILL, tmp_path)
    done = processes.run(
        "bench", recipe, "--set=kernels=gemm", "--prompt=8", "--gen=1", **variables
    )
    assert done.returncode == 1 and not done.stdout
    assert "in feed_forward(Q8_0" in done.stderr and done.stderr.endswith("--set kernels=xla\n")


def problems(kernels, call):
    cpu = jax.devices("cpu")[0]
    return [trial.problem(trial.compile(cpu), cpu) for trial in trials_of(kernels, call)]


def emulated_plan(path, *settings):
    recipe = {"model": {"source": path}, "profile": "emulated", "kernels": "pallas"}
    return llmdeploy.plan(recipe | {"serving": {"context": 256, "parallel": 2}}, settings)


def first_call(plan, operation, tokens):
    return next(call for call in calls_of(plan, [tokens]) if call.operation == operation)


@pytest.mark.parametrize(
    ("name", "setting", "operation", "tokens"),
    [
        ("tiny-gemma4", "quantization.kv_cache=q4_0", "attend", 4),
        ("tiny-deepseek2", "split=expert", "fused_moe", 1),
        ("tiny-deepseek2", "split=tensor", "project_heads", 1),
        ("tiny-qwen35-mtp", "serving.speculative.type=mtp", "delta_rule", 4),
    ],
)
def test_right_kernels_pass(model_file, name, setting, operation, tokens):
    plan = emulated_plan(model_file(name), setting)
    assert not any(problems(plan.kernels, first_call(plan, operation, tokens)))


def test_a_cache_that_is_not_written_is_found(tiny, monkeypatch):
    from pallas_kernels.mosaic.ops import MosaicOps

    attend = MosaicOps.attend

    def forgetful(self, qkv, cache, heads, at, sinks, norms):
        return attend(self, qkv, cache, heads, at, sinks, norms)[0], cache

    plan = emulated_plan(tiny)
    call = first_call(plan, "attend", 4)
    monkeypatch.setattr(MosaicOps, "attend", forgetful)
    assert "differs from the reference" in problems(plan.kernels, call)[0]


def test_dependent_launch_is_checked_behind_another_kernel(tiny):
    plan = emulated_plan(tiny)
    call = first_call(plan, "project", 1)
    early = on_route(plan.kernels, call, "matvec with dependent launch")
    for kernels, launches in ((plan.kernels, 1), (early, 2)):
        (trial,) = trials_of(kernels, call)
        assert trial.compile(jax.devices("cpu")[0]).as_text().count("custom-call(") == launches
    assert problems(early, call) == [None]


@pytest.mark.parametrize("name", ["llama-3-8b", "gpt-oss-120b", "deepseek-v3.1"])
def test_small_versions_run_the_real_code_on_few_weights(model_file, name):
    model = {"source": model_file(name, 4), "weights": "random"}
    plan = llmdeploy.plan({"model": model, "profile": "h100", "serving": {"parallel": 16}})
    for call in calls_of(plan, [1, 16, 2048]):
        real, versions = outline(plan.kernels, call), small_versions(plan.kernels, call)
        checked = {launch for version in versions for launch in outline(*version).launches}
        assert checked >= set(real.launches), call
        for kernels, small in versions:
            tiles = outline(kernels, small).tiles
            assert [tile for _, tile in tiles] == [tile for _, tile in real.tiles]
            assert [m.format for m in small.matrices] == [m.format for m in call.matrices]
            state = small.arguments.get(small.state_name)
            assert size_of([small.matrices, state]) < 128 << 20  # a plan leaves 256 MiB unused


def test_a_large_network_is_checked_in_halves(tiny, monkeypatch):
    monkeypatch.setattr("llmdeploy.runner.kernel_check.shrinking._LARGEST_WHOLE_MLP", 0)
    plan = emulated_plan(tiny)
    assert problems(plan.kernels, first_call(plan, "feed_forward", 1)) == [None, None]


def test_what_has_passed_is_checked_again_after_any_change(tiny, monkeypatch):
    plan = emulated_plan(tiny)
    kernels, call = plan.kernels, step_calls(plan, plan.capacity.steps[0])[1]
    subject, ((key, tile),) = passed.subject_of(kernels, call), outline(kernels, call).tiles
    passed.Passed(kernels).add(subject)
    assert subject in passed.Passed(kernels)
    assert subject == passed.subject_of(with_tiles(kernels, {"sm_90/Q4_0/8": Tile(64)}), call)
    assert subject != passed.subject_of(
        with_tiles(kernels, {key: replace(tile, prefetch=16)}), call
    )
    for name in ("source_digest", "package_versions", "machine.driver_version"):
        with monkeypatch.context() as changed:
            changed.setattr(f"{passed.__name__}.{name}", lambda *_: "another")
            assert subject not in passed.Passed(kernels)
