"""Saving a plan, and opening it again."""

import json
import random

import pytest

import llmdeploy
from llmdeploy.plans.saved import plan_as_json
from tests.plans.conftest import OPTIONS
from tests.plans.stored import open_as_plan, stored_json

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", OPTIONS)
def test_a_reopened_plan_equals_the_original(example_plan, tmp_path, name):
    plan = example_plan(name)
    reopened = open_as_plan(json.loads(plan_as_json(plan)), tmp_path)
    assert reopened == plan
    assert plan_as_json(reopened) == plan_as_json(plan)


def test_a_stored_plan_of_format_2_opens_and_is_saved_unchanged(tmp_path):
    """If this fails, a change would break users' files. Give new keys defaults, or migrate."""
    stored = stored_json("plan-2.json.gz")
    saved = json.loads(plan_as_json(open_as_plan(stored, tmp_path)))
    for model in (stored, stored["draft"]):
        model["capacity"] |= {"spare_pages": 0, "host_cache_tokens": 0}
    assert saved == stored


def damage_one_value(container, rng):
    """Replaces one value of JSON data, at a random depth."""
    keys = list(container) if isinstance(container, dict) else range(len(container))
    key = rng.choice(keys)
    child = container[key]
    if child and isinstance(child, dict | list) and rng.random() >= 0.2:
        damage_one_value(child, rng)
    else:
        container[key] = rng.choice([None, 0, -1, 3, "x", [], {}, 1e30])


@pytest.mark.parametrize("name", ["plan-1.json", "plan-2.json.gz"])
def test_a_damaged_plan_opens_or_is_refused_by_name(tmp_path, name):
    rng = random.Random(0)
    num_refused = 0
    for _ in range(150):
        data = stored_json(name)
        damage_one_value(data, rng)
        try:
            open_as_plan(data, tmp_path)
        except llmdeploy.InputError as error:
            assert "plan.json" in str(error)
            num_refused += 1
    assert num_refused > 75
