import pytest

import llmdeploy
from llmdeploy.bench.measure import Case, measure_case, measure_task, plan_for_cases
from llmdeploy.spec.loading import load_recipe


def test_a_case_and_a_task_are_timed(tiny):
    case = Case(prompt=20, gen=4, depth=8, streams=2)
    recipe = {"model": {"source": tiny}, "serving": {"speculative": {"type": "ngram"}}}
    with llmdeploy.load(plan_for_cases(load_recipe(recipe, ()), [case])) as llm:
        row = measure_case(llm, case, repeat=2)
        task_row = measure_task(llm, "repeat", "a b a b a b", repeat=1)
    assert row.prefill_tps > 0 and row.decode_tps > 0
    assert 0 <= task_row.acceptance <= 1 and 0 <= task_row.guessed <= 1


def test_a_case_that_outgrows_the_stated_context_is_refused(tiny_recipe):
    case = Case(prompt=600, gen=4, depth=0, streams=1)
    with pytest.raises(llmdeploy.InputError, match="do not fit the recipe's context"):
        plan_for_cases(load_recipe(tiny_recipe, ()), [case])
