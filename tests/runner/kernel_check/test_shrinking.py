"""The small versions of real models' calls."""

import pytest

import llmdeploy
from llmdeploy.runner.kernel_check.call_summary import summarize
from llmdeploy.runner.kernel_check.op_call import total_bytes
from llmdeploy.runner.kernel_check.shrinking import small_versions
from llmdeploy.tune.command import count_calls

pytestmark = pytest.mark.gpu_kernels


@pytest.mark.parametrize("name", ["llama-3-8b", "gpt-oss-120b", "deepseek-v3.1"])
def test_small_versions_run_the_real_code_on_few_weights(model_file, name):
    model = {"source": model_file(name, 4), "weights": "random"}
    plan = llmdeploy.plan({"model": model, "profile": "h100", "serving": {"parallel": 16}})
    for call in count_calls(plan, [1, 16, 2048]):
        real = summarize(plan.kernels, call)
        versions = small_versions(plan.kernels, call)
        checked = {launch for version in versions for launch in summarize(*version).launches}
        assert checked >= set(real.launches), call
        for kernels, small in versions:
            tiles = summarize(kernels, small).tiles
            assert [tile for _, tile in tiles] == [tile for _, tile in real.tiles]
            assert [m.format for m in small.matrices] == [m.format for m in call.matrices]
            state = small.arguments.get(small.state_name)
            assert total_bytes([small.matrices, state]) < 128 << 20  # a plan leaves 256 MiB unused
