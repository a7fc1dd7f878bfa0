"""Which checks a later start may skip."""

from dataclasses import replace

import pytest

from llmdeploy.runner.kernel_check import pass_cache
from llmdeploy.runner.kernel_check.call_summary import summarize, with_tiles
from llmdeploy.runner.kernel_check.plan_calls import step_calls
from pallas_kernels.tiles import Tile
from tests.runner.kernel_check.plans import emulated_plan

pytestmark = pytest.mark.gpu_kernels


def test_what_has_passed_is_checked_again_after_any_change(tiny, monkeypatch):
    plan = emulated_plan(tiny)
    kernels = plan.kernels
    call = step_calls(plan, plan.capacity.steps[0])[1]
    key = pass_cache.call_key(kernels, call)
    ((tile_key, tile),) = summarize(kernels, call).tiles
    pass_cache.PassCache(kernels).add(key)
    assert key in pass_cache.PassCache(kernels)
    assert key == pass_cache.call_key(with_tiles(kernels, {"sm_90/Q4_0/8": Tile(64)}), call)
    assert key != pass_cache.call_key(
        with_tiles(kernels, {tile_key: replace(tile, prefetch=16)}), call
    )
    for name in ("source_digest", "package_versions", "machine.driver_version"):
        with monkeypatch.context() as changed:
            changed.setattr(f"{pass_cache.__name__}.{name}", lambda *_: "another")
            assert key not in pass_cache.PassCache(kernels)
