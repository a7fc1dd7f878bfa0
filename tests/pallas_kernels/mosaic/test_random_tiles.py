"""Any tile that a profile can state gives the right result. LLMDEPLOY_TEST_SEEDS tries more."""

import os
import random

import pytest

from pallas_kernels.activation import GatedActivation
from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.heads import CACHE_TYPES, Heads
from pallas_kernels.tiles import CHOICES
from tests.kit.matmul_case import matmul_error
from tests.pallas_kernels.mosaic.accuracy import attention_tolerance, kernel_attention_error

pytestmark = pytest.mark.gpu_kernels

SEEDS = range(int(os.environ.get("LLMDEPLOY_TEST_SEEDS", 8)))


def random_ops(mosaic, rng):
    settings = {name: rng.choice(values) for name, values in CHOICES.items()}
    settings |= {name: rng.random() < 0.3 for name in ("dependent_launch", "int8", "gemm")}
    settings["wgmma"] = rng.random() < 0.8
    return mosaic(rng.choice(["sm_86", "sm_90"]), rng.choice([1, 4, 32]), **settings), settings


@pytest.mark.parametrize("seed", SEEDS)
def test_matmul(mosaic, seed):
    rng = random.Random(seed)
    ops, settings = random_ops(mosaic, rng)
    gate = rng.choice([None, GatedActivation()])
    experts = rng.choice([0, 0, 3])
    types = rng.choices(list(FORMATS), k=2 if gate else rng.randint(1, 2))
    columns = max(32, *(FORMATS[name].block for name in types)) * rng.randint(1, 6)
    tokens = rng.choice([1, 2, 4, 8, 16, 40, 72, 136])
    extras = rng.sample(["norm", "bias", "scale", "per_pair" if experts else "residual"], 2)
    options = {"live": rng.randint(1, tokens), "gate": gate, "experts": experts}
    rows = rng.choice([24, 64, 200, 528] if tokens <= 16 else [24, 64, 200])
    error = matmul_error(
        ops.project, fragments, types, rows, columns, tokens, extras=" ".join(extras), **options
    )
    assert error < (4e-2 if settings["int8"] else 3e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_attention(mosaic, seed):
    rng = random.Random(seed)
    ops, _ = random_ops(mosaic, rng)
    head_dim, latent_dim = rng.choice([(64, 0), (128, 0), (192, 0), (256, 0), (96, 64), (320, 256)])
    num_kv_heads = 1 if latent_dim else rng.randint(1, 2)
    sliding_window = rng.choice([0, 0, 5, 70])
    heads = Heads(
        num_heads=num_kv_heads * rng.choice([1, 3, 8, 20]),
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rotary_dim=32,
        interleaved_rope=rng.random() < 0.5,
        sliding_window=sliding_window,
        latent_dim=latent_dim,
    )
    cache_type = rng.choice(list(CACHE_TYPES))
    steps = [[rng.randint(1, limit), rng.randint(1, 3)] for limit in (150, 30, 9)]
    error = kernel_attention_error(ops, heads, cache_type, steps, sinks=rng.random() < 0.5)
    assert error < attention_tolerance(cache_type)
