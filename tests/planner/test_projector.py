"""Planning a vision encoder."""

import pytest

import llmdeploy
from tests.kit import projectors
from tests.kit.projectors import GEMMA, QWEN

pytestmark = pytest.mark.quick


@pytest.fixture
def recipe(model_file, projector_file):
    model = {
        "source": model_file("tiny-qwen35"),
        "projector": projector_file(QWEN),
        "image_tokens": 280,
    }
    return {"model": model, "profile": "h100", "serving": {"context": 1024}}


def test_the_projectors_memory_is_counted_where_it_runs(recipe, projector_file):
    on_gpu = llmdeploy.plan(recipe)
    on_cpu = llmdeploy.plan(recipe, ["placement=[{match: 'v.*', to: cpu}]"])
    assert on_gpu.projector.site == "gpu:0"
    assert on_cpu.projector.site == "cpu"
    file_size = projector_file(QWEN).stat().st_size
    assert 0.95 < on_cpu.memory["host"].weights / file_size < 1.15
    assert on_gpu.memory["gpu:0"].scratch > on_cpu.memory["gpu:0"].scratch


def test_a_projector_that_does_not_match_the_model_is_refused(
    recipe, model_file, projector_file, tmp_path
):
    too_wide = projectors.write(tmp_path / "wide.gguf", projectors.TINY[QWEN], output_size=512)
    cases = [
        (projector_file(GEMMA), "is for gemma4 models, not qwen35"),
        (too_wide, "width 512, and this one's is 256"),
        (model_file("tiny-llama"), "not a projector"),
    ]
    for path, message in cases:
        with pytest.raises(llmdeploy.InputError, match=f"model.projector: .*{message}"):
            llmdeploy.plan(recipe, [f"model.projector={path}"])
