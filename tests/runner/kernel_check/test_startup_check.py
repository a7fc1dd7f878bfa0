"""The check that a first start makes, with the kernels in the emulator."""

import json
import re
import shlex

import pytest

from tests.kit import micro_models, processes
from tests.kit.planted_faults import environment_with

pytestmark = pytest.mark.gpu_kernels


WRONG_WITHOUT_INT8 = """
matmul = ops.matmul
ops.matmul = lambda target, *rest: matmul(target, *rest) * (1 if target.tile.int8 else 1.05)
"""


WRONG_IN_PREFILL = """
to_operand = project.to_operand
project.to_operand = lambda x, dtype: to_operand(x.at[:, -1].set(0), dtype)
"""


@pytest.fixture
def recipe(tmp_path):
    model = {"source": str(micro_models.write("tiny-llama", tmp_path / "micro.gguf", ff=576))}
    settings = {"profile": "emulated", "kernels": "pallas"}
    serving = {"context": 64, "parallel": 1}
    path = tmp_path / "micro.yaml"
    path.write_text(json.dumps({"model": model, "serving": serving} | settings))
    return path


def test_a_wrong_kernel_stops_the_start_and_the_advice_avoids_it(recipe, tmp_path):
    variables = environment_with(WRONG_WITHOUT_INT8, tmp_path)
    done = processes.run("apply", recipe, "--set=serving.mode=chat", stdin=b"hi", **variables)
    assert done.returncode == 1, done.stderr
    assert re.search(r"wgmma .*in feed_forward\(Q8_0 .* tokens differs from the ref", done.stderr)
    assert "for 1 token" not in done.stderr
    advice = shlex.split(done.stderr.partition("Use them with:")[2])
    assert advice[0] == "--set" and "int8: true" in advice[1]
    # Looking for that advice has checked everything that it uses.
    with processes.server(recipe, *advice, env=processes.environment(**variables)) as server:
        body = {"prompt": list(range(100, 120)), "max_tokens": 1}
        assert processes.raw(server, "POST", "/v1/completions", body)[0] == 200
        assert "Checking the kernels" not in server.log()


def test_a_wrong_gemm_kernel_gets_the_advice_to_use_xla(recipe, tmp_path):
    variables = environment_with(WRONG_IN_PREFILL, tmp_path)
    done = processes.run(
        "bench", recipe, "--set=kernels=gemm", "--prompt=8", "--gen=1", **variables
    )
    assert done.returncode == 1 and not done.stdout
    assert "in feed_forward(Q8_0" in done.stderr and done.stderr.endswith("--set kernels=xla\n")
