"""Which kernels each operation launches. Kernels are only traced here, which any JAX can do."""

from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.activation import GatedActivation
from pallas_kernels.composed import Mlp
from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.heads import CACHE_TYPES, DeltaHeads, Heads
from pallas_kernels.layout import packed_shape
from pallas_kernels.matrix import Matrix
from pallas_kernels.mosaic.emulator import Emulated
from pallas_kernels.mosaic.ops import MosaicOps
from pallas_kernels.operands import AttentionMetadata, KVCache, Linear, RMSNorm
from pallas_kernels.router import Router
from pallas_kernels.routing import Routing
from pallas_kernels.tiles import Tile, tile_key
from tests.kit.delta_case import delta_error

pytestmark = pytest.mark.quick

HIDDEN_SIZE = 64


@dataclass(frozen=True)
class RecordingThreads(Emulated):
    launched: list = field(default_factory=list)

    def kernel(self, body, name, **options):
        self.launched.append(name)
        return super().kernel(body, name, **options)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def q8_0_linear(*shape):
    layout = fragments(FORMATS["Q8_0"])
    return Linear(Matrix(integers(*packed_shape(layout, shape)), layout, shape))


@pytest.fixture
def ops():
    return MosaicOps("sm_90", processors=2, threads=RecordingThreads())


@pytest.mark.parametrize(
    ("num_tokens", "settings", "kernels"),
    [
        (1, {}, ["matvec"]),
        (8, {}, ["round_rows", "mma"]),
        (8, {"int8": True}, ["round_rows", "mma_int8"]),
        (32, {"tokens": 32}, ["round_rows", "wgmma"]),
        (128, {"gemm": True}, ["round_rows", "dequantize"]),
    ],
)
def test_the_tile_selects_the_matmul_kernel(ops, num_tokens, settings, kernels):
    key = tile_key(ops.architecture, "Q8_0", num_tokens)
    ops = replace(ops, tuned=((key, Tile(columns=64, **settings)),))
    linears = [q8_0_linear(1024, HIDDEN_SIZE)]
    y = jax.eval_shape(ops.project, floats(num_tokens, HIDDEN_SIZE), linears, integers(2))
    assert y.shape == (num_tokens, 1024)
    assert ops.threads.launched == kernels


def test_experts_are_sorted_and_gathered_once_for_both_matmuls(ops):
    x, stack = floats(8, HIDDEN_SIZE), q8_0_linear(4, HIDDEN_SIZE, HIDDEN_SIZE)
    experts = Mlp(RMSNorm(floats(HIDDEN_SIZE), 1e-5), stack, stack, stack, GatedActivation())
    y = jax.eval_shape(ops.fused_moe, x, experts, Routing(Router(2), floats(8, 4)), integers(2))
    assert y.shape == x.shape
    assert ops.threads.launched == ["route", "round_rows", "mma", "mma"]


def test_attention_in_decode_is_one_launch(ops):
    heads = Heads(2, 1, 32, 0.1, 32, interleaved_rope=True)
    page_shape, dtype = heads.page_shapes(CACHE_TYPES["f16"])["data"]
    cache = KVCache(CACHE_TYPES["f16"], jax.ShapeDtypeStruct((1, *page_shape), dtype))
    metadata = AttentionMetadata(
        live=integers(2),
        tiles=integers(1, 4),
        page_table=integers(1, 1),
        slot_mapping=integers(1),
        cos=floats(1, 32),
        sin=floats(1, 32),
        tile_tokens=1,
        starts=integers(1),
    )
    attend = jax.jit(partial(ops.attend, sinks=None, norms=None), static_argnums=2)
    output, _ = attend.eval_shape(floats(1, 4 * 32), cache, heads, metadata)
    assert output.shape == (1, 2 * 32)
    assert ops.threads.launched == ["attention"]


def test_a_kernel_without_tensor_cores_runs_in_the_emulator(ops):
    assert delta_error(ops.delta_rule, DeltaHeads(1, 1, 32), [[2]]) < 1e-4
    assert ops.threads.launched == ["delta_rule"]
