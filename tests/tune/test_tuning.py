"""`tune`, with the kernels in the emulator."""

import json
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace

import pytest

import llmdeploy
from llmdeploy.runner.kernel_check.calls import Call, step_calls
from llmdeploy.runner.kernel_check.outline import outline
from llmdeploy.runner.kernel_check.random_inputs import RandomInputs
from llmdeploy.runner.kernel_check.shrinking import small_versions
from llmdeploy.runner.kernel_check.workers import JobFailed
from llmdeploy.tune import on_card
from llmdeploy.tune.command import calls_of
from llmdeploy.tune.measurements import Measurements
from llmdeploy.tune.search import Search
from llmdeploy.tune.work import work_of
from pallas_kernels.tiles import routes
from tests.kit import make_gguf, micro_models, processes, projectors
from tests.kit.planted_faults import environment_with

pytestmark = pytest.mark.gpu_kernels

# Only with dependent launch is matvec right, and only without it does attention's process live.
FAULTS = """
from pallas_kernels.mosaic.emulator import Emulated
attention, matvec = ops.attention, ops.matvec.matvec
def crashing(target, *rest):
    if isinstance(target.threads, Emulated) and target.tile.dependent_launch:
        os._exit(139)
    return attention(target, *rest)
ops.attention = crashing
ops.matvec.matvec = lambda t, *rest: matvec(t, *rest) * (1 if t.tile.dependent_launch else 2)
"""


def plan_of(path, *settings, profile="h100", **model):
    serving = {"context": 256, "parallel": 2}
    recipe = {"model": {"source": path, **model}, "profile": profile, "serving": serving}
    return llmdeploy.plan(recipe, settings)


TWO_CARDS = "profile.gpus.0.count=2"
PLANS = [
    *((name, []) for name in make_gguf.TINY),
    ("tiny-qwen35-mtp", ["serving.speculative.type=mtp"]),
    ("tiny-llama", [TWO_CARDS, "split=tensor"]),
    ("tiny-qwen35moe", [TWO_CARDS, "split=layer"]),
    ("tiny-deepseek2", [TWO_CARDS, "split=expert"]),
    ("tiny-gpt-oss", ["placement=[{match: '*_exps.weight', to: host}]"]),
    ("tiny-qwen3moe", ["placement=[{match: '*down_exps.weight', to: cpu}]"]),
]


def assert_ready_to_measure(plan, calls):
    """Every call gets inputs of its own shapes, to be timed with and to be checked with."""
    for call in calls:
        chain = on_card.Chain(plan.kernels, call)
        shared, copies = chain.inputs()
        assert Call.of(call.operation, shared | {chain.copied: copies[0]}) == chain.call
        assert work_of(call).least_seconds(plan.profile) > 0
        for _, small in small_versions(plan.kernels, call):
            inputs = RandomInputs(small)
            assert Call.of(call.operation, inputs.constant | inputs.of_step(1)) == small


@pytest.mark.parametrize(("name", "settings"), PLANS, ids=str)
def test_every_architecture_split_and_placement(model_file, name, settings):
    plan = plan_of(model_file(name), *settings)
    uses = calls_of(plan, [1, 64])
    mixers = [n for call, n in uses.items() if call.tokens == 1 and call.state_name]
    assert sum(mixers) >= len(plan.model.layers)
    assert_ready_to_measure(plan, uses)


def test_calls_are_counted_in_each_layer_and_only_on_gpus(model_file):
    def operations(*settings):
        plan = plan_of(model_file("tiny-gpt-oss"), *settings)
        return Counter(call.operation for call in step_calls(plan, plan.capacity.steps[0]))

    assert operations() == {"take_rows": 1, "project": 13, "attend": 4, "fused_moe": 4}
    on_cpu = "placement=[{match: '*_exps.weight', layers: 1-3, to: cpu}]"
    assert operations(on_cpu)["fused_moe"] == 1


def test_a_projector_is_tuned_too(model_file, tmp_path):
    model, vision = model_file("tiny-gemma4"), projectors.TINY[projectors.GEMMA]
    projector = projectors.write(tmp_path / "projector.gguf", vision, 256)
    plan = plan_of(model, "serving.context=1k", projector=str(projector))
    own = calls_of(plan).keys() - calls_of(plan.model_copy(update={"projector": None})).keys()
    assert {call.operation for call in own} == {"project", "attend"}
    assert_ready_to_measure(plan, own)


