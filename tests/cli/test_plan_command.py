"""`llmdeploy plan`, on a model with the shapes of Llama 3 8B."""

import json

import pytest

import llmdeploy
from llmdeploy.plans.serialization import from_saved, to_saved
from tests.kit.processes import run, settings


@pytest.fixture
def recipe_8b(model_file, tmp_path):
    path = tmp_path / "big.yaml"
    path.write_text(f"model: {{source: {model_file('llama-3-8b')}}}\n")
    return path


@pytest.mark.quick
def test_plan_shows_another_machine_and_never_imports_jax(recipe_8b):
    result = run("plan", recipe_8b, "--set", "profile=h100", PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0
    imports = result.stderr
    assert " numpy\n" in imports and " jax\n" not in imports and "jaxlib" not in imports
    assert max(map(len, result.stdout.splitlines())) <= 100
    for expected in ("gpu:0  █", "0-31    attention     gpu:0", "pallas", "sm_90", "tokens/s"):
        assert expected in result.stdout


def test_plan_json_is_printed_also_when_it_does_not_fit(recipe_8b):
    too_large = ("profile=rtx-3070", "serving.context=64k", "placement=[{match: '*', to: gpu}]")
    result = run("plan", recipe_8b, "--json", *settings(*too_large))
    plan = json.loads(result.stdout)
    assert (result.returncode, plan["fits"]) == (3, False) and "too little" in result.stderr
    gpu = plan["memory"]["gpu:0"]
    assert set(gpu) == {"capacity", "weights", "cache", "scratch", "reserve"}
    # Layers, keys and values, KV heads, head_dim, bytes of float16, one context.
    assert gpu["cache"] == 32 * 2 * 8 * 128 * 2 * 65536
    assert gpu["weights"] == sum(tensor["bytes"]["gpu:0"] for tensor in plan["tensors"].values())
    assert plan["tensors"]["blk.3.ffn_up.weight"]["type"] == "Q4_K"
    assert plan["predicted"]["prefill_tps"] > plan["predicted"]["decode_tps"] > 0


@pytest.mark.parametrize(
    ("profile", "family"),
    [("v100", "gemm"), ("mi300x", "gemm"), ("rtx-3070", "pallas"), ("cpu", "cpu")],
)
def test_the_profile_decides_the_kernels_and_an_unstated_context_fits(recipe_8b, profile, family):
    plan = llmdeploy.plan(recipe_8b, [f"profile={profile}", "profile.host.memory=64 GiB"])
    assert plan.fits and plan.kernels.family == family
    assert plan.capacity.context == 8192
    assert from_saved(to_saved(plan)) == plan


def test_output_is_utf8_in_any_locale(tiny_recipe):
    result = run("plan", tiny_recipe, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert result.returncode == 0 and "█" in result.stdout
