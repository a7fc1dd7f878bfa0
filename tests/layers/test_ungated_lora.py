"""An adapter's change to an ungated projection comes before the activation."""

import numpy as np

from llmdeploy.arch.blocks.mlp import SQUARED_RELU
from llmdeploy.layers.lora import LoraOps
from llmdeploy.ops.interface import XlaOps
from pallas_kernels.formats import FORMATS
from pallas_kernels.lanes import lanes
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Linear
from tests.kit.blocks import random_matrix


def test_an_adapted_projection_is_activated():
    rng = np.random.default_rng(0)

    def random_linear(*shape):
        raw, weights = random_matrix("F32", shape, rng)
        return Linear(Matrix.from_gguf(lanes(FORMATS["F32"]), raw, shape)), weights

    (up, w), (lora_a, a), (lora_b, b) = (random_linear(32, 32) for _ in range(3))
    x = rng.standard_normal((2, 32), np.float32)
    ops = LoraOps(XlaOps(), {id(up.matrix): (lora_a, lora_b)})
    y = ops.project(x, [up], np.int32([2]), gate=SQUARED_RELU)
    np.testing.assert_allclose(y, np.maximum(x @ (w + b @ a).T, 0) ** 2, rtol=1e-4, atol=1e-5)
