"""A kernel computes large values rightly, or gives NaN for exactly the tokens that they reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from llmdeploy.ops.cpu.ops import CpuOps
from llmdeploy.ops.gemm import GemmOps
from llmdeploy.ops.interface import XlaOps
from llmdeploy.spec.machine import instruction_sets
from pallas_kernels.formats import FORMATS
from pallas_kernels.heads import CACHE_TYPES, DeltaHeads, Heads
from pallas_kernels.lanes import lanes
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import AttentionMetadata, KVCache, Linear, SequenceTable
from tests.kit.blocks import random_matrix
from tests.kit.matmul_case import worst_relative_error

FROM_TOKEN_3_ON = [False, False, False, True, True, True]


@pytest.fixture(params=["xla", "gemm", "cpu"])
def ops(request):
    if request.param == "cpu":
        return CpuOps(instruction_sets()[0], threads=2)
    return GemmOps() if request.param == "gemm" else XlaOps()


@pytest.mark.parametrize("name", ["Q4_K", pytest.param("BF16", marks=pytest.mark.quick)])
def test_a_matmul_takes_any_magnitude_and_keeps_a_nan_to_its_token(ops, name):
    rng = np.random.default_rng(0)
    raw, weights = random_matrix(name, (32, 256), rng)
    linear = Linear(Matrix.from_gguf(lanes(FORMATS[name]), raw, weights.shape))
    x = np.float32(rng.standard_normal((18, 256)) * np.logspace(-9, 9, 18)[:, None])
    expected = np.float64(x) @ weights.T
    x[3, 5] = np.nan
    x[7, 200] = np.inf
    x[9, 31] = -np.inf
    actual = np.asarray(jax.jit(ops.project)(x, [linear], np.int32([18, 0])))
    is_finite = np.isfinite(x).all(1)
    assert not np.isfinite(actual[~is_finite]).any()
    assert worst_relative_error(actual[is_finite], expected[is_finite]) < 0.012


@pytest.mark.parametrize(
    ("type_name", "latent_dim"), [*((name, 0) for name in CACHE_TYPES), ("f16", 32), ("q8_0", 32)]
)
def test_what_a_cache_cannot_hold_spoils_exactly_the_tokens_that_see_it(ops, type_name, latent_dim):
    heads = Heads(1, 1, 64, 0.1, 32, interleaved_rope=True, latent_dim=latent_dim)
    cache_type = CACHE_TYPES[type_name]
    shapes = heads.page_shapes(cache_type)
    one_page = {name: jnp.zeros((1, *shape), dtype) for name, (shape, dtype) in shapes.items()}
    metadata = AttentionMetadata(
        live=np.int32([6, 1]),
        tiles=np.int32([[0, 6, 0, 0]]),
        page_table=np.int32([[0]]),
        slot_mapping=np.arange(6, dtype=np.int32),
        cos=np.ones((6, 64), np.float32),
        sin=np.zeros((6, 64), np.float32),
        tile_tokens=6,
    )
    attend = jax.jit(ops.attend, static_argnums=2)

    def output_with(head, number):
        """Puts a number into token 3. Head 0 is the query, 1 the key, and 2 the value."""
        qkv = np.full((6, 1 + heads.planes, 64), 1e-3, np.float32)
        qkv[3, head, 41] = number
        cache = KVCache(cache_type, **one_page)
        out, _ = attend(qkv.reshape(6, -1), cache, heads, metadata, None, None)
        return np.asarray(out)

    for head in range(1, 1 + heads.planes):
        for number in (1.01 * cache_type.max_magnitude, -1.01 * cache_type.max_magnitude, np.nan):
            assert np.isnan(output_with(head, number)).any(1).tolist() == FROM_TOKEN_3_ON
    largest = min(cache_type.max_magnitude, 1e30)
    if not latent_dim:  # token 3 gives equal weights to four values
        assert output_with(2, -largest)[3, 41] == pytest.approx(-largest / 4, rel=0.01)


def test_a_nan_in_the_delta_rule_spoils_only_later_tokens(ops):
    qkv = np.full((6, 3, 32), 0.1, np.float32)
    qkv[3] = np.nan
    beta = np.full((6, 1), 0.5, np.float32)
    log_decay = -beta
    sequences = SequenceTable(np.int32([6, 1]), np.int32([[0, 6, 0, 0]]), np.zeros(6, np.int32))
    states = jnp.zeros((1, 1, 32, 32))
    delta_rule = jax.jit(ops.delta_rule, static_argnums=4)
    out, states = delta_rule(qkv, log_decay, beta, states, DeltaHeads(1, 1, 32), sequences)
    assert np.isnan(out).any((1, 2)).tolist() == FROM_TOKEN_3_ON
    assert np.isnan(states).all()
