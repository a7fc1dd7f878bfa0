"""Cutting a function into stages for several devices, and running them."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from llmdeploy.runner.staged_function import StagedFunction
from llmdeploy.runner.staging import cut_into_stages

pytestmark = pytest.mark.quick


def layers(weights, state, x):
    for weight in weights:
        x = jnp.tanh(weight @ x)
    return x, [state[0] + x]


def test_a_function_runs_where_its_weights_are_and_equal_stages_are_shared():
    first, second = map(jax.sharding.make_single_device_sharding, jax.devices("cpu")[:2])
    rng = np.random.default_rng(0)
    matrices = rng.standard_normal((4, 3, 3), np.float32)
    x = np.ones(3, np.float32)
    weights = jax.device_put(list(matrices), [first, second, first, second])
    state = [jax.device_put(np.zeros(3, np.float32), first)]
    specs = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding),
        (weights, state),
    )
    schedule = cut_into_stages(layers, (*specs, jax.ShapeDtypeStruct(x.shape, x.dtype)), first)
    staged = StagedFunction(schedule, {first: {}, second: {}})
    with ThreadPoolExecutor(1) as pool:
        staged.compile(pool)

    (result,) = staged(weights, state, x)
    expected, _ = layers(matrices, [0], x)
    np.testing.assert_allclose(result, expected, atol=1e-6)
    np.testing.assert_allclose(state[0], expected, atol=1e-6)
    assert result.sharding == second and state[0].sharding == first
    assert len(staged.transferred_arrays) == 4
    assert len(schedule.stages) == 3  # a layer on each device, and the update of the state
