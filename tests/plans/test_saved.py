"""Saved plans: format 2, and the migration from format 1.

The files of format 1 in `tests/stored/` were written by release 0.2.0.
"""

import gzip
import json
import random
from pathlib import Path

import pytest

import llmdeploy
from llmdeploy.plans.saved import plan_as_json, read_plan
from tests.kit import processes
from tests.kit.projectors import GEMMA, QWEN

STORED = Path(__file__).parents[1] / "stored"
TWO_GPUS = {"extends": "rtx-3090", "gpus": {"0": {"count": 2}}}
# Each model's split and speculation in `plans-1-by-architecture.json.gz`, and its projector.
CASES = {
    "tiny-llama": ("tensor", None, None),
    "tiny-qwen3moe": ("layer", "draft", None),
    "tiny-gpt-oss": ("tensor", None, None),
    "tiny-deepseek2": ("expert", None, None),
    "tiny-qwen35-mtp": ("tensor", "mtp", None),
    "tiny-gemma4": ("tensor", None, GEMMA),
}


def stored_json(name):
    data = (STORED / name).read_bytes()
    return json.loads(gzip.decompress(data) if name.endswith(".gz") else data)


def reopened(data, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(data))
    return read_plan(tmp_path / "plan.json")


@pytest.fixture
def plan_of(model_file, projector_file):
    def make(name, split, speculation, projector):
        model = {"source": model_file(name)}
        serving = {"context": 1024}
        if projector:
            model["projector"] = projector_file(projector)
        if speculation:
            serving["speculative"] = {"type": speculation}
        if speculation == "draft":
            serving["speculative"]["source"] = str(model_file("tiny-qwen3"))
        return llmdeploy.plan(
            {"model": model, "profile": TWO_GPUS, "split": split, "serving": serving}
        )

    return make


@pytest.mark.quick
@pytest.mark.parametrize(
    "case",
    [*((name, *case) for name, case in CASES.items()), ("tiny-qwen35moe", "expert", None, QWEN)],
    ids=lambda case: case[0],
)
def test_a_plan_comes_back_equal(plan_of, tmp_path, case):
    plan = plan_of(*case)
    again = reopened(json.loads(plan_as_json(plan)), tmp_path)
    assert again == plan
    assert plan_as_json(again) == plan_as_json(plan)


@pytest.mark.quick
@pytest.mark.parametrize("name", CASES)
def test_format_1_gives_the_blocks_that_the_models_file_gives(plan_of, tmp_path, name):
    migrated = reopened(stored_json("plans-1-by-architecture.json.gz")[name], tmp_path)
    fresh = plan_of(name, *CASES[name])
    assert migrated.model == fresh.model
    for part in ("draft", "projector"):
        if getattr(fresh, part):
            assert getattr(migrated, part).model == getattr(fresh, part).model


@pytest.mark.quick
def test_format_1_keeps_all_its_decisions(tmp_path):
    old = stored_json("plan-1.json")
    new = json.loads(plan_as_json(read_plan(STORED / "plan-1.json")))

    def contains(now, then):
        if isinstance(then, dict):
            return all(contains(now[key], value) for key, value in then.items())
        return now == then

    renamed = {"format", "model", "capacity", "projector"}
    assert contains(new, {key: old[key] for key in old.keys() - renamed})
    assert contains(
        new["projector"],
        {key: old["projector"][key] for key in ("source", "site", "kernels", "tensors")},
    )
    old_steps = old["capacity"].pop("steps")
    assert [list(step.values()) for step in new["capacity"].pop("steps")] == [
        [step["tokens"], step["sequences"], step["rows"], step["pictured"] > 0]
        for step in old_steps
    ]
    old["capacity"]["bidirectional_image_tokens"] = old["capacity"].pop("image_span")
    assert new["capacity"] == old["capacity"]


@pytest.mark.quick
def test_format_2_opens_whole_and_is_written_the_same(tmp_path):
    """If this fails, a change would break users' files. Give new keys defaults, or migrate."""
    stored = stored_json("plan-2.json.gz")
    assert json.loads(plan_as_json(reopened(stored, tmp_path))) == stored


@pytest.mark.quick
@pytest.mark.parametrize("name", ["plan-1.json", "plan-2.json.gz"])
def test_a_damaged_plan_opens_or_is_refused_by_name(tmp_path, name):
    rng = random.Random(0)
    refused = 0
    for _ in range(150):
        data = container = stored_json(name)
        while True:
            keys = list(container) if isinstance(container, dict) else range(len(container))
            key = rng.choice(keys)
            if (
                not container[key]
                or not isinstance(container[key], dict | list)
                or rng.random() < 0.2
            ):
                break
            container = container[key]
        container[key] = rng.choice([None, 0, -1, 3, "x", [], {}, 1e30])
        try:
            reopened(data, tmp_path)
        except llmdeploy.InputError as error:
            assert "plan.json" in str(error)
            refused += 1
    assert refused > 75


def test_a_plan_saved_by_0_2_0_is_shown_applied_and_saved_again(tmp_path):
    old = stored_json("plan-1-smollm2.json.gz")
    (tmp_path / "old.json").write_text(json.dumps(old))
    question = b"What is the capital of France? Answer in one sentence."

    shown = processes.run("plan", "old.json", "--out", "new.json", cwd=tmp_path)
    assert shown.returncode == 0, shown.stderr
    assert "llama, 30 layers" in shown.stdout
    new = json.loads((tmp_path / "new.json").read_text())
    assert (new["format"], new["memory"], new["tensors"]) == (2, old["memory"], old["tensors"])

    answers = [
        processes.run("apply", name, stdin=question, cwd=tmp_path)
        for name in ("old.json", "new.json")
    ]
    assert [answer.returncode for answer in answers] == [0, 0], answers[0].stderr
    assert "Paris" in answers[0].stdout
    assert answers[1].stdout == answers[0].stdout
