"""A GGUF setting that changes the result is either honoured or refused by name."""

import pytest

import llmdeploy
from llmdeploy import InputError
from tests.kit.editing import rewrite
from tests.kit.logits import TINY_VOCAB_SIZE, recipe


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("tiny-qwen3", {"prism.hadamard.version": 1}, "Hadamard-rotated"),
        ("tiny-deepseek2", {"deepseek2.attention.causal": False}, "attention.causal is False"),
    ],
)
def test_an_unsupported_setting_is_refused(model_file, tmp_path, name, settings, message):
    path = rewrite(model_file(name), tmp_path / "model.gguf", settings)
    with pytest.raises(InputError, match=message):
        llmdeploy.plan({"model": {"source": path}})


def test_suppressed_tokens_are_never_sampled(tiny, tmp_path):
    all_but_x = [token for token in range(TINY_VOCAB_SIZE) if token != ord("x")]
    path = rewrite(tiny, tmp_path / "model.gguf", {"tokenizer.ggml.suppress_tokens": all_but_x})
    with llmdeploy.load(recipe(path, "cpu", context=16, parallel=1)) as llm:
        assert "".join(llm.generate("a", max_tokens=4)) == "xxxx"
