"""Every default tile, on every route, fits the shared memory of every architecture."""

import math
from itertools import product

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.gpu_sizes import MATVEC_TOKENS
from pallas_kernels.heads import Heads
from pallas_kernels.mosaic.activations import Activations
from pallas_kernels.mosaic.attention_layout import AttentionLayout
from pallas_kernels.mosaic.launch import KernelConfig
from pallas_kernels.mosaic.matmul_mainloop import MmaMainloop, WgmmaMainloop
from pallas_kernels.mosaic.threads import Threads
from pallas_kernels.tiles import BATCHES, routes, tile_key, uses_wgmma

pytestmark = pytest.mark.gpu_kernels

ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]


def configs_of_all_routes(architecture, kind, batch):
    tiles = routes(tile_key(architecture, kind, batch)).values()
    return [KernelConfig(Threads(), architecture, num_sms=64, tile=tile) for tile in tiles]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_matmul_tiles_fit(architecture):
    batches = [batch for batch in BATCHES if batch > MATVEC_TOKENS]
    for (name, fmt), batch in product(FORMATS.items(), batches):
        for config in configs_of_all_routes(architecture, name, batch):
            mainloop = WgmmaMainloop if uses_wgmma(architecture, config.tile) else MmaMainloop
            x = jax.ShapeDtypeStruct((batch, 4096), jnp.int32 if config.tile.int8 else jnp.float16)
            iteration_columns = max(fragments(fmt).record_columns, config.tile.columns)
            buffer = mainloop.scratch_types(config, Activations(x), [iteration_columns])[0]
            nbytes = math.prod(buffer.shape) * jnp.dtype(buffer.dtype).itemsize
            assert nbytes <= 4 * config.max_shared_words, (name, batch, config.tile)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_attention_tiles_fit(architecture):
    for head_dim, batch in product(range(64, 577, 64), BATCHES):
        heads = Heads(8, 1, head_dim, 0.1, 64, interleaved_rope=True)
        for config in configs_of_all_routes(architecture, f"attention-{head_dim}", batch):
            layout = AttentionLayout.choose(config, heads, batch)
            assert layout.shared_words <= config.max_shared_words, (head_dim, batch, config.tile)
