"""Whole steps on the GPU kernels, against the float64 reference."""

import jax
import numpy as np
import pytest

import llmdeploy
from llmdeploy.engine import backend, program
from llmdeploy.llm import Options
from llmdeploy.planner.plan import StepShape
from tests.kit import make_gguf
from tests.kit.reference import Reference


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-gpt-oss"])
def test_a_prompt_and_a_decoded_token(name, mosaic, monkeypatch, tmp_path):
    small = make_gguf.replace(
        make_gguf.TINY[name].dims, layers=2, dim=64, heads=2, kv_heads=1, ff=64, expert_ff=64
    )
    monkeypatch.setitem(make_gguf.MODELS, name, make_gguf.replace(make_gguf.TINY[name], dims=small))
    make_gguf.write(name, path := tmp_path / "small.gguf")
    plan = llmdeploy.plan(
        {
            "model": {"source": path},
            "profile": "rtx-3090",
            "serving": {"context": 64, "parallel": 1},
        }
    )
    steps = (StepShape(tokens=1, sequences=1), StepShape(tokens=16, sequences=1))
    plan = plan.model_copy(update={"capacity": plan.capacity.model_copy(update={"steps": steps})})
    monkeypatch.setattr(backend, "open_device", lambda plan: jax.devices()[0])
    monkeypatch.setattr(program, "select", lambda kernels: mosaic())
    prompt, reference = list(range(40, 52)), Reference(path)
    with llmdeploy.load(plan) as llm:
        assert np.abs(llm.logits(prompt) - reference.logits(prompt)).max() < 0.05
        pieces = llm.pieces(prompt, Options(max_tokens=3, temperature=0, ignore_eos=True))
        text = "".join(piece.text for piece in pieces)
        for _ in range(3):
            prompt.append(reference.logits(prompt)[-1].argmax())
        assert text == b"".join(map(llm.tokenizer.token_bytes, prompt[-3:])).decode(
            errors="replace"
        )
