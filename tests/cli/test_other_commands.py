"""`bench`, `schema` and `profile`, and what all commands do with bad input."""

import json

import pytest

from tests.kit.processes import run


@pytest.mark.quick
def test_bad_input_exits_with_2(tiny_recipe):
    for arguments in (
        ["plan", "nothing.yaml"],
        ["apply", tiny_recipe, "--set", "kernels=pallas"],
        ["bench", tiny_recipe, "--prompt", "9k"],
    ):
        result = run(*arguments)
        assert (result.returncode, result.stdout) == (2, "")
        assert result.stderr.startswith("error: ")


def test_bench_times_every_combination_with_random_weights(model_file, tmp_path):
    recipe = tmp_path / "r.yaml"
    recipe.write_text(f"model: {{source: {model_file('gpt-oss-20b', 2)}, weights: random}}")
    options = "--prompt 8 --gen 2 --depth 0,70 --streams 1,3 --repeat 1 --json"
    rows = json.loads(run("bench", recipe, *options.split()).stdout)
    cases = [(row["prompt"], row["gen"], row["depth"], row["streams"]) for row in rows]
    assert cases == [(8, 2, depth, streams) for depth in (0, 70) for streams in (1, 3)]
    assert all(row["prefill_tps"] > 0 and row["decode_tps"] > 0 for row in rows)


@pytest.mark.quick
def test_schema_and_profiles_print():
    assert json.loads(run("schema").stdout)["title"] == "Recipe"
    assert "radeon-8060s" in run("profile", "list").stdout
    assert 'architecture = "sm_89"' in run("profile", "show", "RTX-4090").stdout
