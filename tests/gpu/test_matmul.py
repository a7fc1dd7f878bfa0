import jax
import numpy as np
import pytest

from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.gate import Gate
from pallas_kernels.matrix import Matrix
from pallas_kernels.mosaic.embedding import take_rows
from pallas_kernels.tiles import Tile
from tests.kit.blocks import random_matrix
from tests.kit.matmul_case import matmul_error

FLOAT16_ERROR = 2e-3
OSS_GATE = Gate(1.702, 0, 1.0, 1.0)


@pytest.mark.parametrize("name", FORMATS)
def test_repacking_keeps_the_values_and_the_size(name):
    raw, expected = random_matrix(name, (32, 512), np.random.default_rng(0))
    matrix = Matrix.from_gguf(fragments(FORMATS[name]), raw, expected.shape)
    np.testing.assert_array_equal(jax.jit(take_rows)(matrix, np.arange(32)), expected)
    assert matrix.words.nbytes <= 1.1 * raw.nbytes


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(mosaic, name):
    assert matmul_error(mosaic().project, fragments, [name], 20, 1280, 1) < FLOAT16_ERROR


@pytest.mark.parametrize(
    ("architecture", "tokens"),
    [("sm_86", 3), ("sm_86", 13), ("sm_90", 90)],
    ids=["matvec", "mma", "wgmma"],
)
@pytest.mark.parametrize(
    "case",
    [
        {"types": ["Q4_K", "Q8_0"], "rows": 64, "columns": 512, "extras": "norm bias"},
        {"types": ["Q5_0"], "rows": 80, "columns": 544, "extras": "residual scale"},
        {"types": ["Q6_K", "F16"], "rows": 64, "columns": 256, "gate": Gate(), "extras": "norm"},
        {
            "types": ["MXFP4"] * 2,
            "rows": 32,
            "columns": 320,
            "gate": OSS_GATE,
            "experts": 5,
            "extras": "norm bias",
        },
        {
            "types": ["Q4_0"],
            "rows": 32,
            "columns": 192,
            "experts": 3,
            "extras": "per_pair scale bias absent",
        },
    ],
    ids=["qkv", "residual", "gate", "experts-up", "experts-down"],
)
def test_fused_forms(mosaic, architecture, tokens, case):
    project = mosaic(architecture).project
    assert matmul_error(project, fragments, tokens=tokens + 1, live=tokens, **case) < FLOAT16_ERROR


@pytest.mark.parametrize("architecture", ["sm_86", "sm_90"])
@pytest.mark.parametrize(
    "tile", [Tile(512, 128, 96, 2, 1), Tile(64, 64, 32, 8, 8)], ids=["wide", "split"]
)
def test_tuned_tiles_with_an_overlapping_last_tile(mosaic, architecture, tile):
    project = mosaic(architecture, **{f"{architecture}/Q8_0/128": tile}).project
    assert (
        matmul_error(project, fragments, ["Q8_0"], 128, 512, 120, extras="bias residual")
        < FLOAT16_ERROR
    )
