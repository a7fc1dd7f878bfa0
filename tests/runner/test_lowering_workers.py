"""A worker, which has no card, lowers a step to the program that the card's process would."""

import json
import subprocess
import sys

import pytest

from llmdeploy.spec.machine import has_plugin
from tests.kit.processes import ROOT, environment

pytestmark = [
    pytest.mark.gpu_kernels,
    pytest.mark.skipif(not has_plugin("cuda"), reason="needs JAX's CUDA plugin and ptxas"),
]
PLACED = "placement=[{regex: 'exps|token_embd', to: host}, {regex: 'blk.0.attn', to: cpu}]"
CASES = {
    "pinned and cpu": ("rtx-3090", "gpt-oss-20b", 1, PLACED),
    "tensor parallel": ("h200", "llama-3-8b", 2, "split=tensor"),
}


@pytest.mark.parametrize(("profile", "model", "cards", "setting"), CASES.values(), ids=CASES)
def test_a_worker_gives_the_same_program(model_file, profile, model, cards, setting):
    arguments = map(str, [profile, model_file(model, 2), cards, setting])
    command = [sys.executable, "-m", "tests.kit.lowered_for_card", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment())
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout.splitlines()[-1])
    assert any(name.endswith("custom-call") for name in report["worker"]["instructions"])
    for key in ("instructions", "memory"):
        assert report["worker"][key] == report["here"][key]
    # With CPU devices standing in, the kernels cannot be compiled ahead of their step.
    assert bool(report["worker"]["new_kernels"]) == (setting == PLACED)
