"""The route kernel, and whole mixtures of experts, against float64."""

import jax
import numpy as np
import pytest

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.fragments import fragments
from pallas_kernels.mosaic.routing import route
from pallas_kernels.router import Router
from pallas_kernels.routing import Routing
from tests.kit.mlp_case import choose, mlp_error
from tests.pallas_kernels.mosaic.accuracy import FLOAT16_ERROR, INT8_ERROR

pytestmark = pytest.mark.gpu_kernels

DEEPSEEK = Router(8, sigmoid=True, scale=2.5, num_groups=8, top_k_groups=4)
# Each case has a router, the number of experts, and whether there is a selection bias.
ROUTERS = {
    "gpt-oss": (Router(4), 32, False),
    "unnormalized": (Router(3, normalized=False), 60, False),
    "deepseek": (DEEPSEEK, 256, True),
    "kimi": (Router(8, sigmoid=True), 384, True),
    "small-groups": (Router(2, num_groups=4, top_k_groups=2), 12, False),
}


def run_route_kernel(ops, routing, *, live_tokens, num_local_experts, tile_tokens=0):
    run = jax.jit(route, static_argnums=(0, 3, 4))
    results = run(ops.threads, routing, np.int32([live_tokens, 0]), num_local_experts, tile_tokens)
    return jax.tree.map(np.asarray, results)


@pytest.mark.parametrize(("router", "experts", "biased"), ROUTERS.values(), ids=ROUTERS)
def test_top_k_experts_and_their_weights(mosaic, router, experts, biased):
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((7, experts), np.float32)
    scores[1] = 0.5  # all experts tie
    scores[6] = np.nan  # a padding token
    bias = np.float32(rng.normal(-1, 0.2, experts)) if biased else None
    routes, weights, _ = run_route_kernel(
        mosaic(), Routing(router, scores, bias), live_tokens=6, num_local_experts=experts
    )
    expected_routes, expected_weights = choose(router, scores[:6], bias)
    np.testing.assert_array_equal(routes[:6], expected_routes)
    np.testing.assert_allclose(weights[:6], expected_weights, rtol=1e-5)


def test_scores_that_are_not_finite_give_valid_experts_and_nan_weights(mosaic):
    scores = np.full((1, 256), np.nan, np.float32)
    routes, weights, _ = run_route_kernel(
        mosaic(), Routing(DEEPSEEK, scores), live_tokens=1, num_local_experts=256, tile_tokens=8
    )
    assert ((routes >= 0) & (routes < 256)).all() and np.isnan(weights).all()


@pytest.mark.parametrize("seed", range(6))
def test_every_choice_lands_once_in_a_tile_of_its_expert(mosaic, seed):
    rng = np.random.default_rng(seed)
    num_tokens = 150
    num_experts = int(rng.choice([4, 32, 300]))
    tile_tokens = int(rng.choice([8, 32]))
    live_tokens = int(rng.integers(0, num_tokens + 1)) if seed else 0
    num_local = num_experts // 2 if seed % 2 else num_experts
    popularity = rng.normal(0, 2, num_experts)
    scores = np.float32(rng.normal(popularity, 1, (num_tokens, num_experts)))
    routing = Routing(Router(4), scores, first_expert=np.int32([num_experts - num_local]))
    routes, _, tiling = run_route_kernel(
        mosaic(),
        routing,
        live_tokens=live_tokens,
        num_local_experts=num_local,
        tile_tokens=tile_tokens,
    )
    live_routes = routes[:live_tokens].ravel()
    tiles = zip(tiling.experts, tiling.counts, tiling.pairs, strict=True)
    placed = sorted((pair, expert) for expert, count, pairs in tiles for pair in pairs[:count])
    assert placed == [
        (pair, expert) for pair, expert in enumerate(live_routes) if expert < num_local
    ]
    counts = np.bincount(live_routes, minlength=num_local)[:num_local]
    assert (tiling.counts > 0).sum() == ceil_div(counts, tile_tokens).sum()


@pytest.mark.parametrize(
    ("architecture", "num_sms", "settings", "tokens"),
    [
        ("sm_90", 2, {"dependent_launch": True}, 3),
        ("sm_90", 64, {"dependent_launch": True}, 13),
        ("sm_90", 2, {}, 70),
        ("sm_86", 2, {"int8": True}, 40),
    ],
    ids=["matvec", "mma-split", "wgmma", "int8"],
)
@pytest.mark.parametrize("local_experts", [None, range(2, 4)], ids=["all", "expert-parallel"])
def test_fused_moe(mosaic, architecture, num_sms, settings, tokens, local_experts):
    error = mlp_error(
        mosaic(architecture, num_sms, **settings),
        fragments,
        ["MXFP4", "MXFP4", "Q8_0"],
        tokens + 1,
        live=tokens,
        router=Router(3),
        experts=6,
        held=local_experts,
        sizes=(128, 96 if local_experts else 128),
    )
    assert error < (INT8_ERROR if "int8" in settings else FLOAT16_ERROR)


@pytest.mark.parametrize("tokens", [1, 13])
def test_experts_without_a_gate(mosaic, tokens):
    options = {"router": Router(2), "experts": 3, "sizes": (64, 160)}
    assert mlp_error(mosaic(), fragments, ["Q5_0", "Q8_0"], tokens, **options) < FLOAT16_ERROR


def test_more_choices_than_a_warp_has_lanes(mosaic):
    options = {"router": Router(33), "experts": 34, "sizes": (64, 32)}
    assert mlp_error(mosaic(), fragments, ["Q8_0"] * 3, 1, **options) < FLOAT16_ERROR