class ScriptedWorkers:
    """Answers at once: `seconds(call, tile)` may raise, and `is_right(tile)` decides the check."""

    def __init__(self, seconds, is_right):
        self._seconds, self._is_right, self.timed = seconds, is_right, []

    def submit(self, function, kernels, call, *rest, rank):
        answer, tiles = Future(), [tile for _, tile in outline(kernels, call).tiles]
        try:
            if function is on_card.check_call:
                answer.set_result(None if all(map(self._is_right, tiles)) else "differs")
            else:
                self.timed.append((call.operation, tiles[0]))
                answer.set_result(on_card.Timing(repr(tiles), self._seconds(call, tiles[0])))
        except JobFailed as error:
            answer.set_exception(error)
        return answer


@pytest.fixture
def search(model_file, tmp_path, monkeypatch):
    """Searches for one operation's calls in DeepSeek's largest step."""
    monkeypatch.setenv("LLMDEPLOY_CACHE", str(tmp_path))
    model = {"source": model_file("deepseek-v3.1", 4), "weights": "random"}
    plan = llmdeploy.plan({"model": model, "profile": "h200"})

    def run(operation, workers):
        uses = {call: 1 for call in calls_of(plan, [2048]) if call.operation == operation}
        saved, kernels = {}, plan.kernels.model_copy(update={"backend": "emulated"})
        searched = Search(kernels, uses, Measurements(kernels, workers), saved.__setitem__)
        searched.choose_routes()
        searched.choose_settings()
        return saved, searched.unusable

    return run


def test_the_fastest_right_route_gets_its_fastest_right_settings(search):
    def seconds(call, tile):
        if tile.columns == 1024:
            raise JobFailed("too much shared memory")
        gains = {"int8": 5 * tile.int8, "waves": 2 * (tile.waves == 8), "rows": tile.rows == 64}
        return 20 - sum(gains.values()) - 0.01 * (tile.columns == 256)

    saved, unusable = search("project_heads", ScriptedWorkers(seconds, lambda tile: True))
    key = "sm_90/Q4_K/2048"
    assert not unusable and saved[key] == replace(routes(key)["int8"], waves=8, rows=64)


def test_a_wrong_route_loses_however_fast_it_is(search):
    workers = ScriptedWorkers(lambda _, tile: 3 - 2 * tile.int8 - tile.gemm, lambda t: not t.int8)
    saved, _ = search("feed_forward", workers)
    assert saved and all(tile.gemm and not tile.int8 for tile in saved.values())
    # XLA's GEMM reads none of the other settings, so those were not timed.
    assert {tile for _, tile in workers.timed if tile.gemm} <= set(saved.values())


def test_a_key_with_no_right_route_is_reported(search):
    saved, unusable = search("attend", ScriptedWorkers(lambda *_: 1, lambda tile: False))
    assert not saved and unusable == ["sm_90/attention-576/2048"]


def test_tuning_survives_a_crash_and_its_profile_reaches_the_next_plan(tmp_path):
    model = micro_models.write("tiny-llama", tmp_path / "micro.gguf")
    recipe = {"model": {"source": str(model)}, "profile": "emulated", "kernels": "pallas"}
    (path := tmp_path / "micro.yaml").write_text(json.dumps(recipe | {"serving": {"context": 64}}))
    out, variables = tmp_path / "mine.toml", environment_with(FAULTS, tmp_path)
    out.write_text('extends = "emulated"\n[tiles."sm_90/Q4_K/8"]\ncolumns = 512\n')
    done = processes.run("tune", path, "--out", out, "--tokens", "1", **variables)
    assert done.returncode == 0, done.stderr
    tiles = llmdeploy.plan(recipe | {"profile": str(out)}).kernels.tiles
    assert tiles.keys() == {"sm_90/Q4_K/8", "sm_90/Q8_0/1", "sm_90/attention-64/1"}
    assert tiles["sm_90/Q4_K/8"].columns == 512
    assert tiles["sm_90/Q8_0/1"].dependent_launch
    assert not tiles["sm_90/attention-64/1"].dependent_launch
