"""The sampling settings that a plan takes from the model's file."""

import pytest

import llmdeploy
from tests.kit.editing import rewrite

pytestmark = pytest.mark.quick


def test_the_files_sampling_defaults_apply_unless_overridden_or_invalid(tiny, tmp_path):
    in_file = {
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "general.sampling.top_p": 7.0,
    }
    path = rewrite(tiny, tmp_path / "model.gguf", in_file)
    plan = llmdeploy.plan({"model": {"source": path}}, ["serving.sampling.top_k=0"])
    assert plan.serving.sampling.temperature == 0.6
    assert plan.serving.sampling.top_k == 0
    assert plan.serving.sampling.top_p == 1
