"""Planning a vision encoder."""

import pytest

import llmdeploy
from tests.kit import projectors
from tests.kit.images import noise, user_message
from tests.kit.projectors import GEMMA, QWEN


def test_planning_counts_the_projector_and_refuses_a_wrong_one(
    model_file, projector_file, smollm2, tmp_path
):
    keys = {
        "model": {
            "source": model_file("tiny-qwen35"),
            "projector": projector_file(QWEN),
            "image_tokens": 280,
        },
        "profile": "h100",
        "serving": {"context": 1024},
    }
    on_gpu, on_cpu = (
        llmdeploy.plan(keys, rules) for rules in ([], ["placement=[{match: 'v.*', to: cpu}]"])
    )
    assert (on_gpu.projector.site, on_cpu.projector.site) == ("gpu:0", "cpu")
    assert 0.95 < on_cpu.memory["host"].weights / projector_file(QWEN).stat().st_size < 1.15
    assert on_gpu.memory["gpu:0"].scratch > on_cpu.memory["gpu:0"].scratch
    for path, message in (
        (projector_file(GEMMA), "is for gemma4 models, not qwen35"),
        (
            projectors.write(tmp_path / "wide.gguf", projectors.TINY[QWEN], 512),
            "width 512, and this one's is 256",
        ),
        (model_file("tiny-llama"), "not a projector"),
    ):
        with pytest.raises(llmdeploy.InputError, match=f"model.projector: .*{message}"):
            llmdeploy.plan(keys, [f"model.projector={path}"])
    with pytest.raises(llmdeploy.InputError, match="takes no images"):
        smollm2.chat([user_message(noise(64, 64))])
