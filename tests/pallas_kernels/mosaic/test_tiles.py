"""Every default tile, on every route, fits the shared memory of every card."""

import math
from itertools import product

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.heads import Heads
from pallas_kernels.tiles import BATCHES, key_for, routes, uses_wgmma

pytestmark = pytest.mark.gpu_kernels

ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]


def targets(architecture, kind, batch):
    from pallas_kernels.mosaic.launch import Target
    from pallas_kernels.mosaic.threads import Threads

    tiles = routes(key_for(architecture, kind, batch)).values()
    return [Target(Threads(), architecture, 64, tile) for tile in tiles]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_matmul(architecture):
    from pallas_kernels.mosaic.activations import Activations
    from pallas_kernels.mosaic.feeds import MmaFeed, WgmmaFeed

    for (name, fmt), batch in product(FORMATS.items(), BATCHES[3:]):
        for target in targets(architecture, name, batch):
            feed = WgmmaFeed if uses_wgmma(architecture, target.tile) else MmaFeed
            x = jax.ShapeDtypeStruct((batch, 4096), jnp.int32 if target.tile.int8 else jnp.float16)
            span = max(fragments(fmt).unit, target.tile.columns)
            buffer = feed.scratch(target, Activations(x), [span])[0]
            nbytes = math.prod(buffer.shape) * jnp.dtype(buffer.dtype).itemsize
            assert nbytes <= 4 * target.shared_words, (name, batch, target.tile)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_attention(architecture):
    from pallas_kernels.mosaic.attention_shape import Shape

    for size, batch in product(range(64, 577, 64), BATCHES):
        heads = Heads(8, 1, size, 0.1, 64, interleaved_rope=True)
        for target in targets(architecture, f"attention-{size}", batch):
            shape = Shape.choose(heads, target.tile, batch, target.shared_words)
            assert shape.shared_words <= target.shared_words, (size, batch, target.tile)
