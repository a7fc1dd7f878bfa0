"""The search for routes and settings, with made-up timings."""

from concurrent.futures import Future
from dataclasses import replace

import pytest

import llmdeploy
from llmdeploy.runner.kernel_check.call_summary import summarize
from llmdeploy.runner.workers import JobFailed
from llmdeploy.tune import on_card
from llmdeploy.tune.command import count_calls
from llmdeploy.tune.measurements import Measurements
from llmdeploy.tune.search import TileSearch
from pallas_kernels.tiles import routes

pytestmark = pytest.mark.gpu_kernels


class ScriptedWorkers:
    """Answers at once: `seconds(call, tile)` may raise, and `is_right(tile)` decides the check."""

    def __init__(self, seconds, is_right):
        self._seconds = seconds
        self._is_right = is_right
        self.timed = []

    def submit(self, function, kernels, call, *rest, priority):
        future = Future()
        tiles = [tile for _, tile in summarize(kernels, call).tiles]
        try:
            if function is on_card.check_call:
                future.set_result(None if all(map(self._is_right, tiles)) else "differs")
            else:
                self.timed.append((call.operation, tiles[0]))
                future.set_result(on_card.Timing(repr(tiles), self._seconds(call, tiles[0])))
        except JobFailed as error:
            future.set_exception(error)
        return future


@pytest.fixture
def search(model_file, tmp_path, monkeypatch):
    """Searches for one operation's calls in DeepSeek's largest step."""
    monkeypatch.setenv("LLMDEPLOY_CACHE", str(tmp_path))
    model = {"source": model_file("deepseek-v3.1", 4), "weights": "random"}
    plan = llmdeploy.plan({"model": model, "profile": "h200"})

    def run(operation, workers):
        call_counts = {call: 1 for call in count_calls(plan, [2048]) if call.operation == operation}
        saved = {}
        kernels = plan.kernels.model_copy(update={"backend": "emulated"})
        tile_search = TileSearch(
            kernels, call_counts, Measurements(kernels, workers), saved.__setitem__
        )
        tile_search.choose_routes()
        tile_search.choose_settings()
        return saved, tile_search.failed_keys

    return run


def test_the_fastest_right_route_gets_its_fastest_right_settings(search):
    def seconds(call, tile):
        if tile.columns == 1024:
            raise JobFailed("too much shared memory")
        gains = [
            5 if tile.int8 else 0,
            2 if tile.waves == 8 else 0,
            1 if tile.rows == 64 else 0,
            0.01 if tile.columns == 256 else 0,  # within the noise
        ]
        return 20 - sum(gains)

    saved, failed_keys = search("project_heads", ScriptedWorkers(seconds, lambda tile: True))
    key = "sm_90/Q4_K/2048"
    assert not failed_keys and saved[key] == replace(routes(key)["int8"], waves=8, rows=64)


def test_a_wrong_route_loses_however_fast_it_is(search):
    def seconds(call, tile):
        return 3 - (2 if tile.int8 else 0) - (1 if tile.gemm else 0)

    workers = ScriptedWorkers(seconds, is_right=lambda tile: not tile.int8)
    saved, _ = search("feed_forward", workers)
    assert saved and all(tile.gemm and not tile.int8 for tile in saved.values())
    # XLA's GEMM reads none of the other settings, so those were not timed.
    assert {tile for _, tile in workers.timed if tile.gemm} <= set(saved.values())


def test_a_key_with_no_right_route_is_reported(search):
    saved, failed_keys = search("attend", ScriptedWorkers(lambda *_: 1, lambda tile: False))
    assert not saved and failed_keys == ["sm_90/attention-576/2048"]
