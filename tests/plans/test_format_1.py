"""Saved plans of format 1 are migrated to format 2 when they are opened."""

import json

import pytest

from llmdeploy.plans.saved import plan_as_json, read_plan
from tests.kit import processes
from tests.plans.stored import STORED, open_as_plan, stored_json

PLANS_BY_MODEL = "plans-1-by-architecture.json.gz"


@pytest.mark.quick
@pytest.mark.parametrize("name", list(stored_json(PLANS_BY_MODEL)))
def test_a_migrated_plan_has_the_blocks_of_a_fresh_one(example_plan, tmp_path, name):
    migrated = open_as_plan(stored_json(PLANS_BY_MODEL)[name], tmp_path)
    fresh = example_plan(name)
    assert migrated.model == fresh.model
    if fresh.draft:
        assert migrated.draft.model == fresh.draft.model
    if fresh.projector:
        assert migrated.projector.model == fresh.projector.model


def assert_contains(new, old):
    """JSON data must be equal, except that objects in `new` may have further keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_contains(new[key], value)
    else:
        assert new == old


@pytest.mark.quick
def test_a_migrated_plan_keeps_all_its_decisions():
    old = stored_json("plan-1.json")
    new = json.loads(plan_as_json(read_plan(STORED / "plan-1.json")))

    for key in old.keys() - {"format", "model", "capacity", "projector"}:
        assert_contains(new[key], old[key])
    for key in ("source", "site", "kernels", "tensors"):
        assert_contains(new["projector"][key], old["projector"][key])

    old_steps = [
        [step["tokens"], step["sequences"], step["rows"], step["pictured"] > 0]
        for step in old["capacity"].pop("steps")
    ]
    new_steps = [list(step.values()) for step in new["capacity"].pop("steps")]
    assert new_steps == old_steps
    old["capacity"]["bidirectional_image_tokens"] = old["capacity"].pop("image_span")
    assert new["capacity"] == old["capacity"] | {"spare_pages": 0, "host_cache_tokens": 0}


def test_a_plan_of_format_1_is_shown_applied_and_saved_again(tmp_path):
    old = stored_json("plan-1-smollm2.json.gz")
    (tmp_path / "old.json").write_text(json.dumps(old))

    shown = processes.run("plan", "old.json", "--out", "new.json", cwd=tmp_path)
    assert shown.returncode == 0, shown.stderr
    assert "llama, 30 layers" in shown.stdout
    new = json.loads((tmp_path / "new.json").read_text())
    assert new["format"] == 2
    assert new["memory"] == old["memory"]
    assert new["tensors"] == old["tensors"]

    def answer_from(plan_file):
        question = b"What is the capital of France? Answer in one sentence."
        result = processes.run("apply", plan_file, stdin=question, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return result.stdout

    answer = answer_from("old.json")
    assert "Paris" in answer
    assert answer_from("new.json") == answer
