import pytest

import llmdeploy
from tests.kit.projectors import GEMMA, QWEN

TWO_GPUS = {"extends": "rtx-3090", "gpus": {"0": {"count": 2}}}
# Together these cover every split, drafter and projector. The plans in
# `tests/stored/plans-1-by-architecture.json.gz` were made with the same options.
OPTIONS = {
    "tiny-llama": {"split": "tensor"},
    "tiny-qwen3moe": {"split": "layer", "speculation": "draft"},
    "tiny-gpt-oss": {"split": "tensor"},
    "tiny-deepseek2": {"split": "expert"},
    "tiny-qwen35-mtp": {"split": "tensor", "speculation": "mtp"},
    "tiny-gemma4": {"split": "tensor", "projector": GEMMA},
    "tiny-qwen35moe": {"split": "expert", "projector": QWEN},
}


@pytest.fixture
def example_plan(model_file, projector_file):
    """Plans a model of OPTIONS on two GPUs."""

    def make(name):
        options = OPTIONS[name]
        model = {"source": model_file(name)}
        serving = {"context": 1024}
        if "projector" in options:
            model["projector"] = projector_file(options["projector"])
        if "speculation" in options:
            serving["speculative"] = {"type": options["speculation"]}
        if options.get("speculation") == "draft":
            serving["speculative"]["source"] = str(model_file("tiny-qwen3"))
        recipe = {
            "model": model,
            "profile": TWO_GPUS,
            "split": options["split"],
            "serving": serving,
        }
        return llmdeploy.plan(recipe)

    return make
