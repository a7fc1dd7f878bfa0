import pytest

import llmdeploy
from tests.kit.images import LANGUAGE_MODELS
from tests.kit.projectors import QWEN


@pytest.fixture(scope="session")
def vision_configs(model_file, projector_file):
    """The VisionConfig of each kind of projector, with a limit of 64 tokens for an image."""
    configs = {}
    for kind, name in LANGUAGE_MODELS.items():
        model = {"source": model_file(name), "projector": projector_file(kind), "image_tokens": 64}
        configs[kind] = llmdeploy.plan({"model": model}).projector.model
    return configs


@pytest.fixture(scope="session")
def vision(vision_configs):
    return vision_configs[QWEN]
