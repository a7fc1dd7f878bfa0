"""`llmdeploy tune`, with the kernels in the emulator."""

import json

import pytest

import llmdeploy
from tests.kit import micro_models, processes
from tests.kit.planted_faults import environment_with

pytestmark = pytest.mark.gpu_kernels


# matvec is wrong without dependent launch, and attention crashes its process with it.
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


def test_tuning_survives_a_crash_and_its_profile_reaches_the_next_plan(tmp_path):
    model = micro_models.write("tiny-llama", tmp_path / "micro.gguf")
    recipe = {"model": {"source": str(model)}, "profile": "emulated", "kernels": "pallas"}
    path = tmp_path / "micro.yaml"
    path.write_text(json.dumps(recipe | {"serving": {"context": 64}}))
    out = tmp_path / "mine.toml"
    variables = environment_with(FAULTS, tmp_path)
    out.write_text('extends = "emulated"\n[tiles."sm_90/Q4_K/8"]\ncolumns = 512\n')
    done = processes.run("tune", path, "--out", out, "--tokens", "1", **variables)
    assert done.returncode == 0, done.stderr
    tiles = llmdeploy.plan(recipe | {"profile": str(out)}).kernels.tiles
    assert tiles.keys() == {"sm_90/Q4_K/8", "sm_90/Q8_0/1", "sm_90/attention-64/1"}
    assert tiles["sm_90/Q4_K/8"].columns == 512
    assert tiles["sm_90/Q8_0/1"].dependent_launch
    assert not tiles["sm_90/attention-64/1"].dependent_launch
