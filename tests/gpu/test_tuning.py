import math
from dataclasses import replace

import pytest

import llmdeploy
from llmdeploy.spec.loading import builtin_names, load_profile
from llmdeploy.tune import search
from llmdeploy.tune.trials import calls_by_key
from pallas_kernels import tiles
from pallas_kernels.formats import FORMATS
from pallas_kernels.mosaic import matmul, matvec
from pallas_kernels.mosaic.ops import MosaicOps


def test_every_reachable_key_has_a_tile_that_fits_shared_memory():
    cards = [load_profile(name)[0].gpu for name in builtin_names("profiles")]
    architectures = {gpu.architecture for gpu in cards if gpu and gpu.runs_pallas}
    kinds = [*FORMATS, *(f"attention-{size}" for size in range(64, 577, 64))]
    for architecture in architectures | {"sm_80", "sm_87", "sm_100"}:
        for kind, batch in ((kind, batch) for kind in kinds for batch in tiles.BATCHES):
            tile = tiles.look_up(tiles.key_for(architecture, kind, batch), {})
            if kind not in FORMATS:
                assert tile.columns in (32, 64)  # attention uses no shared memory
                continue
            if batch <= tiles.MATVEC_TOKENS:  # wider rows go to the other kernel
                needed = matvec.shared_bytes(tile, batch, 8192)
            else:
                buffers = matmul.feed_for(architecture, tile).scratch(tile, max(tile.columns, 256))
                needed = math.prod(buffers[0].shape) * buffers[0].dtype.itemsize + 1024
            assert needed <= tiles.shared_memory(architecture), (architecture, kind, batch)


@pytest.fixture
def plan(model_file):
    serving = {"context": 128, "parallel": 1}
    return llmdeploy.plan(
        {"model": {"source": model_file("tiny-gpt-oss")}, "profile": "rtx-3090", "serving": serving}
    )


@pytest.mark.parametrize(
    ("key", "wrong", "fast"), [("sm_86/MXFP4/1", 64, 128), ("sm_86/attention-64/1", None, 32)]
)
def test_the_fastest_right_tile_reaches_the_next_plan(
    plan, mosaic, monkeypatch, tmp_path, key, wrong, fast
):
    calls = calls_by_key(plan, mosaic(), plan.capacity.steps[:1])
    assert {name: counts.total() for name, counts in calls.items()} == {
        "sm_86/F32/1": 13, "sm_86/attention-64/1": 4, "sm_86/MXFP4/1": 8
    }  # fmt: skip
    project, measure = MosaicOps.project, search._checked_seconds

    def columns(ops):
        return dict(ops.tuned)[key].columns

    def faulty(ops, *args, **options):
        return project(ops, *args, **options) * (1.1 if columns(ops) == wrong else 1)

    def scripted_seconds(ops, trial):
        assert measure(ops, trial) > 0
        return {wrong: 1, fast: 2}.get(columns(ops), 3)

    monkeypatch.setattr(MosaicOps, "project", faulty)
    monkeypatch.setattr(search, "_checked_seconds", scripted_seconds)
    monkeypatch.setattr(
        search, "alternatives", lambda *_: {"columns": list(filter(None, (wrong, fast)))}
    )
    monkeypatch.setattr(search, "_MOST_COPIES", 1)
    monkeypatch.setattr(search, "_RUNS", 1)
    last = type(calls[key])(list(calls[key])[-1:])
    best = search.best_tile(plan, mosaic(), key, last)
    assert best == replace(tiles.look_up(key, {}), columns=fast)
    search.save_tile(plan, out := tmp_path / "mine.toml", "sm_86/Q4_K/8", best)
    search.save_tile(plan, out, key, best)
    again = llmdeploy.plan({"model": {"source": plan.source.location}, "profile": out})
    assert (
        again.kernels.tiles == {"sm_86/Q4_K/8": best, key: best}
        and again.profile.gpu == plan.profile.gpu
    )
