import jax
import numpy as np
import pytest

from pallas_kernels.fragments import fragments
from pallas_kernels.routing import Router, Routing
from tests.kit.mlp_case import choose, mlp_error
from tests.pallas_kernels.mosaic.test_matmul import FLOAT16_ERROR, INT8_ERROR

pytestmark = pytest.mark.gpu_kernels

DEEPSEEK = Router(8, sigmoid=True, scale=2.5, num_groups=8, top_k_groups=4)
ROUTERS = {
    "gpt-oss": (Router(4), 32, False),
    "unnormalized": (Router(3, normalized=False), 60, False),
    "deepseek": (DEEPSEEK, 256, True),
    "kimi": (Router(8, sigmoid=True), 384, True),
    "small-groups": (Router(2, num_groups=4, top_k_groups=2), 12, False),
}


def routed(ops, routing, live, held, size):
    from pallas_kernels.mosaic.routing import route

    run = jax.jit(route, static_argnums=(0, 3, 4))
    return jax.tree.map(np.asarray, run(ops.threads, routing, np.int32([live, 0]), held, size))


@pytest.mark.parametrize(("router", "experts", "biased"), ROUTERS.values(), ids=ROUTERS)
def test_the_choice_of_experts(mosaic, router, experts, biased):
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((7, experts), np.float32)
    scores[1], scores[6] = 0.5, np.nan  # all tied, and padding
    bias = np.float32(rng.normal(-1, 0.2, experts)) if biased else None
    routes, weights, _ = routed(mosaic(), Routing(router, scores, bias), 6, experts, 0)
    expected_routes, expected_weights = choose(router, scores[:6], bias)
    np.testing.assert_array_equal(routes[:6], expected_routes)
    np.testing.assert_allclose(weights[:6], expected_weights, rtol=1e-5)


def test_scores_that_are_not_finite_give_real_experts_and_spoil_the_weights(mosaic):
    scores = np.full((1, 256), np.nan, np.float32)
    routes, weights, _ = routed(mosaic(), Routing(DEEPSEEK, scores), 1, 256, 8)
    assert ((routes >= 0) & (routes < 256)).all() and np.isnan(weights).all()


@pytest.mark.parametrize("seed", range(6))
def test_every_choice_lands_once_in_a_tile_of_its_expert(mosaic, seed):
    rng = np.random.default_rng(seed)
    experts, size = int(rng.choice([4, 32, 300])), int(rng.choice([8, 32]))
    tokens, live = 150, int(rng.integers(0, 151)) if seed else 0
    held = experts // 2 if seed % 2 else experts
    popularity = rng.normal(0, 2, experts)
    scores = np.float32(rng.normal(popularity, 1, (tokens, experts)))
    routing = Routing(Router(4), scores, None, np.int32([experts - held]))
    routes, _, order = routed(mosaic(), routing, live, held, size)
    tiles = zip(order.experts, order.counts, order.pairs, strict=True)
    placed = sorted((pair, expert) for expert, count, pairs in tiles for pair in pairs[:count])
    assert placed == [each for each in enumerate(routes[:live].ravel()) if each[1] < held]
    counts = np.bincount(routes[:live].ravel(), minlength=held)[:held]
    assert (order.counts > 0).sum() == (-(-counts // size)).sum()


@pytest.mark.parametrize(
    ("architecture", "processors", "settings", "tokens"),
    [
        ("sm_90", 2, {"dependent_launch": True}, 3),
        ("sm_90", 64, {"dependent_launch": True}, 13),
        ("sm_90", 2, {}, 70),
        ("sm_86", 2, {"int8": True}, 40),
    ],
    ids=["matvec", "mma-split", "wgmma", "int8"],
)
@pytest.mark.parametrize("held", [None, range(2, 4)], ids=["all", "expert-parallel"])
def test_a_mixture(mosaic, architecture, processors, settings, tokens, held):
    error = mlp_error(
        mosaic(architecture, processors, **settings),
        fragments,
        ["MXFP4", "MXFP4", "Q8_0"],
        tokens + 1,
        live=tokens,
        router=Router(3),
        experts=6,
        held=held,
        sizes=(128, 96 if held else 128),
    )
    assert error < (INT8_ERROR if "int8" in settings else FLOAT16_ERROR)


def test_more_choices_than_a_warp_has_lanes(mosaic):
    options = {"router": Router(33), "experts": 34, "sizes": (64, 32)}
    assert mlp_error(mosaic(), fragments, ["Q8_0"] * 3, 1, **options) < FLOAT16_ERROR
