"""`plan --out` saves a plan, and `apply` runs it."""

import json

from llmdeploy.plans.saved import read_plan
from tests.kit.processes import run


def test_a_saved_plan_repeats_and_notices_a_changed_model(recipe, tmp_path):
    first, second = tmp_path / "a.json", tmp_path / "b.json"
    for seed, path in enumerate((first, second)):
        arguments = ["plan", recipe, "--out", path, "--set", "serving.mode=batch"]
        assert run(*arguments, PYTHONHASHSEED=str(seed)).returncode == 0
    assert first.read_bytes() == second.read_bytes()
    assert run("plan", recipe, "--out", recipe).returncode == 2 and "name:" in recipe.read_text()

    second.write_text(first.read_text().replace("\n", "\r\n"), "utf-8-sig")
    assert read_plan(second) == read_plan(first)
    result = run("apply", second, stdin=b'{"prompt": "a", "max_tokens": 1}')
    assert json.loads(result.stdout)["response"]["body"]["model"] == "my/model 1"

    with (tmp_path / "m.gguf").open("r+b") as model:
        model.seek(5_000_001)
        model.write(b"other")
    result = run("apply", first)
    assert result.returncode == 2 and "m.gguf has changed since" in result.stderr
    second.write_text(first.read_text().replace('"format": 2', '"format": 9'))
    assert "format 9" in run("apply", second).stderr
